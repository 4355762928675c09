"""Finished stages of a pack, kept on disk so that it can resume."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from builder import keys
from builder.compute import seeded
from builder.learning import tuning
from builder.progress import note
from sdk.bundle import beside
from sdk.errors import GuardError


@dataclass(frozen=True)
class Stages:
    """Results on disk, each named after everything that it depends on."""

    folder: Path
    announce: bool = True

    def name_for(self, stage: str, inputs: object) -> str:
        return f"{stage}-{hashlib.sha256(repr((tuning.REVISION, stage, inputs)).encode()).hexdigest()[:24]}"

    def run(self, name: str, inputs: object, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Each stage is seeded from its inputs, so a resumed pack equals an unbroken one."""
        path = self.folder / f"{self.name_for(name, inputs)}.safetensors"
        if path.exists() and self.announce:
            note(f"Reusing the finished stage: {name}")
        if not path.exists():
            with seeded(int(path.stem[-12:], 16)):
                tensors = {key: value.detach().cpu().clone().contiguous() for key, value in make().items()}
            write_whole(path, safetensors.torch.save(tensors))
        return safetensors.torch.load(path.read_bytes())

    def random_key(self) -> bytes:
        """Drawn once and kept with the stages that depend on it."""
        path = self.folder / "twin.key"
        if not path.exists():
            keys.write_secret(path, keys.new_key())
        return keys.read_key(path)


def write_whole(path: Path, content: bytes) -> None:
    """Private, and never seen half written, even where runs share the folder."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.unlink(missing_ok=True)
    keys.write_secret(partial, content)
    partial.replace(path)


@contextlib.contextmanager
def work_folder(out: Path, chosen: Path | None) -> Iterator[Stages]:
    """A private folder. The default one, beside `out`, outlives only a pack that stops with stages finished."""
    folder = chosen or beside(out, "work")
    if folder.resolve().is_relative_to(out):
        raise GuardError("--work-dir holds the key, so it must lie outside --out.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise GuardError(f"Cannot write to {folder}: {error.strerror}. Choose a writable --work-dir.") from error
    try:
        yield Stages(folder)
    except BaseException:
        if chosen is None and not any(folder.glob("*.safetensors")):
            shutil.rmtree(folder)
        raise
    if chosen is None:
        shutil.rmtree(folder)
