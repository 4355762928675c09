"""Where a pack does its work: finished stages for resuming, and a bundle that appears whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from builder import keys
from builder.compute import seeded
from builder.progress import note
from sdk.bundle import MANIFEST, SIGNATURE
from sdk.errors import GuardError


@dataclass(frozen=True)
class Stages:
    """Results on disk, each named after everything that it depends on."""

    folder: Path
    announce: bool = True

    def run(self, name: str, inputs: object, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Each stage is seeded from its inputs, so a resumed pack equals an unbroken one."""
        identity = hashlib.sha256(repr((name, inputs)).encode()).hexdigest()
        path = self.folder / f"{name}-{identity[:20]}.safetensors"
        if path.exists() and self.announce:
            note(f"Reusing the finished stage: {name}")
        if not path.exists():
            with seeded(int(identity[20:32], 16)):
                tensors = {key: value.detach().cpu().clone().contiguous() for key, value in make().items()}
            safetensors.torch.save_file(tensors, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return safetensors.torch.load(path.read_bytes())

    def random_key(self) -> bytes:
        """Drawn once and kept with the stages that depend on it."""
        path = self.folder / "twin.key"
        if not path.exists():
            keys.write_secret(path, keys.new_key())
        return keys.read_key(path)


@contextlib.contextmanager
def work_folder(out: Path, chosen: Path | None) -> Iterator[Stages]:
    """A private folder. The default one, beside `out`, outlives only a pack that stops with stages finished."""
    folder = chosen or out.with_name(f".{out.name}.advguard-work")
    if folder.resolve().is_relative_to(out):
        raise GuardError("--work-dir holds the key, so it must lie outside --out.")
    with _writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        yield Stages(folder)
    except BaseException:
        if chosen is None and not any(folder.glob("*.safetensors")):
            shutil.rmtree(folder)
        raise
    if chosen is None:
        shutil.rmtree(folder)


@contextlib.contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """An empty folder that becomes `out` if the block succeeds. Only its owner can read it: it holds the key."""
    _refuse_foreign_files(out)
    staging, previous = (out.with_name(f".{out.name}.advguard-{role}") for role in ("new", "old"))

    def tidy() -> None:
        if previous.exists() and not out.exists():
            previous.rename(out)
        for leftover in (staging, previous):
            shutil.rmtree(leftover, ignore_errors=True)

    with _writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        tidy()  # after a process that was killed
        staging.mkdir(mode=0o700)
    try:
        yield staging
        _refuse_foreign_files(out)
        if out.exists():
            out.rename(previous)
        staging.rename(out)
    finally:
        tidy()


def _refuse_foreign_files(out: Path) -> None:
    """Only an empty folder or an earlier bundle is ever replaced."""
    with _writing(out):
        present = {entry.name for entry in out.iterdir()} if out.exists() else set()
    if os.path.ismount(out) or out == Path.cwd():
        raise GuardError(f"--out {out} cannot be replaced in one step. Name a new folder inside it.")
    ours = {".DS_Store", "Thumbs.db"}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((out / MANIFEST).read_bytes())
        ours |= {MANIFEST, SIGNATURE, *manifest["files"]} if "calibration" in manifest else set()
    if foreign := present - ours:
        raise GuardError(f"--out {out} holds {min(foreign)}, which is not part of a bundle. Choose a new folder.")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GuardError(f"Cannot write to {path}: {error.strerror}. Choose a writable folder for --out.") from error
