"""A bundle appears whole or not at all, and nothing but an earlier bundle is ever replaced."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from sdk.bundle import MAX_MANIFEST_BYTES, SIGNATURE, beside
from sdk.errors import GuardError
from sdk.manifest import MANIFEST, Manifest

CLUTTER = {".DS_Store", "Thumbs.db"}


@contextlib.contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """An empty folder that becomes `out` if the block succeeds. Only its owner can read it: it holds the key.

    Between the two renames, and after a kill there, the SDK opens the earlier bundle where it was moved to.
    """
    _refuse_foreign_files(out)
    staging, previous = beside(out, "new"), beside(out, "old")

    def tidy() -> None:
        if previous.exists() and not out.exists():
            previous.rename(out)
        for leftover in (staging, previous):
            shutil.rmtree(leftover, ignore_errors=True)

    with _sole_writer(out):
        with _writing(out):
            tidy()  # after a process that was killed
            staging.mkdir(mode=0o700)
        try:
            yield staging
            _refuse_foreign_files(out)
            if out.exists():
                out.rename(previous)
            staging.rename(out)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise GuardError("The disk is full. Make room, and run the same command again to resume.") from error
        finally:
            tidy()


@contextlib.contextmanager
def _sole_writer(out: Path) -> Iterator[None]:
    lock = filelock.FileLock(path := beside(out, "lock"), blocking=False)
    with _writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise GuardError(f"Another command is writing to {out}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows removes it on release instead
            path.unlink()
        lock.release()


def _refuse_foreign_files(out: Path) -> None:
    with _writing(out):
        present = {entry.name: entry.is_dir() for entry in out.iterdir()} if out.exists() else {}
    if os.path.ismount(out) or out == Path.cwd():
        raise GuardError(f"--out {out} cannot be replaced in one step. Name a new folder inside it.")
    ours = set(CLUTTER)
    if (out / MANIFEST).is_file():
        with contextlib.suppress(OSError, GuardError), (out / MANIFEST).open("rb") as file:
            ours |= {MANIFEST, SIGNATURE, *Manifest.from_bytes(file.read(MAX_MANIFEST_BYTES)).files}
    if foreign := [name for name, is_folder in present.items() if is_folder or name not in ours]:
        raise GuardError(f"--out {out} holds {min(foreign)}, which is not part of a bundle. Choose a new folder.")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GuardError(f"Cannot write to {path}: {error.strerror}. Choose a writable folder for --out.") from error
