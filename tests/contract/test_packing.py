from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Buffer
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import Scope
from seqmix.runtime.plans.writer import Writer
from seqmix.verify import compare
from tests.support.samples import over_operators, per_token, repeating, sample, tokens_of
from tests.support.targets import MAIN, ON_GPU, over

BAD_BOUNDARIES = [[0, 90, 20, 130], [-5, 20, 64, 130], [0, 20, 64, 2**31 - 1], [0, 20, 0, 130], [0, 20, 64, -2]]


@dataclass
class Boundaries:
    cu_seqlens: torch.Tensor
    LEAD, packings = "cu_seqlens", (sequences.Packing("cu_seqlens", 8, {}),)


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
    case = repeating(operator, target, 100, bounds=[0, 33, 100])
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


@over(MAIN)
@over_operators
def test_bad_boundaries_give_nan_where_they_cannot_be_refused(target, operator, unchecked):
    for bounds in BAD_BOUNDARIES:
        for name, x in compare.evaluate(sample(operator, target, 130, bounds=bounds)).items():
            assert x.isnan().all(), (bounds, name)
    target.check(sample(operator, target, 130, bounds=[0, 20, 64, 130]))


@over(MAIN)
@pytest.mark.parametrize(
    "options",
    [dict(bounds_k=[0, 90, 20]), dict(blocks=(128, 128), sinks=True), dict(bounds_k=[0, 9, 999], alibi=True)],
    ids=["keys", "short-block-mask", "slopes"],
)
def test_what_else_makes_attentions_boundaries_bad(target, options, unchecked):
    case = target.make.attention(1, (200, 200), bounds=[0, 10, 200], backend=target.backend, **options)
    if "blocks" in options:
        case = case.with_(block_mask=seqmix.BlockMask(case["block_mask"].blocks[:1, :1]))
    assert all(x.isnan().all() for x in compare.evaluate(case).values())


@over(MAIN)
@over_operators
@pytest.mark.parametrize("tail", [[-1, -1], [0, 0], [0, -1]], ids=str)
def test_a_padded_tail_means_empty_sequences(target, operator, tail):
    case = repeating(operator, target, 130, bounds=[0, 0, 50, 120, 120, 120])
    padded = case.with_(cu_seqlens=case["cu_seqlens"].new_tensor([0, 0, 50, 120, *tail]))
    torch.testing.assert_close(compare.evaluate(padded), compare.evaluate(case), rtol=0, atol=0)


@over(MAIN[1:2] + ON_GPU[:1])
@settings(max_examples=40)
@given(st.lists(st.sampled_from([-2, -1, 0, 0, 1, 3, 7, 8, 9]), min_size=2, max_size=5), st.sampled_from([1, 1100]))
def test_the_host_and_the_device_agree_on_valid_boundaries(target, bounds, repeats):
    from seqmix.runtime.triton.indices import CheckedIndices

    bounds = torch.tensor(bounds[:1] * repeats + bounds[1:], device=target.device)
    try:
        sequences.check_boundaries("cu_seqlens", bounds, 8)
        valid = True
    except ValueError:
        valid = False
    assert sequences.is_valid(bounds, 8) == valid
    plan = Plan(bounds.device)
    scope = Scope()
    given = Buffer.given(scope, "bounds", bounds)
    problem = Boundaries(cu_seqlens=given)
    indices = CheckedIndices(plan, problem, {})
    plan.results = {"canonical": indices.problem.cu_seqlens, "validity": indices.validity}
    canonical, validity = Writer(plan, scope, None).function(["bounds"], "a test")(bounds)
    assert validity.item() == valid
    assert torch.equal(canonical, sequences.canonical(bounds).int() * valid)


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
