from types import SimpleNamespace

import pytest

from builder.images import labels
from sdk import GuardError


def test_numbered_folders_that_the_holdout_lacked_are_still_classes():
    order = labels.candidate_orders([SimpleNamespace(classes=["001", "011"], ordered=False)], 12, None)[0]
    assert order == [f"{number:03}" for number in range(12)]
    assert labels.to_indices(["007", "7", "0"], order).tolist() == [7, 7, 0]
    assert labels.to_indices(["02", "010"], ["0", "1", "10", "2"]).tolist() == [3, 2]
    with pytest.raises(GuardError, match="'012' is not one of"):
        labels.to_indices(["012"], order)
