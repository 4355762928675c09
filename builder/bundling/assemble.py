"""From a trained guard to a sealed bundle: export, parity with the eager model, and calibration."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import Tensor

from builder.bundling import export, precisions, variants
from builder.compute import set_layout
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.networks.guarded import Guarded
from builder.options import Options
from builder.progress import note
from sdk import backends, calibration, probes
from sdk.arrays import to_numpy
from sdk.bundle import Bundle, Manifest, guard_onnx
from sdk.errors import GuardError

PARITY_BATCHES = (1, 3, 8)
PARITY_TOLERANCE = 2e-3
LABELS_KEPT = 0.995
CAUGHT_DROP = 0.01
RANGE_IMAGES = 128


@dataclass(frozen=True)
class Trial:
    """Adversarial examples that nothing was fitted on, by kind."""

    images: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]  # the true ones


def assemble(
    guarded: Guarded,
    manifest: Manifest,
    splits: Splits,
    trial: Trial,
    options: Options,
    signing_key: Ed25519PrivateKey | None,
    folder: Path,
) -> None:
    left_out: dict[str, str] = {}
    manifest = replace(manifest, about=manifest.about | {"left_out": left_out})
    sample = splits.fit[np.arange(max(PARITY_BATCHES)) % len(splits.fit)].images().cpu()
    set_layout(guarded, torch.contiguous_format)
    _export(guarded.cpu(), sample, manifest, folder, left_out)

    wanted = ["fp32"]
    for precision in options.precisions:
        if "onnx" in left_out:
            left_out[precision] = "it needs the ONNX graph"
            continue
        note(f"Converting to {precision}")
        try:
            precisions.write_reduced(precision, folder, _range_images(splits.train))
        except Exception as error:  # the converters raise many types
            left_out[precision] = f"the conversion failed: {export.first_line(error)}"
            continue
        able = [
            name for name, known in backends.PRECISIONS.items() if precision in known and backends.is_installed(name)
        ]
        wanted += [backends.variant(name, precision) for name in able]

    bundle = variants.open_unsealed(folder, replace(manifest, calibration={variant: [] for variant in wanted}))
    sealer, measured = _calibrate(bundle, splits, trial, str(splits.fit.device), left_out)
    sealer.seal(folder, replace(manifest, about=manifest.about | measured), signing_key)


def _export(guarded: Guarded, sample: Tensor, manifest: Manifest, folder: Path, left_out: dict[str, str]) -> None:
    note("Exporting, and comparing each backend with the eager model")
    export.write_torchscript(guarded, sample[:2], folder)
    check_parity(guarded, sample, variants.open_unsealed(folder, manifest), "torchscript")
    try:
        export.write_onnx(guarded, sample[:2], folder)
        bundle = variants.open_unsealed(folder, manifest)
        check_parity(guarded, sample, bundle, "onnx")
    except Exception as error:  # the exporter raises many types
        left_out["onnx"] = export.first_line(error)
        for path in folder.glob("*.onnx"):
            path.unlink()
        return
    if backends.is_installed("openvino"):
        with variants.leaving_out("openvino", left_out):
            variants.require_openvino_survives(folder / guard_onnx("fp32"), manifest.input)
            check_parity(guarded, sample, bundle, "openvino")


@torch.no_grad()
def check_parity(guarded: Guarded, sample: Tensor, bundle: Bundle, name: str) -> None:
    backend = backends.start(bundle, name, backends.Runtime(name, "cpu"))
    for size in PARITY_BATCHES:
        images = sample[-size:]
        expected = guarded(images)
        for given in (None, backend.adopt(expected[0])):
            try:
                found = backend.run(backend.adopt(images), given)
                gap = max(probes.deviation(to_numpy(f), e.numpy()) for f, e in zip(found, expected, strict=True))
            except Exception:  # each runtime has its own exception types
                gap = float("inf")
            if gap > PARITY_TOLERANCE:
                raise GuardError(
                    f"The {name} export differs from the classifier at batch {size}. Tracing fixes Python values such "
                    "as len(x) and branches on data: use x.shape[0] and tensor operations instead."
                )


def _range_images(train: ImageSet) -> np.ndarray:
    count = min(RANGE_IMAGES, max(2**22 // np.prod(train.contract.shape), 8))
    return to_numpy(train[np.random.default_rng(0).permutation(len(train))[:count]].images())


@dataclass(frozen=True)
class Showing:
    """How one variant does on the holdout and on the trial."""

    scores: np.ndarray  # of the calibration images
    labels: np.ndarray  # of the calibration images, then of the fitting images
    missed: dict[str, int]


def _calibrate(
    bundle: Bundle, splits: Splits, trial: Trial, device: str, left_out: dict[str, str]
) -> tuple[variants.Sealer, dict[str, object]]:
    """A reduced precision is kept only if it keeps the labels and catches nearly as much as fp32."""
    sealer, sizes = variants.Sealer(bundle.manifest.input), {kind: len(labels) for kind, labels in trial.labels.items()}
    showings, labels_kept = {}, {}
    for variant, backend in variants.start_variants(bundle, device, left_out):
        note(f"Calibrating {variant}")
        showing = showings[variant] = _show(backend, bundle.manifest, splits, trial)
        kept = labels_kept[variant] = float((showing.labels == showings["fp32"].labels).mean())
        drop = (sum(showing.missed.values()) - sum(showings["fp32"].missed.values())) / max(sum(sizes.values()), 1)
        with variants.leaving_out(variant, left_out):
            if kept < LABELS_KEPT:
                raise GuardError(f"it keeps {kept:.1%} of the labels, under {LABELS_KEPT:.1%}")
            if drop > CAUGHT_DROP:
                raise GuardError(f"it catches {100 * drop:.1f} points less than fp32, over {100 * CAUGHT_DROP:g}")
            sealer.add(variant, backend, showing.scores)
    truth = np.append(splits.calibration.classes, splits.fit.classes)
    return sealer, {
        "accuracy": float((showings["fp32"].labels == truth).mean()),
        "caught": {kind: [size - showings["fp32"].missed[kind], size] for kind, size in sizes.items()},
        "labels_kept": labels_kept,
    }


def _show(backend: backends.Backend, manifest: Manifest, splits: Splits, trial: Trial) -> Showing:
    run = partial(variants.run, backend, manifest.input)
    clean, fitted = (run(variants.unit_batches(images)) for images in (splits.calibration, splits.fit))
    threshold = calibration.threshold(np.sort(clean.scores), manifest.false_alarm_rate)
    missed = {}
    for kind, images in trial.images.items():
        attacked = run([images])
        missed[kind] = int(((attacked.labels != trial.labels[kind]) & (attacked.scores <= threshold)).sum())
    return Showing(clean.scores, np.append(clean.labels, fitted.labels), missed)
