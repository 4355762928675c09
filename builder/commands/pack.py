"""`pack`: from a classifier and images to a verified bundle."""

import importlib.metadata
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from builder import keys
from builder.bundling import export
from builder.bundling.assemble import Trial, assemble
from builder.bundling.confirmation import confirm
from builder.bundling.publish import publishing
from builder.compute import predict, seeded
from builder.images import image_set, labels, splits
from builder.images.sources import Source, open_source
from builder.learning import attack_sets, benign
from builder.learning.origins import FRESH, origins
from builder.learning.recipe import Recipe
from builder.learning.stages import Stages, work_folder
from builder.options import Options
from builder.progress import note
from builder.subject import preflight
from builder.subject.checkpoints import load_weights
from builder.subject.models import load_model
from builder.subject.preflight import Subject
from builder.summary import Summary
from sdk.arrays import to_numpy
from sdk.backends.live import frozen_copy
from sdk.backends.torch import resolve_device
from sdk.calibration import require_countable
from sdk.manifest import About, Manifest


def pack(
    model: nn.Module | str, *, holdout: Any, out: str | os.PathLike[str], train: Any = None, **options: Any
) -> Summary:
    """Train, calibrate and write a bundle to `out`. The keywords are the command line's flags (`Options`).

    `model` is a SPEC or a live module, which is left as it was. Data is a path, a Dataset, or (images, labels).
    """
    settings, folder = Options(**options), Path(out).resolve()
    signing_key = keys.read_signing_key(settings.sign)
    with (
        publishing(folder) as staging,
        work_folder(folder, settings.work_dir) as stages,
        export.plain_attention(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        recipe, facts = prepare(model, train, holdout, settings, stages)
        subject, sets, settings = recipe.subject, recipe.splits, recipe.options
        parts, trained = recipe.train()
        about, counted = About(**facts | trained), settings.false_alarms_of or "all"
        manifest = Manifest(subject.contract, tuple(subject.classes), settings.false_alarm_rate, about, counted)
        assemble(parts, manifest, sets, _trial(recipe), settings, signing_key, staging, subject.macs)
        result = confirm(staging, subject.classifier, sets.fit)
    note(f"Wrote {out}")
    return result


def prepare(
    model: nn.Module | str, train: Any, holdout: Any, options: Options, stages: Stages
) -> tuple[Recipe, dict[str, Any]]:
    """Everything before training: the preflight, decoding and splitting."""
    device = resolve_device(options.device)
    key = keys.read_key(options.key_file) if options.key_file else options.key or stages.random_key()
    sources = [open_source(given) for given in (holdout, train) if given is not None]
    splits.require_enough(len(sources[0]), options.false_alarm_rate, train is not None)
    is_labelled = sources[0].labels is not None
    options = replace(options, false_alarms_of=options.false_alarms_of or ("correct" if is_labelled else "all"))
    if options.pretrained_twin != FRESH:
        origins(options.pretrained_twin)  # a mistyped name stops the pack here
    require_countable(str(options.false_alarms_of), is_labelled)
    is_pretrained = isinstance(model, str) and model.startswith("timm:") and options.weights is None
    subject = preflight.examine(_network(model, options), sources, options, device, is_pretrained)
    export.require_traceable(subject.classifier, torch.zeros(2, *subject.contract.shape, device=device))

    decoded = [_labelled(source, subject, options, stages, device) for source in sources]

    def is_right(batch: image_set.ImageSet) -> np.ndarray:
        return (predict(subject.classifier, batch.images()).argmax(1) == batch.labels()).cpu().numpy()

    picker = is_right if options.false_alarms_of == "correct" else None
    sets = splits.split(
        None if train is None else decoded[1], decoded[0], options.false_alarm_rate, options.seed, picker
    )
    if sets.duplicates:
        note(f"Counted once or not at all: {sets.duplicates} holdout images that repeat each other or training images.")
    facts: dict[str, Any] = {
        "advguard": importlib.metadata.version("advguard"),
        "images": {"train": len(sets.train), "fit": len(sets.fit), "calibration": len(sets.calibration)},
        "duplicates": sets.duplicates,
        "model_labelled": [name for name, s in zip(("holdout", "train"), sources, strict=False) if s.labels is None],
        "effort": options.effort if isinstance(options.effort, str) else "custom",
        "eps": options.eps_for(subject.contract),
        **{name: getattr(options, name) for name in ("fed", "transform", "harden")},
    }
    return Recipe(subject, sets, options, stages, key.encode() if isinstance(key, str) else key), facts


def _trial(recipe: Recipe) -> Trial:
    images = recipe.splits.calibration
    kinds = attack_sets.trial_kinds(images)
    found = recipe.attacked("trial-examples", images, recipe.trial_count, kinds)
    examples, truth = ({kind.name: found[kind.name + part].numpy() for kind in kinds} for part in ("", " labels"))
    with seeded(recipe.options.seed):
        varied = benign.varied(images[: 4 * recipe.trial_count].images(), images.contract.levels, recipe.eps)
    return Trial(examples, truth, to_numpy(varied))


def _network(model: nn.Module | str, options: Options) -> nn.Module:
    """A frozen float32 copy."""
    if isinstance(model, nn.Module):
        network = frozen_copy(model)
        if options.weights is not None:
            load_weights(network, options.weights, key=options.weights_key)
        return network.float()
    torch.manual_seed(options.seed)
    return frozen_copy(load_model(str(model), options.weights, options.weights_key)).float()


def _labelled(
    source: Source, subject: Subject, options: Options, stages: Stages, device: torch.device
) -> image_set.ImageSet:
    """Where the data has no labels, the classifier's stand in."""
    images = image_set.decode(source, subject.contract, device, masks=options.masks, scratch=stages.folder)
    if source.labels is not None:
        return replace(images, classes=labels.to_indices(source.labels, subject.classes))
    note("These images have no labels, so the classifier's labels stand in.")
    predicted = [predict(subject.classifier, batch.images()).argmax(1).cpu() for batch in images.batches()]
    return replace(images, classes=np.concatenate(predicted))
