"""From a trained guard to a sealed bundle: export, parity with the eager model, and calibration."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import Tensor

from builder import export, precisions, variants
from builder.classifier import set_layout
from builder.data import ImageSet
from builder.detector import Guarded
from builder.options import Options
from builder.progress import note
from builder.splits import Splits
from sdk import backends, calibration, probes
from sdk.arrays import to_numpy
from sdk.bundle import Bundle, Manifest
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
    sealer.seal(folder, replace(manifest, about={**manifest.about, **measured, "left_out": left_out}), signing_key)


def _export(guarded: Guarded, sample: Tensor, manifest: Manifest, folder: Path, left_out: dict[str, str]) -> None:
    note("Exporting, and comparing each backend with the eager model")
    export.write_torchscript(guarded, sample[:2], folder)
    check_parity(guarded, sample, variants.open_unsealed(folder, manifest), "torchscript")
    try:
        export.write_onnx(guarded, sample[:2], folder)
        bundle = variants.open_unsealed(folder, manifest)
        for name in filter(backends.is_installed, ("onnx", "openvino")):
            check_parity(guarded, sample, bundle, name)
    except Exception as error:  # the exporter raises many types
        left_out["onnx"] = export.first_line(error)
        for path in folder.glob("*.onnx"):
            path.unlink()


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


def _calibrate(
    bundle: Bundle, splits: Splits, trial: Trial, device: str, left_out: dict[str, str]
) -> tuple[variants.Sealer, dict[str, object]]:
    """A reduced precision is kept only if it keeps the labels and catches nearly as much as fp32."""
    contract, rate = bundle.manifest.input, bundle.manifest.false_alarm_rate
    sealer, kept_shares = variants.Sealer(contract), {}
    for variant, backend in variants.start_variants(bundle, device, left_out):
        note(f"Calibrating {variant}")
        clean = variants.run(backend, contract, variants.unit_batches(splits.calibration))
        labels = np.append(clean.labels, variants.run(backend, contract, variants.unit_batches(splits.fit)).labels)
        threshold = calibration.threshold(np.sort(clean.scores), rate)
        missed = {}
        for kind, images in trial.images.items():
            attacked = variants.run(backend, contract, [images])
            missed[kind] = int(((attacked.labels != trial.labels[kind]) & ~(attacked.scores > threshold)).sum())
        try:
            if variant == "fp32":
                reference_labels, reference_missed = labels, missed
                measured: dict[str, object] = {
                    "accuracy": float((labels == np.append(splits.calibration.classes, splits.fit.classes)).mean()),
                    "caught": {
                        kind: [len(trial.images[kind]) - n, len(trial.images[kind])] for kind, n in missed.items()
                    },
                }
            kept = float((labels == reference_labels).mean())
            drop = (sum(missed.values()) - sum(reference_missed.values())) / max(
                sum(map(len, trial.labels.values())), 1
            )
            if kept < LABELS_KEPT or drop > CAUGHT_DROP:
                raise GuardError(
                    f"it keeps {kept:.1%} of labels and catches {100 * drop:.1f} points fewer attacks; "
                    f"the limits are {LABELS_KEPT:.1%} and {100 * CAUGHT_DROP:g}"
                )
            sealer.add(variant, backend, clean.scores)
            kept_shares[variant] = kept
        except GuardError as error:
            if variant == "fp32":
                raise
            left_out[variant] = str(error)
    return sealer, {**measured, "labels_kept": kept_shares}
