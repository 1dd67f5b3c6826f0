"""Arguments that share memory, or that span more of it than 32 bits can count."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqmix.runtime import overlap
from seqmix.verify import compare, steps
from tests.support.samples import over_operators, sample
from tests.support.serving import LAST, LONG, Served, over_recurrent
from tests.support.targets import BF16, MAIN, ON_GPU, large, over, target

STEPS = {
    "conv": lambda make, n: make.causal_conv((2, n, 40), state=True),
    "gdn": lambda make, n: make.delta_rule(2, n, (2, 2), (64, 64), state=True),
    "linear": lambda make, n: make.linear_attention(2, n, (2, 2), (64, 64), state=True),
    "attention": lambda make, n: make.attention(2, (n, 400), causal=True),
}
over_steps = pytest.mark.parametrize("kind", STEPS)
WIDE = [target("triton", "cpu", BF16), *ON_GPU]
POOLS = "state", "k_cache", "v_cache"


def fresh(target, kind, length):
    return steps.as_step(STEPS[kind](target.make, length).with_(backend=target.backend))


def check_alike(step, twin, got, want):
    assert torch.equal(got, want)
    for name in set(POOLS) & set(step.arguments):
        assert torch.equal(step[name], twin[name])


@over(MAIN)
@over_steps
@pytest.mark.parametrize("length", [3, 140])
def test_out_may_be_any_input_or_overlap_it(target, kind, length):
    twin = fresh(target, kind, length)
    want = twin()
    for name in "x" if kind == "conv" else "qkv":
        for shift in (0, want[0, 0].numel()):
            step = fresh(target, kind, length)
            memory = torch.cat([step[name].flatten(), want.flatten()[:shift]])
            given, out = memory[: want.numel()].view_as(want), memory[shift:].view_as(want)
            check_alike(step, twin, step(**{name: given}, out=out), want)


@over(MAIN)
@pytest.mark.parametrize(("kind", "name", "pool"), [("conv", "x", "state"), ("attention", "k", "k_cache")])
def test_an_input_may_lie_in_the_pool(target, kind, name, pool):
    step, twin = fresh(target, kind, 3), fresh(target, kind, 3)
    part = (slice(None), slice(0, 3)) if kind == "conv" else (slice(None), slice(396, 399))
    for own in (step, twin):
        own[pool].nan_to_num_()
    want = twin(**{name: twin[pool][part].clone()})
    check_alike(step, twin, step(**{name: step[pool][part]}), want)


@over(MAIN)
@over_steps
def test_results_that_overlap_each_other_are_refused(target, kind):
    step = fresh(target, kind, 1)
    name, like = ("v_cache" if kind == "attention" else "state"), fresh(target, kind, 1)()
    pool = step[name].to(like.dtype)
    before = pool.nan_to_num()
    with pytest.raises(ValueError, match="^out must not share"):
        step(**{name: pool}, out=pool.flatten()[: like.numel()].view_as(like))
    with pytest.raises(ValueError, match=f"^{name} must give each element"):
        step(**{name: pool.as_strided(pool.shape, (8, *pool.stride()[1:]))})
    if kind == "attention":
        wide = torch.cat([pool, pool], 3)
        with pytest.raises(ValueError, match="^v_cache must not share"):
            step(k_cache=wide[..., :64], v_cache=wide[..., 32:96])
        with pytest.raises(ValueError, match="^v_cache must not share"):
            step(k_cache=pool, v_cache=pool[...])
        both = torch.stack([step["k_cache"], step["v_cache"]], 2)
        assert torch.equal(step(k_cache=both[:, :, 0], v_cache=both[:, :, 1]), like)
    assert torch.equal(pool.nan_to_num(), before)


@over(MAIN)
@over_recurrent
def test_a_snapshot_may_go_into_the_initial_slot(target, kind):
    served = Served(target, kind, LONG)
    none = [[-1, -1]] * 4
    out = served.step(snapshot_counts=[[70, 2]] * 5, snapshot_slots=[[3, 4], *none], initial_slots=[3, 1, 0, 0, -1])
    target.close(served.pool[3], served.definition(0, 70)[1][0])
    served.pool[3] = served.initial[0]
    served.check(out, LAST | {4: (0, 2)})


layouts = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 24)), min_size=1, max_size=3)


@settings(max_examples=500)
@given(layouts, layouts, st.integers(0, 30))
def test_no_overlap_is_missed(first, second, offset):
    memory = torch.arange(400)
    a, b = (memory.as_strided(*zip(*axes), start) for axes, start in ((first, 10), (second, offset)))
    assert overlap.may_overlap(a, b) or not torch.isin(a.flatten(), b.flatten()).any()
    assert overlap.may_overlap_itself(a) or len(set(a.flatten().tolist())) == a.numel()


def spread(x, axis):
    """The same values, with a stride that fits 32 bits while its multiples do not. The gaps are never touched."""
    rest = x.movedim(axis, 0).contiguous()
    stride = (2**31 // (len(rest) - 1) + rest[0].numel() + 1023) & -1024
    memory = torch.empty(stride * len(rest), dtype=x.dtype, device=x.device)
    return memory.as_strided(rest.shape, (stride, *rest.stride()[1:])).copy_(rest).movedim(0, axis)


def spread_arguments(case):
    for name, x in case.arguments.items():
        for axis in range(x.dim() if isinstance(x, torch.Tensor) and x.element_size() == 2 else 0):
            if x.shape[axis] > 2:
                yield name, axis


@large
@over(WIDE)
@over_steps
@pytest.mark.parametrize("length", [3, 30])
def test_a_steps_offsets_may_pass_32_bits(target, kind, length):
    def step():
        case = fresh(target, kind, length)
        return case.with_(**{name: x.to(target.dtype) for name, x in case.floats.items()})

    twin = step()
    want = twin()
    for name, axis in spread_arguments(twin):
        own = step()
        own = own.with_(**{name: spread(own[name], axis)})
        target.close(own(backend="triton"), want)
        for pool in set(POOLS) & set(own.arguments):
            target.close(own[pool], twin[pool])


@large
@over(WIDE)
@over_operators
def test_an_operators_offsets_may_pass_32_bits(target, operator):
    case = sample(operator, target, 20, 3)
    case = case.with_(**{name: x.to(target.dtype) for name, x in case.floats.items()})
    want = compare.evaluate(case)
    for name, axis in spread_arguments(case):
        for result, got in compare.evaluate(case.with_(**{name: spread(case[name], axis)})).items():
            target.close(got, want[result])
