"""Calibration of a folder of graphs: each precision on its own outputs, through the backend that will run it."""

import contextlib
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch.nn import functional as F

import sdk
from builder.images.image_set import ImageSet
from sdk import backends, probes
from sdk.arrays import to_numpy
from sdk.bundle import MANIFEST, PROBES, SIGNATURE, Bundle, Manifest, describe, guard_onnx
from sdk.contract import Contract
from sdk.errors import GuardError
from sdk.inputs import chunk_size

PROBE_COUNT = 2


@dataclass(frozen=True)
class Outputs:
    labels: np.ndarray
    scores: np.ndarray


def open_unsealed(folder: Path, manifest: Manifest) -> Bundle:
    """The folder's present files as a bundle, for use before the manifest is written."""
    entries = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            entries[path.name] = describe(file)
    return Bundle(folder, replace(manifest, files=entries))


def start_variants(bundle: Bundle, device: str, left_out: dict[str, str]) -> Iterator[tuple[str, backends.Backend]]:
    """Each variant in the manifest, fp32 first, on the backend that this machine would choose for it.

    A reduced precision that cannot start here goes into `left_out`, with the reason.
    """
    for variant in list(bundle.manifest.calibration):
        precision, _, only = variant.partition("-")
        runtime = backends.Runtime(only or "auto", "cpu" if only else device, precision)
        with leaving_out(variant, left_out):
            if only == "openvino" and backends.is_installed(only):
                require_openvino_survives(bundle.folder / guard_onnx(precision), bundle.manifest.input)
            yield variant, backends.start(bundle, backends.choose(bundle, runtime)[0], runtime)


@contextlib.contextmanager
def leaving_out(name: str, left_out: dict[str, str]) -> Iterator[None]:
    """A bundle can do without anything but fp32."""
    try:
        yield
    except GuardError as error:
        if name == "fp32":
            raise
        left_out[name] = str(error)


def require_openvino_survives(graph: Path, contract: Contract) -> None:
    """OpenVINO's compiler crashes its process on some valid graphs, so each is first tried in a process of its own."""
    trial = "import sys; from sdk.backends.openvino import rehearse; rehearse(sys.argv[1], *map(int, sys.argv[2:]))"
    command = [sys.executable, "-c", trial, str(graph), *map(str, contract.shape)]
    if status := subprocess.run(command, capture_output=True, cwd=Path(sdk.__file__).parents[1]).returncode:
        raise GuardError(f"OpenVINO fails on {graph.name} (exit status {status})")


def run(backend: backends.Backend, contract: Contract, batches: Iterable[np.ndarray]) -> Outputs:
    """On floats in [0, 1]."""
    labels, scores = [np.empty(0, int)], [np.empty(0, np.float32)]
    size = chunk_size(contract, backend.device)
    for batch in batches:
        for start in range(0, len(batch), size):
            logits, _, score = backend.run(backend.adopt(batch[start : start + size]), None)
            labels.append(to_numpy(logits).argmax(1))
            scores.append(to_numpy(score))
    return Outputs(np.concatenate(labels), np.concatenate(scores))


def unit_batches(images: ImageSet) -> Iterator[np.ndarray]:
    return (images.contract.to_unit(batch.pixels())[0] for batch in images.batches())


def make_probes(backend: backends.Backend, contract: Contract) -> np.ndarray:
    """Smooth random images. The score jumps where the top two logits swap, so the most clear-cut are kept."""
    coarse = torch.rand(8, contract.channels, 6, 6, generator=torch.Generator().manual_seed(0))
    brightness = torch.linspace(80, 255, 8).view(-1, 1, 1, 1)
    images = (F.interpolate(coarse, contract.shape[1:], mode="bilinear") * brightness).byte().numpy()
    ranked = np.sort(probes.probe_outputs(backend, images)["logits"], 1)
    return images[np.argsort(ranked[:, -2] - ranked[:, -1])[:PROBE_COUNT]]


class Sealer:
    """Collects each variant's calibration and probe outputs, then writes the manifest."""

    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._probes: dict[str, np.ndarray] = {}
        self.calibration: dict[str, list[float]] = {}

    def add(self, variant: str, backend: backends.Backend, scores: np.ndarray) -> None:
        if not np.isfinite(scores).all():
            raise GuardError(f"Some clean images get no finite score in {variant}. Check the weights and --range.")
        if not self._probes:
            self._probes["images"] = make_probes(backend, self._contract)
        outputs = probes.probe_outputs(backend, self._probes["images"])
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise GuardError(f"The classifier overflows on synthetic images in {variant}.")
        self._probes |= {f"{variant}.{name}": np.ascontiguousarray(values) for name, values in outputs.items()}
        self.calibration[variant] = np.sort(scores).tolist()

    def seal(self, folder: Path, manifest: Manifest, signing_key: Ed25519PrivateKey | None) -> None:
        precisions = {variant.partition("-")[0] for variant in self.calibration}
        for graph in list(folder.glob("guard-*.onnx")):
            if graph.stem.removeprefix("guard-") not in precisions:
                graph.unlink()
        (folder / PROBES).write_bytes(safetensors.numpy.save(self._probes))
        text = open_unsealed(folder, replace(manifest, calibration=self.calibration)).manifest.to_bytes()
        (folder / MANIFEST).write_bytes(text)
        if signing_key is not None:
            (folder / SIGNATURE).write_bytes(signing_key.sign(text))
