"""One plan serves many calls, and must give each what a plan of its own would."""

import math
import traceback
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.ops.attention.ops import OPERATOR
from seqmix.runtime.hopper.launch import Kernel
from seqmix.runtime.plans import executor
from seqmix.runtime.plans.symbols import Scope, Symbol, code_of, sym_max, sym_min
from seqmix.verify import compare, steps
from tests.support.layouts import LAYOUTS, laid_out
from tests.support.samples import over_operators, repeating, sample
from tests.support.targets import MAIN, ON_GPU, ON_HOPPER, known_miss, over

PLANNED = MAIN[1:]


def branchy(a, b):
    if a % 4 == 0 and b > a:
        return sym_min(a * b, 50) - (-3 + b) // 2
    return int(a) * b if not b or a == b else sym_max(math.prod([a, b, 1]), 7) | 1


@settings(max_examples=300)
@given(*[st.integers(0, 9)] * 4)
def test_symbols_give_the_plain_answer_or_none(a, b, other_a, other_b):
    scope = Scope()
    result = f"return {code_of(branchy(Symbol(scope, 'a', a), Symbol(scope, 'b', b)))}"
    exec("\n ".join(["def run(a, b):", *scope.source(result), result]), scope.objects)
    assert scope.objects["run"](a, b) == branchy(a, b)
    assert scope.objects["run"](other_a, other_b) in (None, branchy(other_a, other_b))


def counting_plans():
    return mock.patch.object(executor.Executor, "program", autospec=True, side_effect=executor.Executor.program)


