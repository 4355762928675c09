import numpy as np
import pytest
import torch

from bench.harness import metrics
from bench.harness.cells import region_mask


def test_metrics_on_known_scores():
    found = metrics.measure({"cell": (np.arange(100.0), np.array([49.5, 96.5, 200, 300]))})
    assert (found["caught_5"], found["caught_1"]) == (0.75, 0.5)
    assert found["auroc"] == pytest.approx((0.5 + 0.97 + 2) / 4)
    low, high = found["cells"]["cell"]["auroc_interval"]
    assert low < found["auroc"] < high


def test_regions():
    labels = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 2]])[None, None]
    assert [int(region_mask(labels, name).sum()) for name in ("R1", "R2", "R3")] == [6, 2, 1]
    assert region_mask(labels, "global") is None


def test_wrong_answers_count_only_among_all_images():
    found = metrics.measure({"cell": metrics.Scores(np.arange(100.0), np.array([92.0, 200]), np.arange(100) < 90)})
    assert (found["caught_5"], found["caught_5_all"]) == (1, 0.5)


def test_examples_of_one_image_do_not_narrow_the_interval():
    def width(sources):
        scores = np.arange(100.0), np.array([0.0, 200] * 10), None, None
        return np.ptp(metrics.measure({str(n): (*scores, sources(n)) for n in range(16)})["caught_5_interval"])

    assert width(lambda _: np.arange(20)) > 2.5 * width(lambda cell: 20 * cell + np.arange(20))


def test_catching_everything_is_no_certainty():
    low, high = metrics.measure({"cell": (np.arange(100.0), np.full(20, 200.0))})["caught_5_interval"]
    assert (low, high) == pytest.approx((0.839, 1), abs=1e-3)
