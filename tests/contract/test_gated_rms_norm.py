import pytest
import torch

from tests.support.layouts import LAYOUTS, laid_out
from tests.support.targets import ALL, MAIN, ON_GPU, large, over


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


@over(MAIN)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, layout):
    target.check(laid_out(target.make.gated_rms_norm(), layout))


@over(ON_GPU)
@large
def test_offsets_beyond_32_bits(target):
    case, projection = target.make.gated_rms_norm((65536, 128)), target.tensor(0).new_zeros(65536, 288, 128)
    target.check(case.with_(x=projection[:, 0].copy_(case["x"]), gate=projection[:, 1].copy_(case["gate"])))


@over(MAIN)
@pytest.mark.parametrize(("group_size", "norm_before_gate"), [(40, True), (40, False), (None, False)])
def test_groups_and_the_gate_first(target, group_size, norm_before_gate):
    target.check(target.make.gated_rms_norm((3, 37, 120), group_size=group_size, norm_before_gate=norm_before_gate))
