"""From a `--model` SPEC and a checkpoint to a torch module."""

import functools
import importlib
import importlib.util
import sys
import zipfile
from pathlib import Path
from typing import Any

from torch import nn

from builder.subject.checkpoints import load_weights
from builder.subject.placement import Exported
from sdk import backends
from sdk.backends.graphs import using_jit
from sdk.backends.scripts import load_script
from sdk.errors import GuardError

SPEC_FORMS = "torchvision:NAME, timm:NAME, file.py:factory, package.module:factory, a TorchScript .pt or a .pt2"
# With their published weights, torchvision rescales the input of these two. Their auxiliary heads serve only training.
TORCHVISION_OPTIONS = {name: {"aux_logits": False, "init_weights": False} for name in ("googlenet", "inception_v3")}


def load_model(spec: str, weights: Path | None, weights_key: str | None = None) -> nn.Module:
    origin, _, name = spec.rpartition(":")
    is_named = origin in ("torchvision", "timm")
    if origin == "torchvision" and weights is None:
        raise GuardError(f"{spec} is an architecture only. Pass its checkpoint with --weights.")
    try:
        if Path(spec).suffix in (".pt", ".pth", ".ts", ".jit", ".pt2") or Path(spec).is_file():
            model = _from_file(Path(spec))
        elif origin == "torchvision":
            model = importlib.import_module("torchvision").models.get_model(
                name, **TORCHVISION_OPTIONS.get(name.lower(), {})
            )
        elif spec.startswith("timm:"):
            model = importlib.import_module("timm").create_model(spec.removeprefix("timm:"), pretrained=weights is None)
        elif origin:
            model = functools.reduce(getattr, name.split("."), _import(origin))()
        else:
            raise GuardError(f"Cannot read the model {spec!r}. The forms are {SPEC_FORMS}.")
    except GuardError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise GuardError(f"Cannot build the model {spec}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise GuardError(f"{spec} returned a {type(model).__name__}, not a torch.nn.Module.")
    if weights is not None:
        load_weights(model, weights, is_named, weights_key)
    if origin == "torchvision" and name.lower() in TORCHVISION_OPTIONS:
        model.transform_input = next(model.parameters()).shape[1] == 3  # type: ignore[assignment]
    return model


def _from_file(path: Path) -> nn.Module:
    if not path.is_file():
        raise GuardError(f"The model file {path} does not exist.")
    if path.suffix == ".pt2":
        return Exported(path.read_bytes())
    if not zipfile.is_zipfile(path) or not any(zipfile.Path(path).glob("*/constants.pkl")):
        raise GuardError(
            f"{path} is not a TorchScript file. If it holds weights, pass it as --weights and name the architecture "
            f"with --model: {SPEC_FORMS}."
        )
    if not backends.is_installed("torchscript"):
        raise GuardError(f"{path} is TorchScript, but {backends.NO_TORCHSCRIPT}.")
    with using_jit():
        return load_script(path.read_bytes(), "cpu")


def _import(origin: str) -> Any:
    """The folder goes on sys.path, as for a script, so that the module can import its neighbours."""
    folder = str(Path(origin).resolve().parent if origin.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not origin.endswith(".py"):
        return importlib.import_module(origin)
    spec = importlib.util.spec_from_file_location(f"user_{Path(origin).stem}", origin)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