@over(PLANNED)
@over_operators
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_new_lengths_and_numbers_need_no_new_plan(target, operator, packed):
    def case(length, count):
        options = {"attention": dict(window=length // 2, scale=3 / length), "kda": dict(scale=3 / length)}
        bounds = [*range(count), length - 1] if packed else None
        return sample(operator, target, length, bounds=bounds, **options.get(operator, {}))

    target.check(case(67, 2))
    with counting_plans() as planning:
        target.check(case(77, 3))
    assert planning.call_count == 0


@over(PLANNED)
@over_operators
def test_a_plan_never_serves_a_layout_that_it_was_not_made_for(target, operator):
    plain = [repeating(operator, target, length, batch) for length, batch in ((16, 2), (1, 1), (17, 2), (0, 2))]
    cases = [*plain, *(laid_out(plain[0], layout) for layout in LAYOUTS)]
    shared = [compare.evaluate(case) for case in cases]
    for case, got in zip(cases, shared):
        executor.forget()
        torch.testing.assert_close(got, compare.evaluate(case), rtol=0, atol=0)


@over(PLANNED)
def test_one_tensor_in_two_roles_may_later_be_two(target):
    case = sample("attention", target)
    case(k=case["q"], v=case["q"], q=case["q"].requires_grad_())[0].sum().backward()
    target.check(case)


@over(PLANNED)
@pytest.mark.parametrize("operator", ["attention", "gated-delta", "kda"])
def test_bfloat16_parameters_and_padding_need_no_pytorch(target, operator):
    options = dict(sinks=True) if operator == "attention" else dict(formula="softplus")
    case = sample(operator, target, bounds=[3, 30, 66], **options)
    narrowed = [name for name in ("sinks", "A_log", "dt_bias") if name in case.floats]
    case = case.with_(**{name: case[name].bfloat16() for name in narrowed})
    leaves = {name: x.detach().requires_grad_() for name, x in case.floats.items()}
    found = seqmix.explain(getattr(seqmix, case.operator), **case.arguments | leaves)
    assert all(name.startswith("seqmix_") for name in found.forward.kernels + found.backward.kernels)
    got, widened = (
        compare.evaluate(case),
        compare.evaluate(case.with_(**{name: case[name].float() for name in narrowed})),
    )
    for name in narrowed:
        torch.testing.assert_close(got[f"d_{name}"], widened[f"d_{name}"].bfloat16(), rtol=2**-7, atol=0)
    missed = compare.misses(compare.errors(case), torch.bfloat16)
    if (target.backend, target.device, operator) == ("triton", "cuda", "gated-delta") and set(missed) == {"d_A_log"}:
        known_miss(missed["d_A_log"].whole, bound=0.05, measured=0.22)  # the only head's terms all but cancel
    assert not missed


@over(ON_HOPPER)
def test_many_sequences_are_each_visited_once(target):
    bounds = torch.tensor([0, *[(7 * i * i) % 5 for i in range(70)]]).cumsum(0).tolist()
    target.check(target.make.delta_rule(1, bounds[-1] + 2, bounds=bounds, state=True), floor=0.01)


@over(MAIN)
def test_explain_runs_nothing(target):
    case = sample("attention", target, dropout=0.5)
    generators = torch.get_rng_state()
    found = seqmix.explain(seqmix.attention, **case.arguments)
    assert found.forward.backend == found.backward.backend == target.backend
    assert (
        list(found.forward.refused)
        == ["hopper", "triton", "eager"][: ["hopper", "triton", "eager"].index(target.backend)]
    )
    assert f"forward: {target.backend}" in str(found)
    assert torch.equal(torch.get_rng_state(), generators)
    step = steps.as_step(target.make.causal_conv(state=True))
    before = step["state"].clone()
    assert seqmix.explain(seqmix.causal_conv_step, **step.arguments).backward is None
    assert torch.equal(step["state"], before)
    with pytest.raises(ValueError, match="^window"):
        seqmix.explain(seqmix.attention, **case.arguments, window=0)
    with pytest.raises(TypeError, match="^function"):
        seqmix.explain(torch.matmul, before, before)


@over(PLANNED)
def test_explain_says_why_a_call_gets_a_new_plan(target):
    def plan(case):
        return seqmix.explain(seqmix.attention, **case.arguments).plan

    first, wider = sample("attention", target), sample("attention", target, sizes=(32, 32))
    assert plan(first) == "new, because there is no plan yet"
    first()
    assert plan(sample("attention", target, 75)).startswith("cached")
    assert plan(wider) == "new, because the last plan needs q.shape[3] == 64"
    assert plan(first.with_(softcap=2.0)).endswith("presence or value of softcap")
    wider()
    assert plan(wider) == "cached. It was made because the last plan needs q.shape[3] == 64"


@over(PLANNED[:1])
def test_a_hit_moves_to_the_front(target):
    first, second = (sample("attention", target, 9, sizes=(n, n)) for n in (16, 32))
    first(), second()
    ((made_last, made_first),) = OPERATOR.executor.programs.values()
    first()
    assert list(OPERATOR.executor.programs.values()) == [[made_first, made_last]]


@over(PLANNED)
def test_a_traceback_shows_a_plans_source(target, monkeypatch):
    monkeypatch.setattr("seqmix.runtime.private.allocator", lambda device: mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError) as raised:
        sample("attention", target)()
    (frame,) = [x for x in traceback.extract_tb(raised.tb) if x.filename.startswith("<seqmix plan")]
    assert "attention" in frame.filename and " = empty(" in frame.line


@over(ON_HOPPER)
def test_only_the_kernels_that_a_call_needs_are_compiled(target):
    case = target.make.delta_rule(gate="channel", backend="hopper")
    leaves = {name: x.detach().requires_grad_() for name, x in case.floats.items()}
    with mock.patch.object(Kernel, "start_compiling", autospec=True, side_effect=Kernel.start_compiling) as compiling:

        def jobs(call, *arguments, **keywords):
            compiling.reset_mock()
            call(*arguments, **keywords)
            return sorted(x.source.path.stem for x in {x.args[0] for x in compiling.call_args_list})

        assert jobs(seqmix.explain, seqmix.delta_rule, **case.arguments | leaves) == []
        assert jobs(case) == ["channel_forward"]
        assert jobs(case, **leaves) == ["channel_backward", "channel_forward", "channel_gradients"]


@over(ON_GPU)
def test_a_plan_takes_the_current_stream_and_can_be_captured(target):
    case = target.make.attention(2, (3000, 3000), (8, 8), causal=True, backend=target.backend)
    first, graph = case(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case()
    for factor in (2, 4):
        case["v"].mul_(2)
        graph.replay()
        assert torch.equal(out, factor * first)


@over(ON_GPU)
@over_operators
def test_the_public_route_gives_the_same(target, operator, monkeypatch):
    case = repeating(operator, target, bounds=[2, 30, 66])
    want = compare.evaluate(case)
    executor.forget()
    monkeypatch.setattr("seqmix.runtime.private.can_launch_binaries", lambda version: False)
    monkeypatch.setattr("seqmix.runtime.private.is_watched", lambda tensors: True)
    torch.testing.assert_close(compare.evaluate(case), want, rtol=0, atol=0)
