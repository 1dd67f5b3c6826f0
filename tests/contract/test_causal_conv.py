import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.targets import ALL, MAIN, over


@over(ALL)
@pytest.mark.parametrize(
    "options",
    [
        dict(shape=(1, 131, 520), state=True),
        dict(width=3, bias=False, activation=None),
        dict(shape=(1, 140, 7), width=2, state=True, bounds=[1, 1, 2, 131, 131, 139]),
        dict(shape=(2, 131, 7), width=8, state=True),
        dict(shape=(1, 390, 7), dilation=3, state=True, bounds=[0, 2, 2, 387]),
    ],
    ids=["wide", "plain", "packed", "width-8", "dilated"],
)
def test_matches_the_definition(target, options):
    target.check(target.make.causal_conv(**options))


@over(MAIN)
@settings(max_examples=10)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=6), st.sampled_from([1, 1, 2, 5]))
def test_sequences_shorter_than_the_width(target, bounds, dilation):
    target.check(target.make.causal_conv((1, 12, 16), state=True, bounds=sorted(bounds), dilation=dilation))


@over(MAIN)
@pytest.mark.parametrize("dilation", [1, 2])
def test_seq_idx(target, dilation):
    """With a number that comes back, padding whose NaN stays out, and an initial state."""
    numbers = torch.tensor([[0] * 5 + [1, 0, 0] + [2] * 122 + [-1] * 3, [-1] * 2 + [7] * 131], device=target.device)
    case = target.make.causal_conv((2, 133, 8), state=True, dilation=dilation)
    case["x"][numbers < 0] = torch.nan
    target.check(case.with_(seq_idx=numbers, return_state=False))


@over(MAIN)
def test_seq_idx_is_the_same_as_boundaries(target):
    case = target.make.causal_conv((1, 9, 8), bounds=[0, 2, 3, 9]).with_(backend=target.backend)
    numbers = torch.tensor([[0, 0, 1, 2, 2, 2, 2, 2, 2]], device=target.device)
    target.close(case(cu_seqlens=None, seq_idx=numbers), case())
