import pytest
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
    ],
    ids=["wide", "plain", "packed"],
)
def test_matches_the_definition(target, options):
    target.check(target.make.causal_conv(**options))


@over(MAIN)
@settings(max_examples=10)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=6))
def test_sequences_shorter_than_the_width(target, bounds):
    target.check(target.make.causal_conv((1, 12, 16), state=True, bounds=sorted(bounds)))
