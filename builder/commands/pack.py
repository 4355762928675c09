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
from builder.compute import predict
from builder.images import image_set, labels, splits
from builder.images.sources import Source, open_source
from builder.learning import attack_sets
from builder.learning.recipe import Recipe
from builder.learning.stages import Stages, work_folder
from builder.options import Options
from builder.progress import note
from builder.subject import preflight
from builder.subject.checkpoints import load_weights
from builder.subject.models import load_model
from builder.subject.preflight import Subject
from builder.summary import Summary
from sdk.backends.live import frozen_copy
from sdk.backends.torchscript import resolve_device
from sdk.bundle import Manifest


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
        guarded, trained = recipe.train()
        subject, sets = recipe.subject, recipe.splits
        found = recipe.attacked("trial-examples", sets.calibration, max(recipe.attack_count // 2, 4))
        names = [kind.name for kind in attack_sets.kinds(settings.eps)]
        trial = Trial({name: found[name].numpy() for name in names}, {n: found[f"{n} labels"].numpy() for n in names})
        manifest = Manifest(
            subject.contract, tuple(subject.classes), settings.false_alarm_rate, {}, {}, facts | trained
        )
        assemble(guarded, manifest, sets, trial, settings, signing_key, staging)
        result = confirm(staging, subject.classifier, sets.fit)
    note(f"Wrote {out}")
    return result


def prepare(
    model: nn.Module | str, train: Any, holdout: Any, options: Options, stages: Stages
) -> tuple[Recipe, dict[str, object]]:
    """Everything before training: the preflight, decoding and splitting."""
    device = resolve_device(options.device)
    key = keys.read_key(options.key_file) if options.key_file else options.key or stages.random_key()
    sources = [open_source(given) for given in (holdout, train) if given is not None]
    splits.require_enough(len(sources[0]), options.false_alarm_rate, train is not None)
    is_pretrained = isinstance(model, str) and model.startswith("timm:") and options.weights is None
    subject = preflight.examine(_network(model, options), sources, options, device, is_pretrained)
    export.trace(subject.classifier, torch.zeros(2, *subject.contract.shape, device=device))  # fail now, not at the end

    decoded = [_labelled(source, subject, options, stages, device) for source in sources]
    sets = splits.split(None if train is None else decoded[1], decoded[0], options.false_alarm_rate, options.seed)
    if sets.duplicates:
        note(f"Left out of calibration: {sets.duplicates} duplicates of training images or of each other.")
    facts = {
        "advguard": importlib.metadata.version("advguard"),
        "images": {"train": len(sets.train), "fit": len(sets.fit), "calibration": len(sets.calibration)},
        "duplicates": sets.duplicates,
        "model_labelled": [name for name, s in zip(("holdout", "train"), sources, strict=False) if s.labels is None],
        "effort": options.effort if isinstance(options.effort, str) else "custom",
        **{name: getattr(options, name) for name in ("eps", "fed", "transform", "harden", "pretrained_twin")},
    }
    return Recipe(subject, sets, options, stages, key.encode() if isinstance(key, str) else key), facts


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
