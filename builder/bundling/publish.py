"""A bundle appears whole or not at all."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sdk.bundle import MANIFEST, SIGNATURE
from sdk.errors import GuardError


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
