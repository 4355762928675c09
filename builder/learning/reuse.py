"""The trained twin of an earlier bundle, for a classifier that was retrained."""

from typing import Any

import safetensors.torch

from builder.learning.origins import origins
from builder.learning.tuning import LARGEST_SIDE
from builder.networks.pretrained import PretrainedTrunk
from builder.networks.twin import Trunk, Twin
from builder.subject.preflight import Subject
from sdk.bundle import WEIGHTS, Bundle
from sdk.errors import GuardError

TRAINING_FACTS = (
    "transform",
    "harden",
    "pretrained_twin",
    "twin_width",
    "twin_eps",
    "twin_view",
    "twin_sides",
    "twin_is_tuned",
)


def twin_of(bundle: Bundle, subject: Subject) -> tuple[Twin, dict[str, Any]]:
    """Built from the weights alone, so none of that bundle's code runs. With the facts of its training."""
    manifest, shape, count = bundle.manifest, subject.contract.shape, len(subject.classes)
    if (manifest.input, list(manifest.classes)) != (subject.contract, subject.classes):
        raise GuardError(f"--twin-from {bundle.folder} was packed for other classes or another input. Use its flags.")
    about = manifest.about
    if about.pretrained_twin:
        pairs = zip(origins(about.pretrained_twin), about.twin_sides or [LARGEST_SIDE], strict=False)
        twin = Twin(shape, *(PretrainedTrunk(origin.blank(), shape, count, side) for origin, side in pairs))
    else:  # a keyed transform's tables are among the weights
        twin = Twin(shape, Trunk(shape, count, about.twin_width, b"", about.transform, about.twin_view or 1))
    weights = safetensors.torch.load(bundle.read(WEIGHTS)).items()
    try:
        twin.load_state_dict({name.removeprefix("twin."): value for name, value in weights if name.startswith("twin.")})
    except RuntimeError:
        raise GuardError(f"--twin-from {bundle.folder} holds the twin of another release. Pack without it.") from None
    return twin, {name: getattr(about, name) for name in TRAINING_FACTS} | {"twin_choice": "--twin-from keeps it"}
