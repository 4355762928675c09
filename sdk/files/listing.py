"""The files in a folder, each once and in a fixed order."""

import contextlib
from collections import deque
from pathlib import Path

from sdk.files.formats import HEADER_BYTES, SUFFIXES, format_of

CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}  # what file managers and archivers leave behind


def visible_entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _is_hidden(entry))


def list_images(folder: Path) -> list[Path]:
    return [path for path in list_entries(folder) if is_image(path)]


def is_image(path: Path) -> bool:
    """By its name or, failing that, its content."""
    return path.suffix.lower() in SUFFIXES or _holds_image(path)


def list_entries(folder: Path, hidden_images: bool = False) -> list[Path]:
    """Every file, image or not. A folder that cannot be listed, or a link that closes a circle, is an entry too."""
    found: list[Path] = []
    subfolders: dict[Path, list[Path]] = {}  # by real path
    pending = deque([folder])
    while pending:
        current = pending.popleft()
        real = current.resolve()
        if current != folder and current.is_symlink() and _leads_back(real, current.parent.resolve(), subfolders):
            found.append(current)
        elif real not in subfolders:
            try:
                entries = sorted(current.iterdir())
                folders = [entry for entry in entries if not _is_hidden(entry) and entry.is_dir()]
            except OSError:
                if current == folder:
                    raise
                found.append(current)
                continue
            subfolders[real] = [entry.resolve() for entry in folders]
            for entry in folders:  # links wait, so that files get their own folder's name where they can
                (pending.append if entry.is_symlink() else pending.appendleft)(entry)
            files = set(entries) - set(folders)
            found += [entry for entry in files if not _is_hidden(entry) or (hidden_images and _holds_image(entry))]
    return sorted(found, key=lambda path: path.parts)


def _leads_back(target: Path, origin: Path, subfolders: dict[Path, list[Path]]) -> bool:
    reached, pending = {target}, [target]
    while pending:
        fresh = set(subfolders.get(pending.pop(), ())) - reached
        reached |= fresh
        pending += fresh
    return origin in reached or origin.is_relative_to(target)


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith(".") or entry.name.lower() in CLUTTER


def _holds_image(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a pipe would never answer
            with path.open("rb") as file:
                return format_of(file.read(HEADER_BYTES)) is not None
    return False
