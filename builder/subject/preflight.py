"""Checks that take seconds and come before any training. Each failure names its fix."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from builder.compute import count_macs, predict
from builder.images import image_set, labels
from builder.images.folders import refuse_folder_of_splits
from builder.images.sources import Source
from builder.options import Options
from builder.subject import alternatives, pipeline
from builder.subject.classifier import Classifier
from builder.subject.placement import place
from sdk import parity
from sdk.contract import Contract
from sdk.errors import GuardError
from sdk.outputs import PROBE_IMAGES, logits_key
from sdk.scoring import refuse_probabilities

SAMPLE_MACS = 3e11  # the classifier's work on the sample of the holdout


@dataclass(frozen=True)
class Subject:
    """The classifier to guard, and what is known about it."""

    classifier: Classifier
    contract: Contract
    classes: list[str]
    macs: int


def examine(
    network: nn.Module, sources: Sequence[Source], options: Options, device: torch.device, is_pretrained: bool = False
) -> Subject:
    """`sources` starts with the holdout. `is_pretrained` says that timm supplied the weights."""
    holdout = sources[0]
    first = pipeline.first_images(holdout, pipeline.input_channels(network))
    options = pipeline.complete(options, network, first, is_pretrained)
    network = network if device.type == "cpu" else place(network, device)
    classifier = Classifier(network, options.mean or (0.0,), options.std or (1.0,), bgr=options.bgr).to(device)
    contract = _find_contract(classifier, first, options)
    _check_options(options, contract)
    named = sorted({name for source in sources for name in source.classes})
    with torch.no_grad():
        probe = image_set.read_unit(holdout, range(min(len(holdout), PROBE_IMAGES)), contract).to(device)
        classifier.logits_key = logits_key(classifier.raw_output, probe, len(options.classes or named))
    macs = count_macs(classifier, torch.zeros(1, *contract.shape, device=device))
    count = int(np.clip(min(SAMPLE_MACS / macs, 2**25 / math.prod(contract.shape)), 24, 512))
    rows = _across_classes(holdout)[:count]
    images = image_set.decode(holdout, contract, device, rows=rows, description="Preflight").images()
    logits = _checked_logits(classifier, images)
    predictions, class_count = logits.argmax(1).cpu().numpy(), logits.shape[1]
    for source in sources:
        refuse_folder_of_splits(source, class_count, options.classes)
    orders = labels.candidate_orders(sources, class_count, options.classes)

    if holdout.labels is None:
        if len(set(predictions)) == 1 and options.min_accuracy != 0:
            raise GuardError(
                "The classifier gives every holdout image the same label. Check its normalisation (--mean, --std), "
                "or pass --min-accuracy 0 if that is right."
            )
        if not orders:
            raise GuardError("The training data lacks some classes. Name all of them, in order, with --classes.")
        return Subject(classifier, contract, orders[0], macs)

    names = [holdout.labels[row] for row in rows]
    order = max(orders, key=lambda order: (labels.to_indices(names, order) == predictions).sum(), default=None)
    known = order or named
    likely = labels.likely_order([known[i] for i in labels.to_indices(names, known)], predictions, known, class_count)
    if order is None:  # some classes have no folder; those that do must still come in sorted order
        if unseen := set(named) - set(names):
            raise GuardError(f"Cannot tell which output is {min(unseen)!r}. Name every class in order with --classes.")
        places = iter(named)
        order = [next(places) if name in named else name for name in likely]
    truth = labels.to_indices(names, order)
    if options.min_accuracy != 0:
        sample = alternatives.Sample(holdout, rows, images, truth, predictions == truth)
        alternatives.refuse_worse_pipeline(classifier, contract, sample)
    if labels.contradicts([order[i] for i in truth], predictions, order, likely):
        raise GuardError(
            f"The classifier disagrees with the class order {','.join(order[:30])}. "
            f"Its likely order is: --classes {','.join(likely)}"
        )
    accuracy, chance = (truth == predictions).mean(), 1 / class_count
    floor = chance + (1 - chance) / 3 if options.min_accuracy is None else options.min_accuracy
    if accuracy < floor:
        raise GuardError(
            f"The classifier's accuracy on the holdout is {accuracy:.0%}, which is implausible. Check the "
            "normalisation (--mean, --std), --size, --resize, --fit, --bgr, --range, --classes and the weights, or "
            "lower --min-accuracy."
        )
    return Subject(classifier, contract, order, macs)


def _check_options(options: Options, contract: Contract) -> None:
    """Those that depend on the images, and would not be used until after some training."""
    if contract.levels is not None and options.eps_for(contract) * contract.levels < 1 - 1e-6:
        raise GuardError(f"--eps is less than one step of these pixels, 1/{contract.levels}. Raise it.")


def _across_classes(source: Source) -> list[int]:
    """The rows in a random order, except that the classes take turns."""
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    rows = np.random.default_rng(0).permutation(len(source)).tolist()
    return sorted(rows, key=lambda row: next(turns[source.labels[row] if source.labels else ""]))


def _find_contract(classifier: Classifier, first: Sequence[np.ndarray], options: Options) -> Contract:
    """The channels are the first count that the classifier accepts."""
    failures, given = [], first[0].shape[2]
    for channels in [3] if options.bgr else dict.fromkeys([pipeline.input_channels(classifier) or given, given, 3, 1]):
        contract = pipeline.contract_for(first, channels, options)
        if {classifier.mean.numel(), classifier.std.numel()} - {1, channels}:
            failures.append(f"--mean and --std need one value for each of its {channels} channels")
            continue
        try:
            with torch.no_grad():
                classifier.raw_output(torch.zeros(2, *contract.shape, device=classifier.mean.device))
            return contract
        except Exception as error:  # the user's code may raise anything
            failures.append(str(error).strip().rpartition("\n")[2])
    raise GuardError(
        f"The classifier cannot run on a batch of {contract.height} x {contract.width} images: {failures[0]}. Check "
        f"--size{' and --bgr' * options.bgr}; export a .pt2 with a dynamic batch size."
    )


def _checked_logits(classifier: Classifier, images: Tensor) -> Tensor:
    logits = predict(classifier, images)
    if len(logits) != len(images) or not logits.isfinite().all():
        raise GuardError(
            "The classifier must give one row of finite logits per image. Check --mean, --std and weights."
        )
    refuse_probabilities(logits)
    try:
        alone = predict(classifier, images[:1])
    except (RuntimeError, ValueError, IndexError) as error:
        raise GuardError(
            "The classifier fails on a batch of one. Use flatten(1) rather than squeeze() in it; export it in eval "
            "mode, with a dynamic batch size."
        ) from error
    if parity.excess(torch.cat([alone, logits[1:]]), logits, "fp32"):
        raise GuardError(
            "The classifier's logits change with the batch or from call to call. Call eval() before you trace or "
            "export it, and remove randomness from its forward pass."
        )
    with torch.enable_grad():
        if not classifier(images[:2].clone().requires_grad_()).requires_grad:
            raise GuardError("No gradient flows through the classifier. Pass the float model, without no_grad inside.")
    return logits
