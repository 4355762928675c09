import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sdk import Guard, GuardError
from sdk.outputs import given_logits

LOGITS = 3 * torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
FORMS = [
    list,
    tuple,
    lambda logits: logits.tolist(),
    lambda logits: list(logits.numpy()),
    lambda logits: list(logits.split(1)),
    lambda logits: [logits],
    lambda logits: (logits.repeat(1, 2), logits),
    lambda logits: {"probabilities": logits.softmax(1), "scores": logits},
    lambda logits: logits.squeeze(),
    lambda logits: logits.squeeze().tolist(),
]


@pytest.mark.parametrize("count", [1, 2, 4, 8])
@pytest.mark.parametrize("form", FORMS)
def test_given_logits_in_any_form(form, count):
    assert np.array_equal(given_logits(form(LOGITS[:count]), count, 4), LOGITS[:count])


@pytest.mark.parametrize("rows", [[[1, 2, 3, 4], [1, 2]], [LOGITS[0], LOGITS[1, :3]], ["a", "b"], [None, [1]], "ab"])
def test_ragged_rows_are_refused(rows):
    with pytest.raises(GuardError):
        given_logits(rows, 2, 4)


@given(
    st.sampled_from(["softmax", "log-softmax", "sigmoid"]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.integers(1, 8),
)
def test_probabilities_are_refused_in_any_precision(name, dtype, count):
    logits = LOGITS[:count]
    squashed = {"softmax": logits.softmax(1), "log-softmax": logits.log_softmax(1), "sigmoid": logits.sigmoid()}[name]
    with pytest.raises(GuardError, match=f"are {name} outputs"):
        given_logits(squashed.to(dtype), count, 4)
    with pytest.raises(GuardError, match=f"are {name} outputs"):
        given_logits([*squashed.to(dtype).tolist(), [np.nan] * 4], count + 1, 4)


def test_a_few_small_logits_of_two_classes_are_no_sigmoid():
    assert given_logits([0.3], 1, 2).tolist() == [[np.float32(-0.15), np.float32(0.15)]]
    assert given_logits([[0.3, 0.2]], 1, 2).shape == (1, 2)


def test_wrap_finds_the_logits_and_refuses_a_sigmoid():
    torch.manual_seed(0)
    trunk, head, images = nn.Sequential(nn.Flatten(), nn.Linear(25, 9)), nn.Linear(9, 3), torch.rand(80, 1, 5, 5)
    wanted = head(trunk(images)).argmax(1)
    for model in (lambda x: (features := trunk(x), head(features)), lambda x: head(trunk(x)).squeeze()):
        guard = Guard.wrap(model, images)
        assert torch.equal(guard.check(images).label, wanted) and guard.check(images[0]).label == wanted[0]
    for width in (1, 3):
        with pytest.raises(GuardError, match="sigmoid"):
            Guard.wrap(lambda x, width=width: head(trunk(x))[:, :width].sigmoid(), images)
