"""What `bench latency` times: the guard in each form, the bare classifier, and the peers."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sdk import Guard, GuardError, backends
from sdk.bundle import WEIGHTS, Bundle


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[np.ndarray], object]  # from the caller's uint8 array to results on the host
    backend: str = ""
    precision: str = ""
    guard: Guard | None = None
    cuda_graphs: bool = False
    subtracted_from: str | None = None


def guards(bundle: Bundle, device: str, names: Sequence[str] | None) -> Iterator[Contender]:
    """Each backend in fp32 and by default, each followed by the bare classifier in the precision that it runs first."""
    for name in names or backends.usable(bundle, backends.Runtime(device=device)):
        has_graphs = backends.LIBRARIES[name] == "torch" and device != "cpu"
        for asked in ("fp32", "auto"):
            for graphs in (True, False) if has_graphs else [False]:
                label = f"guard, {name} {asked}{', CUDA graphs' * graphs}"
                try:
                    guard = Guard.load(bundle.folder, device, name, asked, cuda_graphs=graphs)
                except GuardError as error:
                    print(f"Skipping {label}: {error}")
                    continue
                if precision := guard.first_pass if asked == "auto" else asked:
                    yield Contender(label, partial(guard.check, channels_last=False), name, precision, guard, graphs)
                    yield _bare(bundle, guard, backends.Runtime(name, device, precision), label, graphs)


def _bare(bundle: Bundle, guard: Guard, runtime: backends.Runtime, guarded: str, graphs: bool) -> Contender:
    name, precision = runtime.backend, runtime.precision
    contender = partial(Contender, backend=name, precision=precision, cuda_graphs=graphs)
    label = f"bare, {name} {precision}{', CUDA graphs' * graphs}"
    if backends.LIBRARIES[name] == "torch":
        backend: Any = backends.start(bundle, name, runtime)
        classify = _recorded(backend, bundle.manifest.input.shape) if graphs else backend.classify
        return contender(label, _through_torch(classify, runtime.device))
    if precision == "bf16":  # it runs the classifier and the twin apart
        backend = backends.start(bundle, name, runtime)
        return contender(label, lambda pixels: backend.first_graph.run(pixels / np.float32(255)))
    if importlib.util.find_spec("onnx"):
        backend = backends.start(_ClassifierOnly(bundle.folder, bundle.manifest), name, runtime)
        return contender(label, partial(_run_bare, backend))
    return contender(f"{label} (guard minus twin)", partial(_run_twin, guard), subtracted_from=guarded)


def eager(bundle: Bundle, device: str, spec: str | None, weights: Path | None, peers: bool) -> Iterator[Contender]:
    """The user's unguarded model. Without its SPEC, the bundle's traced graph stands in, run op by op."""
    from sdk.backends.graphs import load_parts

    model = load_parts(bundle, device).classifier
    if spec is None:
        yield Contender("bare, traced", _through_torch(model, device))
        return
    import safetensors.torch

    from builder.subject import Classifier, load_model

    weights_file = safetensors.torch.load(bundle.read(WEIGHTS))
    statistics = (weights_file[f"classifier.{name}"].flatten().tolist() for name in ("mean", "std"))
    model = Classifier(load_model(spec, weights).eval(), *statistics).to(device)
    yield Contender("bare, eager", _through_torch(model, device))
    if peers:
        yield from _peers(model, bundle.manifest.input.shape, device)


def _peers(model: Any, shape: tuple[int, int, int], device: str) -> Iterator[Contender]:
    """Each gives a label and a score from one pass. They are fitted on random features, which costs them no time."""
    import torch

    from bench import networks, peers

    model = copy.deepcopy(model)
    seen: dict[str, Any] = {}
    networks.last_layer(model).register_forward_pre_hook(lambda _, inputs: seen.update(features=inputs[0]))

    def outputs(images: Any) -> tuple[Any, Any]:
        return model(images), seen["features"]

    logits, features = outputs(torch.zeros(1, *shape, device=device))
    labels = torch.arange(max(2000, 2 * logits.shape[1])) % logits.shape[1]
    for name, peer in peers.pytorch_ood(torch.randn(len(labels), features.shape[1]), labels).items():
        yield Contender(name, _through_torch(lambda x, peer=peer: peer(*(t.cpu() for t in outputs(x))), device))  # type: ignore[misc]
    art, classify = peers.art_detector(shape), _through_torch(model, device)
    yield Contender("ART BinaryInputDetector", lambda x: (classify(x), art.detect(x / np.float32(255))))


def _recorded(backend: Any, shape: tuple[int, int, int]) -> Callable[[Any], Any]:
    import torch

    from sdk.backends.cuda_graphs import CudaGraphs
    from sdk.backends.torch import unprofiled

    with unprofiled():
        graphs = CudaGraphs(backend.classify, lambda _: (), lambda *_: (), shape, torch.device(backend.device))
    return lambda images: graphs.run(images)[0]


def _run_bare(backend: backends.Backend, pixels: np.ndarray) -> object:
    return backend.run(pixels / np.float32(255), None)


def _run_twin(guard: Guard, pixels: np.ndarray) -> object:
    return guard._backend.run(pixels / np.float32(255), np.zeros((len(pixels), len(guard.classes)), np.float32))


def _through_torch(model: Callable[[Any], Any], device: str) -> Callable[[np.ndarray], object]:
    import torch

    from sdk.backends.torch import unprofiled

    def call(pixels: np.ndarray) -> object:
        with torch.no_grad(), unprofiled():
            return model(torch.from_numpy(pixels).to(device) / 255).cpu()

    return call


class _ClassifierOnly(Bundle):
    """Serves the ONNX graphs without the twin and the fusion head."""

    def read(self, name: str) -> bytes:
        import onnx

        if not name.startswith("guard-"):
            return super().read(name)
        extractor = onnx.utils.Extractor(onnx.load_from_string(super().read(name)))
        return extractor.extract_model(["images"], ["logits"]).SerializeToString()
