"""One classifier with its data, its default bundle and its cached examples."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import builder
from bench import networks
from bench.harness.cells import Cell, region_mask
from bench.harness.data_sets import DATA_SETS, PHOTOGRAPHS, DataSet
from bench.harness.metrics import Scores
from builder.attacks import Goal, other_classes, run_attack
from builder.commands import pack
from builder.compute import batch_size, predict
from builder.images import ImageSet, augment, decode_labelled, open_source
from builder.learning import Recipe, Stages
from builder.options import EFFORTS, Options
from builder.progress import note
from builder.subject import ChannelsLast, Classifier, load_model
from sdk import Guard, GuardError, files

CHEAP_FACTOR = 3
REFERENCE_VALUES = 2**25
LOWEST_SUCCESS = 0.1  # as in the SAR paper, rarer attacks have too few examples for a cell


@dataclass(frozen=True)
class Seen:
    """Images with what the classifier made of them."""

    pixels: Tensor  # uint8
    logits: Tensor
    layers: list[Tensor]
    sources: np.ndarray  # for each, the row in its split that it was made from
    labels: Tensor  # the true ones
    attempts: int = 0  # for examples: the correctly classified images that were attacked

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Any) -> "Seen":
        layers = [layer[rows] for layer in self.layers]
        return Seen(self.pixels[rows], self.logits[rows], layers, self.sources[rows], self.labels[rows], self.attempts)

    @property
    def right(self) -> np.ndarray:
        return (self.logits.argmax(1) == self.labels).numpy()

    def scored(self, benign_scores: np.ndarray, attacks: "Seen", attack_scores: np.ndarray) -> Scores:
        """These benign images against those examples."""
        return Scores(benign_scores, attack_scores, self.right, self.sources, attacks.sources)


@dataclass
class Experiment:
    network: str
    folder: Path
    weights: Path | None
    train_epochs: int
    images: int
    benign_count: int | None
    key_file: Path | None
    cache: Path
    device: torch.device
    bundle: Path | None = None  # to measure, in place of a default pack
    plain: bool = False  # how a classifier without weights is trained
    _sets: dict[str, ImageSet] = field(default_factory=dict)
    _regions: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def dataset(self) -> str:
        return self.network.partition("-")[0]

    @property
    def data(self) -> DataSet:
        return DATA_SETS[self.dataset]

    @property
    def training_split(self) -> str:
        return "train" if self._path("train").exists() else "holdout"

    @cached_property
    def stages(self) -> Stages:
        (self.cache / "stages").mkdir(mode=0o700, parents=True, exist_ok=True)
        return Stages(self.cache / "stages", announce=False)

    @cached_property
    def classifier(self) -> Classifier:
        architecture, channels = self.network.partition("-")[2], self.data.contract.channels
        if self.dataset in PHOTOGRAPHS:
            if self.weights is None and self.dataset != "imagenet":
                raise GuardError(f"{self.network} needs --weights.")
            network = load_model(PHOTOGRAPHS[self.dataset], self.weights).eval()
            return Classifier(network, *self.data.normalisation).to(self.device).requires_grad_(False)

        def fresh() -> Classifier:
            network = networks.build(architecture, channels, self.weights)
            return Classifier(network, *self.data.normalisation).to(self.device)

        def train() -> dict[str, Tensor]:
            networks.train(
                learner := fresh(), self.split("train"), self.train_epochs, "plain" if self.plain else "usual"
            )
            return learner.state_dict()

        classifier = fresh()
        if self.weights is None:
            inputs = self.train_epochs, self.plain, self.split("train").fingerprint()
            classifier.load_state_dict(self.stages.run(self.network, inputs, train))
        return classifier.requires_grad_(False)

    @cached_property
    def fingerprint(self) -> str:
        return self.classifier.fingerprint(self.data.contract.shape)

    @property
    def key(self) -> bytes:
        return self.stages.random_key() if self.key_file is None else self.key_file.read_bytes()

    def split(self, name: str) -> ImageSet:
        """In a fixed random order, so that the first images are a fair sample."""
        if name not in self._sets:
            labelled = decode_labelled(source := open_source(self._path(name)), self.data.contract, self.device)
            if self.dataset == "imagenet":  # a folder's name is its class's index, and most classes have none
                labelled = replace(labelled, classes=np.array(source.labels, int))
            self._sets[name] = labelled[np.random.default_rng(0).permutation(len(labelled))]
        return self._sets[name]

    @cached_property
    def guard(self) -> Guard:
        """What `pack` makes by default."""
        paths: dict[str, Any] = {name: self._path(name) for name in (self.training_split, "holdout")}
        inputs = self.fingerprint, [self.split(name).fingerprint() for name in paths], self.key, EFFORTS["default"]
        bundle = self.bundle or self.cache / self.stages.name_for(self.network, inputs)
        if self.bundle is None and not bundle.exists():
            note(str(builder.pack(self.classifier.network, out=bundle, **paths, **self._settings)))
        return Guard.load(bundle, self.device, threads=torch.get_num_threads()).pin_first_pass()

    @cached_property
    def recipe(self) -> Recipe:
        paths = self._path("train") if self.training_split == "train" else None, self._path("holdout")
        return pack.prepare(self.classifier.network, *paths, Options(**self._settings), self.stages)[0]

    @cached_property
    def reference(self) -> Seen:
        """The training images that the methods on the classifier's features compare with."""
        train = self.split(self.training_split)
        train = train[: min(REFERENCE_VALUES // math.prod(train.contract.shape), self.benign_count or len(train))]
        return self.observe(torch.from_numpy(train.pixels()), np.arange(len(train)), self.training_split)

    def benign(self, split: str) -> Seen:
        """Every clean image, misclassified ones too, then each again with Gaussian noise of the attacks' size."""
        images = self.split(split)[: self.benign_count]

        def make() -> dict[str, Tensor]:
            clean = images.images()
            return {"pixels": to_bytes(torch.cat([clean, augment.add_noise(clean, self.data.eps)]))}

        pixels = self.stages.run("benign", (images.fingerprint(), self.data.eps), make)["pixels"]
        return self.observe(pixels, np.tile(np.arange(len(images)), 2), split)

    def examples(self, split: str, cell: Cell, count: int | None = None) -> Seen:
        """The attacks that turn a right label wrong after 8-bit rounding. The holdout gets a third as many tries."""
        count = count or (self.images if split == "test" else max(self.images // 3, 12))
        images = self.split(split)[: count * (CHEAP_FACTOR if cell.cheap else 1)]
        masks = region_mask(self.regions(images), cell.region)

        def attack() -> dict[str, Tensor]:
            note(f"Attacking {len(images)} {split} images: {cell.name}")
            model = ChannelsLast(self.classifier, images[:2].images())
            rows = (predict(model, images.images()).argmax(1) == images.labels()).nonzero()[:, 0]
            labels = images.labels()[rows]
            aims = other_classes(labels, self.data.class_count) if cell.targeted else labels
            goal = Goal(aims, cell.targeted, None if masks is None else masks[rows])
            found, logits = run_attack(cell.attack, model, images.images()[rows], goal)
            fooled = logits.argmax(1) != labels
            return {"pixels": to_bytes(found[fooled]), "rows": rows[fooled], "attempts": torch.tensor(len(rows))}

        inputs = self.fingerprint, images.fingerprint(), cell, cell.kind.settings, masks is None or digest(masks)
        made = self.stages.run("examples", inputs, attack)
        seen = self.observe(made["pixels"], made["rows"].numpy(), split)
        return replace(seen, attempts=int(made["attempts"]))[~seen.right]  # on a GPU, a near tie can turn back

    def observe(self, pixels: Tensor, sources: np.ndarray, split: str = "test") -> Seen:
        def run() -> dict[str, Tensor]:
            batches = (batch.to(self.device) / 255 for batch in pixels.split(batch_size(pixels)))
            parts = [networks.logits_and_layers(self.classifier, batch) for batch in batches]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        labels = torch.from_numpy(self.split(split).classes[sources])
        if not len(pixels):
            return Seen(pixels, torch.empty(0, self.data.class_count), [], sources, labels)
        made = self.stages.run("outputs", (self.fingerprint, digest(pixels)), run)
        return Seen(pixels, made.pop("logits"), [made[name] for name in sorted(made)], sources, labels)

    def regions(self, images: ImageSet) -> Tensor | None:
        if self.dataset != "mstar":
            return None
        for name in set(images.names) - self._regions.keys():
            self._regions[name] = files.read_image(
                (self.folder / "regions" / name).with_suffix(".png"), images.contract
            )
        return torch.from_numpy(np.stack([self._regions[name] for name in images.names])).to(self.device)

    def with_classifier(self, classifier: Classifier) -> "Experiment":
        other = replace(self)
        other.classifier = classifier
        return other

    @property
    def _settings(self) -> dict[str, Any]:
        contract, (mean, std) = self.data.contract, self.data.normalisation
        sizing: dict[str, Any] = {"size": contract.height, "fit": contract.fit} if contract.fit else {}
        sizing |= {"resize": contract.resize, "interpolation": contract.interpolation} if contract.resize else {}
        places = {"key_file": self.key_file, "work_dir": self.stages.folder, "device": str(self.device)}
        return {"mean": mean, "std": std, **sizing, **places}

    def _path(self, split: str) -> Path:
        return self.folder / split if (self.folder / split).is_dir() else self.folder / f"{split}.npz"


def to_bytes(images: Tensor) -> Tensor:
    return (images * 255).round().byte().cpu().contiguous()


Scorer = Callable[[Seen], np.ndarray]


def usable(experiment: Experiment, cells: Sequence[Cell]) -> dict[str, Seen]:
    found = {cell.name: experiment.examples("test", cell) for cell in cells}
    return {name: seen for name, seen in found.items() if len(seen) >= max(LOWEST_SUCCESS * seen.attempts, 1)}


def score_cells(scorer: Scorer, benign: Seen, attacks: dict[str, Seen]) -> dict[str, Scores]:
    benign_scores = scorer(benign)
    return {name: benign.scored(benign_scores, seen, scorer(seen)) for name, seen in attacks.items()}


def digest(values: Tensor) -> str:
    return hashlib.sha256(values.contiguous().numpy(force=True).data).hexdigest()
