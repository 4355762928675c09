"""`--fed classifier`: FED of the user's classifier, whose energy then tells attacks from benign images."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from builder.attacks import Goal, bim, run_attack
from builder.compute import in_mixed_precision, predict
from builder.images import augment
from builder.images.image_set import ImageSet
from builder.learning import benign, fed, tuning
from builder.learning.level import fit_level
from sdk.scoring import energy


def tune_classifier(classifier: nn.Module, train: ImageSet, examples: Sequence[Tensor], eps: float, steps: int) -> None:
    """In place. `examples` are each attack's against the untuned weights; every batch adds some against its own."""
    examples = [found for found in examples if len(found)]
    size, levels = tuning.CLASSIFIER_BATCH, train.contract.levels
    fresh_count = int(tuning.FRESH_SHARE * size) if examples else size

    def batch_at(step: int) -> fed.Batch:
        batch, few = train.sample(size), train.sample(fresh_count)
        goal = Goal(few.labels(), mask=augment.random_regions(few.images(), few.masks(), 0.5), levels=levels)
        attack = partial(bim, eps=eps, steps=int(torch.randint(1, 5, ())))
        fresh = run_attack(attack, in_mixed_precision(classifier), few.images(), goal)[0]
        stale = [found[torch.randint(len(found), ((size - fresh_count) // len(examples),))] for found in examples]
        return benign.copies_of(batch, eps), batch.labels(), torch.cat([fresh, *(part.to(fresh) for part in stale)])

    usual = float(energy(predict(classifier, train.sample(tuning.LEVEL_IMAGES).images())).mean())
    bounds = usual, usual + tuning.ENERGY_GAP

    def refit_level() -> None:
        if examples:
            clean = [benign.copies_of(batch, eps).cpu() for batch in train.sample(sum(map(len, examples))).batches()]
            fit_level(classifier, [torch.cat(clean), *examples], bounds, train.device)

    refit_level()
    groups = [
        {"params": [weight], "lr": tuning.CLASSIFIER_RATE * float(weight.square().mean().sqrt())}
        for weight in classifier.parameters()
    ]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    optimiser.register_step_post_hook(lambda *_: schedule.step())
    fed.tune_energy(classifier, batch_at, optimiser, range(steps), tuning.CLASSIFIER_WEIGHT, bounds)
    refit_level()
