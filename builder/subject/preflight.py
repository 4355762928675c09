"""Checks that take seconds and come before any training. Each failure names its fix."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from builder.compute import count_macs, predict
from builder.images import image_set, labels
from builder.images.sources import Source
from builder.options import Options
from builder.subject.classifier import Classifier
from sdk import files, inputs
from sdk.contract import FULL_SCALE, Contract, pixel_kind
from sdk.errors import GuardError
from sdk.scoring import refuse_probabilities

SAMPLE_MACS = 3e11  # the classifier's work on the sample of the holdout
COMMON_NORMALISATIONS = (
    ((0.0,), (1.0,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.5,), (0.5,)),
    ((0.0,), (1 / 255,)),
)


@dataclass(frozen=True)
class Subject:
    """The classifier to guard, and what is known about it."""

    classifier: Classifier
    contract: Contract
    classes: list[str]
    macs: int


def examine(network: nn.Module, sources: Sequence[Source], options: Options, device: torch.device) -> Subject:
    """`sources` starts with the holdout."""
    holdout = sources[0]
    classifier = Classifier(network, options.mean or (0.0,), options.std or (1.0,)).to(device)
    contract = _find_contract(classifier, holdout, options, device)
    macs = count_macs(classifier, torch.zeros(1, *contract.shape, device=device))
    count = int(np.clip(min(SAMPLE_MACS / macs, 2**25 / math.prod(contract.shape)), 24, 512))
    rows = _across_classes(holdout)[:count]
    images = image_set.decode(holdout, contract, device, rows=rows, description="Preflight").images()
    logits = _checked_logits(classifier, images)
    predictions, class_count = logits.argmax(1).cpu().numpy(), logits.shape[1]
    orders = labels.candidate_orders(sources, class_count, options.classes)

    if holdout.labels is None:
        if len(set(predictions)) == 1 and options.min_accuracy != 0:
            raise GuardError(
                "The classifier gives every holdout image the same label. Check its normalisation (--mean, --std), "
                "or pass --min-accuracy 0 if that is right."
            )
        if not orders:
            raise GuardError("The training data lacks some classes. Name all of them, in order, with --classes.")
        return Subject(classifier, contract, orders[0], macs)

    names = [holdout.labels[row] for row in rows]
    named = sorted({name for source in sources for name in source.classes})
    order = max(orders, key=lambda order: (labels.to_indices(names, order) == predictions).sum(), default=None)
    known = order or named
    likely = labels.likely_order([known[i] for i in labels.to_indices(names, known)], predictions, known, class_count)
    if order is None:  # some classes have no folder; those that do must still come in sorted order
        if unseen := set(named) - set(names):
            raise GuardError(f"Cannot tell which output is {min(unseen)!r}. Name every class in order with --classes.")
        places = iter(named)
        order = [next(places) if name in named else name for name in likely]
    truth = labels.to_indices(names, order)
    _check_normalisation(classifier, images, truth, predictions)
    if labels.contradicts([order[i] for i in truth], predictions, order, likely):
        raise GuardError(
            f"The classifier disagrees with the class order {','.join(order[:30])}. "
            f"Its likely order is: --classes {','.join(likely)}"
        )
    accuracy, chance = (truth == predictions).mean(), 1 / class_count
    floor = chance + (1 - chance) / 3 if options.min_accuracy is None else options.min_accuracy
    if accuracy < floor:
        raise GuardError(
            f"The classifier's accuracy on the holdout is {accuracy:.0%}, which is implausible. Check the "
            "normalisation (--mean, --std), --size, --fit, --range, --classes and the weights, or lower --min-accuracy."
        )
    return Subject(classifier, contract, order, macs)


def _across_classes(source: Source) -> list[int]:
    """The rows in a random order, except that the classes take turns."""
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    rows = np.random.default_rng(0).permutation(len(source)).tolist()
    return sorted(rows, key=lambda row: next(turns[source.labels[row] if source.labels else ""]))


def _find_contract(classifier: Classifier, holdout: Source, options: Options, device: torch.device) -> Contract:
    """Depth and size come from the first images, and the channels are the first count that the classifier accepts."""
    expected = next((weight.shape[1] for weight in classifier.network.parameters() if weight.ndim == 4), None)
    items = map(holdout.item, range(min(len(holdout), 8)))
    decoded = [(files.decode if inputs.is_file(item) else files.to_channels_last)(item, expected) for item in items]
    pixels, kind = decoded[0], pixel_kind(decoded[0])
    if kind == "float" and not options.range and all(abs(255 * x - (255 * x).round()).max() < 1e-3 for x in decoded):
        kind = "uint8"  # 8-bit images after ToTensor: attacks on them must survive 8-bit rounding too
    height, width = options.size or pixels.shape[:2]
    fit = options.fit or ("resize" if options.size else None)
    failures = []
    for channels in dict.fromkeys([expected or pixels.shape[2], pixels.shape[2], 3, 1]):
        contract = Contract(channels, height, width, fit, kind, *(options.range or (0, FULL_SCALE[kind])))
        if {classifier.mean.numel(), classifier.std.numel()} - {1, channels}:
            failures.append(f"--mean and --std need one value for each of its {channels} channels")
            continue
        try:
            predict(classifier, torch.zeros(2, *contract.shape, device=device))
            return contract
        except GuardError:
            raise
        except Exception as error:  # the user's code may raise anything
            failures.append(str(error).strip().rpartition("\n")[2])
    raise GuardError(
        f"The classifier cannot run on a batch of {height} x {width} images: {failures[0]}. Check --size; "
        "export a .pt2 with a dynamic batch size."
    )


def _checked_logits(classifier: Classifier, images: Tensor) -> Tensor:
    logits = predict(classifier, images)
    if len(logits) != len(images) or not logits.isfinite().all():
        raise GuardError(
            "The classifier must give one row of finite logits per image. Check --mean, --std and weights."
        )
    refuse_probabilities(logits)
    if logits.shape[1] == 2 and torch.equal(logits[:, 0], -logits[:, 1]) and (logits[:, 1] - 0.25).abs().max() <= 0.25:
        raise GuardError("The classifier's one output is a probability. Remove its final sigmoid to return the logit.")
    try:
        alone = predict(classifier, images[:1])
    except (RuntimeError, ValueError) as error:
        raise GuardError(
            "The classifier fails on a batch of one. Export it in eval mode, with a dynamic batch size."
        ) from error
    if not torch.allclose(alone, logits[:1], atol=0.01 * float(logits.abs().max())):
        raise GuardError(
            "The classifier's logits change with the batch or from call to call. Call eval() before you trace or "
            "export it, and remove randomness from its forward pass."
        )
    with torch.enable_grad():
        if not classifier(images[:2].clone().requires_grad_()).requires_grad:
            raise GuardError("No gradient flows through the classifier. Pass the float model, without no_grad inside.")
    return logits


def _check_normalisation(classifier: Classifier, images: Tensor, truth: np.ndarray, predictions: np.ndarray) -> None:
    """Refuse if a common normalisation is more accurate by a wide margin that chance does not explain."""
    images, truth, right = images[:96], truth[:96], (predictions == truth)[:96]
    if right.mean() > 0.9:
        return
    own = images.mean((0, 2, 3)).tolist(), images.std((0, 2, 3)).clamp(min=1e-3).tolist()
    trials = []
    for mean, std in (*COMMON_NORMALISATIONS, own):
        if len(mean) in (1, images.shape[1]):
            logits = predict(Classifier(classifier.network, mean, std).to(images.device), images)
            trials.append((logits.argmax(1).cpu().numpy() == truth, mean, std))
    best = max(trial[0].mean() for trial in trials)
    other, mean, std = next(trial for trial in trials if trial[0].mean() >= best - 0.03)
    won, lost = (other & ~right).sum(), (right & ~other).sum()
    if won - lost > max(0.1 * len(right), 3 * math.sqrt(won + lost)):
        flags = " ".join(f"--{name} {','.join(f'{v:.3g}' for v in vs)}" for name, vs in (("mean", mean), ("std", std)))
        raise GuardError(
            f"The normalisation looks wrong: holdout accuracy is {right.mean():.0%}, but {other.mean():.0%} with "
            f"{flags}. Pass the values that the classifier was trained with."
        )
