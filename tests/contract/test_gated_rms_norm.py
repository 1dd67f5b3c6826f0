import pytest
import torch

from tests.support.targets import ALL, MAIN, over


@over(ALL)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_matches_the_definition(target, activation):
    target.check(target.make.gated_rms_norm(activation=activation))


@over(MAIN)
@pytest.mark.parametrize("shape", [(100,), (9, 192), (3, 8192), (0, 3, 8), (2, 0, 8)], ids=str)
def test_shapes(target, shape):
    target.check(target.make.gated_rms_norm(shape, eps=0))


@over(MAIN)
def test_slices_of_one_projection(target):
    case = target.make.gated_rms_norm()
    x, gate = torch.stack([case["x"], case["gate"]], 2).unbind(2)
    target.check(case.with_(x=x, gate=gate))
