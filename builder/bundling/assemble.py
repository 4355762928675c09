"""From a trained guard to a sealed bundle: the graphs, their reduced precisions, and the calibration of each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from builder.bundling import bands, export, graphs, precisions, seal
from builder.compute import set_layout
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.judging import Judged, judge
from builder.options import Options
from builder.progress import note
from builder.subject.placement import place
from sdk import backends
from sdk.arrays import to_numpy
from sdk.backends.graphs import Parts
from sdk.bundle import Bundle
from sdk.errors import GuardError
from sdk.manifest import About, Manifest

LABELS_KEPT = 0.995  # a reduced precision must keep this share of the holdout's labels,
CAUGHT_DROP = 0.01  # and miss at most this much more of the trial than fp32
RANGE_IMAGES = 128  # set the ranges of int8 activations
FEWEST_MACS = 2e7  # a smaller classifier is too quick for a first pass to save any time


@dataclass(frozen=True)
class Trial:
    """Adversarial examples that nothing was fitted on, by kind."""

    images: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]  # the true ones
    varied: np.ndarray  # benign images, after harmless changes


def assemble(
    parts: Parts,
    manifest: Manifest,
    splits: Splits,
    trial: Trial,
    options: Options,
    signing_key: Ed25519PrivateKey | None,
    folder: Path,
    classifier_macs: int,
) -> None:
    note("Exporting, and comparing each graph with the eager model")
    sample = splits.fit[np.arange(max(graphs.PARITY_BATCHES)) % len(splits.fit)].images().cpu()
    set_layout(parts, torch.contiguous_format)
    if splits.fit.device.type != "cpu":
        place(parts, sample.device)
    left_out = graphs.write_graphs(parts.cpu(), sample, manifest, folder)
    wanted = ["fp32"]
    for precision in options.precisions:
        with seal.leaving_out(precision, left_out):
            wanted += _convert(precision, folder, splits.train, "onnx" not in left_out)

    about = replace(manifest.about, left_out=left_out)
    bundle = seal.open_unsealed(folder, replace(manifest, about=about, calibration={name: [] for name in wanted}))
    sealer = seal.Sealer(manifest, splits.calibration, "holdout" not in about.model_labelled)
    sealer.seal(folder, _calibrate(sealer, bundle, splits, trial, classifier_macs >= FEWEST_MACS), signing_key)


def _convert(precision: str, folder: Path, train: ImageSet, has_onnx: bool) -> list[str]:
    """Returns the variants that the installed backends make of it."""
    if not has_onnx:
        raise GuardError("it needs the ONNX graph")
    able = (name for name, known in backends.PRECISIONS.items() if precision in known and backends.is_installed(name))
    variants = [backends.variant(name, precision) for name in able]
    if precision == "bf16":  # the runtime converts it
        return variants
    note(f"Converting to {precision}")
    count = min(RANGE_IMAGES, max(2**22 // np.prod(train.contract.shape), 8))
    images = to_numpy(train[np.random.default_rng(0).permutation(len(train))[:count]].images())
    try:
        precisions.write_reduced(precision, folder, images)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the converters raise many types
        raise GuardError(f"the conversion failed: {export.reason(error)}") from error
    return variants


def _calibrate(sealer: seal.Sealer, bundle: Bundle, splits: Splits, trial: Trial, wants_bands: bool) -> About:
    """A reduced precision may run alone only if it keeps the labels and catches nearly as much as fp32.

    Whether it may serve as a first pass depends only on how often it would leave a result in doubt.
    """
    about, labels, labels_kept = bundle.manifest.about, {}, {}
    scores: dict[str, dict[str, np.ndarray]] = {}  # by variant and kind, of the examples that still fool it
    thresholds: dict[str, float] = {}
    everything: dict[str, Judged] = {}

    def missed(variant: str) -> int:
        return sum(int((found <= thresholds[variant]).sum()) for found in scores[variant].values())

    for variant, backend in seal.start_variants(bundle, str(splits.fit.device), about.left_out):
        note(f"Calibrating {variant}")
        with seal.leaving_out(variant, about.left_out):
            guard = seal.uncalibrated(backend, bundle.manifest)
            clean, fitted = (judge(guard, images.unit_batches()) for images in (splits.calibration, splits.fit))
            labels[variant], thresholds[variant] = (
                np.append(clean.label, fitted.label),
                sealer.calibration(clean).threshold,
            )
            attacked = {kind: judge(guard, [images]) for kind, images in trial.images.items()}
            scores[variant] = {kind: seen.score[seen.label != trial.labels[kind]] for kind, seen in attacked.items()}
            if wants_bands and len(bundle.manifest.calibration) > 1:
                everything[variant] = Judged.joined([clean, fitted, judge(guard, [trial.varied]), *attacked.values()])
            if wants_bands and variant != "fp32":
                with seal.leaving_out(f"{variant} first", about.left_out):
                    found = bands.measure(
                        everything[variant], everything["fp32"], len(labels[variant]), thresholds["fp32"]
                    )
                    sealer.add_first_pass(variant, backend, found)
            kept = labels_kept[variant] = float((labels[variant] == labels["fp32"]).mean())
            drop = (missed(variant) - missed("fp32")) / max(sum(map(len, trial.labels.values())), 1)
            if kept < LABELS_KEPT:
                raise GuardError(f"it keeps {kept:.1%} of the labels, under {LABELS_KEPT:.1%}")
            if drop > CAUGHT_DROP:
                raise GuardError(f"it catches {100 * drop:.1f} points less than fp32, over {100 * CAUGHT_DROP:g}")
            sealer.add(variant, backend, clean)
    return replace(
        about,
        accuracy=float((labels["fp32"] == np.append(splits.calibration.classes, splits.fit.classes)).mean()),
        attack_scores={kind: np.nan_to_num(np.sort(found)).tolist() for kind, found in scores["fp32"].items()},
        labels_kept=labels_kept,
    )
