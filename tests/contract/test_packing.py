import pytest
import torch

from seqmix.verify import compare
from tests.support.samples import over_operators, per_token, sample, tokens_of
from tests.support.targets import MAIN, ON_GPU, over

BAD_BOUNDARIES = [[0, 90, 20, 130], [-5, 20, 64, 130], [0, 20, 64, 2**31 - 1]]


@over(MAIN)
@over_operators
def test_empty_sequences(target, operator):
    target.check(sample(operator, target, 130, bounds=[0, 0, 70, 70, 130, 130]))


@over(MAIN)
@over_operators
@pytest.mark.parametrize(("batch", "length", "bounds"), [(2, 0, None), (0, 5, None), (1, 0, [0, 0])])
def test_nothing_to_do(target, operator, batch, length, bounds):
    case = sample(operator, target, length, batch, bounds=bounds)
    found = compare.evaluate(case)
    assert found["out"].shape[:2] == (batch, length)
    if "initial_state" in case.arguments:
        assert torch.equal(found["extra"], case["initial_state"])
        assert torch.equal(
            found["d_initial_state"], compare.expected(case)["d_initial_state"].to(case["initial_state"].dtype)
        )


@over(MAIN)
@over_operators
@pytest.mark.parametrize(("clean", "spoiled"), [(slice(0, 33), slice(33, 100)), (slice(33, 100), slice(0, 33))])
def test_a_neighbours_nan_stays_there(target, operator, clean, spoiled):
    case = sample(operator, target, 100, bounds=[0, 33, 100])
    want = tokens_of(compare.evaluate(case), clean)
    for x in per_token(case).values():
        x[:, spoiled] = torch.nan
    for name, got in tokens_of(compare.evaluate(case), clean).items():
        assert torch.equal(got, want[name]), name


@over(MAIN)
@over_operators
@pytest.mark.parametrize(
    ("bounds", "outside"), [([0, 128], slice(128, 130)), ([70, 130], slice(0, 70)), ([0], slice(130))]
)
def test_tokens_outside_every_sequence_give_zero(target, operator, bounds, outside):
    case = sample(operator, target, 130, bounds=bounds)
    for x in per_token(case).values():
        x[:, outside] = torch.nan
    for name, got in tokens_of(compare.evaluate(case), outside).items():
        assert (got == 0).all(), name


@over(MAIN)
@over_operators
def test_boundaries_changed_in_place(target, operator):
    with torch.inference_mode():
        case = sample(operator, target, 128, bounds=[0, 64, 128])
        case()
        case["cu_seqlens"][1] = 10
        assert torch.equal(case()[0], sample(operator, target, 128, bounds=[0, 10, 128])()[0])


@over(MAIN)
@over_operators
def test_strided_int64_boundaries(target, operator):
    case = sample(operator, target, bounds=[0, 9, 70])
    assert torch.equal(case(cu_seqlens=case["cu_seqlens"].long().repeat_interleave(2)[::2])[0], case()[0])


@over(MAIN[:2])
@over_operators
@pytest.mark.parametrize("bounds", BAD_BOUNDARIES)
def test_bad_boundaries_are_refused_on_the_cpu(target, operator, bounds):
    case = sample(operator, target, 130, bounds=bounds)
    for cu_seqlens in (case["cu_seqlens"], torch.tensor([0.0, 1.0, 2.0, 130.0])):
        with pytest.raises(ValueError, match="cu_seqlens"):
            case(cu_seqlens=cu_seqlens)


@over(ON_GPU)
@over_operators
@pytest.mark.parametrize("bounds", BAD_BOUNDARIES)
def test_bad_boundaries_harm_nothing_else_on_a_gpu(target, operator, bounds):
    compare.evaluate(sample(operator, target, 130, bounds=bounds))
    torch.cuda.synchronize()
    target.check(sample(operator, target, 130, bounds=[0, 20, 64, 130]))


@over(ON_GPU)
@over_operators
def test_a_graph_replays_with_new_boundaries(target, operator):
    case = sample(operator, target, 128, bounds=[0, 64, 128])

    def step():
        leaves = {name: x.detach().requires_grad_() for name, x in case.floats.items()}
        out, extra = case(**leaves)
        return out.detach(), *torch.autograd.grad(out.square().sum() + extra.sum(), list(leaves.values()))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    case["cu_seqlens"][1] = 1
    graph.replay()
    for got, want in zip(captured, step()):
        target.close(got, want)
