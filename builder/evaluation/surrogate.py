"""The guard that an attacker without the key builds for themselves."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from torch import nn

from builder.compute import count_macs
from builder.images.image_set import ImageSet
from builder.images.splits import Splits
from builder.learning.origins import FRESH, origins
from builder.learning.recipe import Recipe
from builder.learning.stages import Stages
from builder.options import EFFORTS, Options
from builder.subject.classifier import Classifier
from builder.subject.preflight import Subject
from sdk.backends.graphs import Parts
from sdk.errors import GuardError
from sdk.manifest import Manifest

FIT_IMAGES = 64
SAMPLES_PER_FED_STEP = 150


def train_surrogate(classifier: nn.Module, manifest: Manifest, images: ImageSet, samples: int, seed: int) -> Parts:
    """The bundle's recipe with another key, for fewer steps, on `images`."""
    about, wrapped = manifest.about, Classifier(classifier).to(images.device)
    try:
        for origin in origins(about.pretrained_twin) if about.pretrained_twin else ():
            origin.load()
    except GuardError as error:
        raise GuardError(
            f"The attacker without the key needs {about.pretrained_twin} from the model hub. Without the hub, pass "
            "--rival, or --attackers classifier,queries,bundle."
        ) from error
    effort = replace(
        EFFORTS["quick"],
        twin_width=about.twin_width,
        twin_epochs=EFFORTS["default"].twin_epochs,
        twin_samples=samples,
        attack_images=(4, 32),
        attack_macs=1e10,
        fed_steps=math.ceil(samples / SAMPLES_PER_FED_STEP),
    )
    method = {name: getattr(about, name) for name in ("eps", "transform", "harden")}
    method["pretrained_twin"] = about.pretrained_twin or FRESH
    options = Options(**method, false_alarms_of=manifest.false_alarms_of, effort=effort, seed=seed)
    subject = Subject(wrapped, manifest.input, list(manifest.classes), count_macs(wrapped, images[:1].images()))
    with tempfile.TemporaryDirectory() as scratch:
        splits = Splits(images, images[:FIT_IMAGES], images[:0], 0)
        return Recipe(subject, splits, options, Stages(Path(scratch)), b"the attacker's own key").train()[0]
