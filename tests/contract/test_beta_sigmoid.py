import pytest
import torch

import seqmix
from tests.support.targets import ALL, BF16, MAIN, over


@over(ALL)
@pytest.mark.parametrize(("shape", "scale"), [((3, 50, 7), 1), ((2049,), 2.0), ((), 1.0), ((0, 4), 1.0)])
def test_matches_the_definition(target, shape, scale):
    target.check(target.make.beta_sigmoid(shape, scale))


@over(MAIN)
def test_strided_input(target):
    case = target.make.beta_sigmoid()
    target.check(case.with_(x=case["x"].permute(2, 0, 1)[:, 1:, ::2]))


@over(MAIN)
def test_is_not_rounded_through_the_input_dtype(target):
    logits = torch.tensor([0.5, -torch.inf, torch.inf], dtype=BF16, device=target.device)
    beta = seqmix.beta_sigmoid(logits, backend=target.backend)
    assert beta.dtype == torch.float32
    assert beta.tolist() == pytest.approx([0.622459, 0, 1], abs=1e-6)
