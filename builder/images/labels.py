"""Which of the classifier's outputs each class name stands for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from builder.images.sources import Source
from sdk.errors import GuardError

FEWEST_VOTES = 4  # images of a class before the classifier's view of them counts as evidence


def candidate_orders(sources: Sequence[Source], class_count: int, given: Sequence[str] | None) -> list[list[str]]:
    """The orders that the names allow, likeliest first. Empty if classes are missing, so that it must be inferred."""
    named = sorted({name for source in sources for name in source.classes})
    stated = given or next((source.classes for source in sources if source.ordered), None)
    if stated and (given or len(stated) == class_count):
        if len(stated) != class_count:
            raise GuardError(f"The classifier has {class_count} classes, but --classes names {len(stated)}.")
        unknown = set(named) - set(stated)
        if unknown and not all(name.isdecimal() and int(name) < class_count for name in unknown):
            raise GuardError(f"The data has the class {min(unknown)!r}, which the list of classes lacks.")
        return [list(stated)]
    if len(named) > class_count:
        raise GuardError(
            f"The data has {len(named)} classes ({', '.join(named[:12])}), but the classifier has {class_count}. "
            "Check the weights, and remove folders that are not classes."
        )
    orders = []
    if all(name.isdecimal() for name in named):
        by_number = {int(name): name for name in named}
        if max(by_number, default=0) < class_count:
            width = max((len(name) for name in named if name.startswith("0")), default=1)  # as in 000, 001
            orders.append([by_number.get(index, str(index).zfill(width)) for index in range(class_count)])
            orders.append(sorted(orders[0]))  # as ImageFolder counts: 0, 1, 10, 2
        elif len(named) == class_count:
            orders.append(sorted(named, key=int))
    return orders + [named] * (len(named) == class_count)


def to_indices(labels: Sequence[str], order: Sequence[str]) -> np.ndarray:
    """A label is a class's name or, failing that, its number. Leading zeros make no difference to a number."""
    index = {str(number): number for number in range(len(order))} | {name: i for i, name in enumerate(order)}
    by_number = {int(name): i for name, i in index.items() if name.isdecimal()}
    numbered = {label: int(label) for label in set(labels) - index.keys() if label.isdecimal()}
    index |= {label: by_number[number] for label, number in numbered.items() if number in by_number}
    if unknown := set(labels) - index.keys():
        raise GuardError(f"The class {min(unknown)!r} is not one of {', '.join(order[:20])}. Name all with --classes.")
    return np.array([index[label] for label in labels], np.int64)


def likely_order(labels: Sequence[str], predictions: np.ndarray, names: Sequence[str], class_count: int) -> list[str]:
    """The order under which the classifier is most accurate. Outputs that no name claims are named by number."""
    votes = np.zeros((len(names), class_count))
    np.add.at(votes, (to_indices(labels, names), predictions), 1)
    order = [f"class {index}" for index in range(class_count)]
    for name, output in zip(*linear_sum_assignment(votes + 0.5 * np.eye(*votes.shape), maximize=True), strict=True):
        order[output] = names[name]
    return order


def contradicts(labels: Sequence[str], predictions: np.ndarray, order: Sequence[str], likely: Sequence[str]) -> bool:
    """Whether the classifier clearly prefers `likely`: it puts most images of two or more classes elsewhere."""
    stated, preferred = to_indices(labels, order), to_indices(labels, likely)
    sizes = Counter(labels)
    backing = Counter(np.array(labels)[(predictions == preferred) & (preferred != stated)].tolist())
    return sum(votes >= FEWEST_VOTES and votes > 0.6 * sizes[name] for name, votes in backing.items()) >= 2
