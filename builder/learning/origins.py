"""Where the weights of pretrained trunks come from: the model hub, or the user's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm

from builder.subject.models import load_model
from sdk.errors import GuardError

FRESH = "none"
ACCURATE, HARDENED = "timm:mobilenetv3_large_100.ra_in1k", "timm:mobilenetv3_small_100.lamb_in1k"


class NoHub(GuardError):
    """Weights could not be downloaded."""


@dataclass(frozen=True)
class Origin:
    spec: str
    file: Path | None = None

    def load(self) -> Any:
        if self.file is not None:
            return load_model(self.spec, self.file)
        try:
            return load_model(self.spec, None)
        except GuardError as error:
            raise NoHub(
                f"The twin needs the weights of {self.spec}, and the model hub did not give them "
                f"({type(error.__cause__).__name__}). Connect this machine to huggingface.co; or download "
                f"model.safetensors of {_page(ACCURATE)} and of {_page(HARDENED)}, and pass --pretrained-twin "
                f"FIRST,SECOND; or pass --pretrained-twin {FRESH} for a twin trained from nothing, which stops far "
                "fewer attacks on photographs."
            ) from error

    def blank(self) -> Any:
        """The architecture alone."""
        return timm.create_model(self.spec.removeprefix("timm:"))


def origins(asked: str | None) -> list[Origin]:
    """Of the accurate and of the hardened trunk. Each is timm:NAME, timm:NAME=FILE or FILE; one may serve both."""
    parts = asked.split(",") if asked else [ACCURATE, HARDENED]
    if len(parts) > 2:
        raise GuardError("--pretrained-twin takes at most two networks: the accurate trunk's, and the hardened one's.")
    found = [_origin(part.strip(), usual) for part, usual in zip(parts, (ACCURATE, HARDENED), strict=False)]
    return [found[0], found[-1]]


def _origin(text: str, usual: str) -> Origin:
    spec, _, file = text.partition("=") if text.startswith("timm:") else (usual, "", text or ".")
    name = spec.removeprefix("timm:")
    if not (":" in name or timm.is_model(name)) or (file and not Path(file).is_file()):
        raise GuardError(
            f"--pretrained-twin takes timm:NAME of a model that timm has, a file of weights, timm:NAME=FILE, or "
            f"{FRESH}. {text!r} is none of these."
        )
    return Origin(spec, Path(file) if file else None)


def _page(spec: str) -> str:
    return spec.replace("timm:", "huggingface.co/timm/")
