"""The mistake of naming the folder above the one that holds the classes."""

import re
from collections.abc import Sequence

from builder.images.sources import Source
from sdk.errors import GuardError

SPLIT_NAME = re.compile(
    r"(?i)(.*[-_ ])?(train(ing)?|val(id|idation)?|test(ing)?|hold-?out|dev|eval)([-_ ]?(set|data|images|\d+))?"
)


def refuse_folder_of_splits(source: Source, class_count: int, given: Sequence[str] | None) -> None:
    if source.folder is None or not source.labels or set(source.labels) <= set(given or ()):
        return
    outer = sorted(set(source.labels))
    inner: dict[str, set[str]] = {name: set() for name in outer}
    for first, *between, _ in (name.split("/") for name in source.names):
        inner[first].update(between[:1])
    are_splits = all(SPLIT_NAME.fullmatch(name) for name in outer)
    holders = [name for name in outer if len(inner[name]) == class_count != len(source.classes)]
    if are_splits or holders:
        meant = holders or outer
        listing = ", ".join(sorted(set().union(*inner.values()))[:4])
        raise GuardError(
            f"The folders in {source.folder} ({', '.join(outer[:6])}) are not classes"
            + f": those ({listing}) lie one level down" * bool(listing)
            + f". Pass {' or '.join(str(source.folder / name) for name in meant[:4])}, and for the holdout one that "
            "the classifier never trained on. If they are classes, name them with --classes."
        )
