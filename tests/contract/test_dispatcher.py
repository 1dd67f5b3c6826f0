"""A plain call skips PyTorch's dispatcher, and must lose nothing that it would have done."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import seqmix
from seqmix.runtime.registration import OPERATORS
from seqmix.verify import compare, steps
from tests.support.samples import SAMPLES, over_operators, sample
from tests.support.targets import MAIN, ON_GPU, over

over_all = pytest.mark.parametrize("operator", [*SAMPLES, "norm", "beta"])
over_steps = pytest.mark.parametrize("operator", ["attention", "gated-delta", "conv"])
STEPPING = [MAIN[0], MAIN[1], ON_GPU[0]]


@pytest.fixture
def poisoned_memory():
    """The patched allocators would show in modes and traces."""


def small(operator, target):
    if operator in SAMPLES:
        return sample(operator, target, 20)
    return (target.make.gated_rms_norm if operator == "norm" else target.make.beta_sigmoid)().with_(
        backend=target.backend
    )


def step_of(operator, target):
    case = target.make.attention(2, (1, 30)) if operator == "attention" else sample(operator, target, 1, 2)
    return steps.as_step(case).with_(backend=target.backend)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def of_first_input(case):
    name, x = next(iter(case.floats.items()))
    return x, lambda y: first(case(**{name: y}))


def assert_same(target, got, want):
    for name in want:
        target.close(got[name], want[name])


@over(MAIN)
@over_all
def test_tangents_are_refused(target, operator):
    case = small(operator, target)
    x, function = of_first_input(case)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (x,), (x,))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(torch.vmap(function), (x[None],), (x[None],))
    with forward_ad.dual_level():
        for name, y in case.floats.items():
            with pytest.raises(NotImplementedError, match=f"^{name} .*forward-mode"):
                case(**{name: forward_ad.make_dual(y, y)})
        out = function(leaf := x.detach().requires_grad_())
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.autograd.grad(out, leaf, forward_ad.make_dual(out.detach(), out.detach()))


@over(MAIN)
@over_all
def test_vmap_and_grad_give_each_entry_s_gradient(target, operator):
    x, function = of_first_input(small(operator, target))
    loss, entries = lambda y: function(y).float().square().sum(), torch.stack([x, x / 2])
    want = [torch.autograd.grad(loss(leaf), leaf)[0] for leaf in (y.clone().requires_grad_() for y in entries)]
    target.close(torch.vmap(torch.func.grad(loss))(entries), torch.stack(want))
    target.close(torch.func.grad(lambda ys: torch.vmap(loss)(ys).sum())(entries), torch.stack(want))
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.func.grad(lambda y: torch.func.grad(loss)(y).float().sum())(x)


@over(STEPPING)
@over_steps
def test_steps_refuse_tangents_and_vmap_and_change_nothing(target, operator):
    step = step_of(operator, target)
    before, (x, function) = {name: y.clone() for name, y in step.floats.items()}, of_first_input(step)
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(function)(x[None])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(x, x))
    torch.testing.assert_close(step.floats, before, rtol=0, atol=0, equal_nan=True)


@over(STEPPING)
@over_steps
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_tells_autograd_what_it_changed(target, operator, compiled):
    step, weight = step_of(operator, target), target.tensor(2.0).requires_grad_()
    losses = [(weight * step[name]).sum() for name in ("state", "k_cache", "v_cache") if name in step.arguments]
    function = getattr(seqmix, step.operator)
    torch.compiler.reset()
    (torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function)(**step.arguments)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@over(STEPPING)
@over_steps
def test_a_step_takes_a_state_made_under_inference_mode(target, operator):
    step, twin = step_of(operator, target), step_of(operator, target)
    with torch.inference_mode():
        made = {name: x.clone() for name, x in step.floats.items()}
    out = step(**made)
    assert torch.equal(out, twin()) and not out.is_inference()


def test_a_step_inside_a_checkpoint_warns():
    step = step_of("conv", MAIN[0].values[0])
    weight = torch.ones(1, requires_grad=True)
    with pytest.warns(UserWarning, match="twice"):
        checkpoint(lambda w: (w * step()).square().sum(), weight, use_reentrant=False).backward()


UNPACKED = {
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x.repeat_interleave(2)[::2],
    "odd-offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


@over(MAIN)
@over_operators
@pytest.mark.parametrize("layout", UNPACKED)
def test_saved_tensors_may_come_back_in_another_layout(target, operator, layout):
    case = sample(operator, target)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), UNPACKED[layout]):
        got = compare.evaluate(case)
    assert_same(target, got, compare.evaluate(case))


@over(MAIN)
@over_all
def test_lazy_negation_and_zeros(target, operator):
    case = small(operator, target)
    assert_same(
        target,
        compare.evaluate(case, lambda **given: case(**given | {n: torch._neg_view(-given[n]) for n in case.floats})),
        compare.evaluate(case),
    )
    x, function = of_first_input(case)
    out = function(x.requires_grad_())
    d_out = torch.randn_like(out)
    got, want = (torch.autograd.grad(out, x, y, retain_graph=True)[0] for y in (torch._neg_view(-d_out), d_out))
    target.close(got, want)
    assert not torch.autograd.grad(out.sgn().sum(), x)[0].any()  # whose gradient has no memory


@over(STEPPING)
def test_a_step_updates_a_lazily_negated_state(target):
    step, twin = step_of("conv", target), step_of("conv", target)
    state = torch._neg_view(-step["state"])
    assert torch.equal(step(state=state), twin())
    assert torch.equal(state, twin["state"])


@over(MAIN)
@over_all
def test_modes_subclasses_traces_and_profiles_see_the_operator(target, operator):
    case, seen = small(operator, target), []
    x, function = of_first_input(case)

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return seen.append(str(func)) or func(*args, **kwargs or {})

    class Function(TorchFunctionMode):
        __torch_function__ = Dispatch.__torch_dispatch__

    for mode in (Dispatch(), Function()):
        with mode:
            function(x)
    assert seen.count(f"seqmix.{case.operator}.default") == 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function(x.requires_grad_()).sum().backward()
    assert {f"seqmix::{case.operator}", f"seqmix::{case.operator}_backward"} <= {
        event.name for event in profiler.events()
    }
    x = x.detach()
    assert torch.equal(function(TwoTensor(x, x / 2)).b, function(x / 2))
    assert torch.equal(torch.jit.trace(function, x, check_trace=False)(x / 2), function(x / 2))


@over(MAIN)
@over_all
def test_nothing_is_held_after_a_call(target, operator):
    references = []
    gc.disable()
    try:
        for _ in range(3):
            case = small(operator, target)
            leaves = [x.requires_grad_() for x in case.floats.values()]
            with torch.autograd.set_multithreading_enabled(False):  # or its thread may still hold the last gradients
                grads = torch.autograd.grad((out := first(case())).sum(), leaves, allow_unused=True)
            references.append([weakref.ref(x.untyped_storage()) for x in (*leaves, out, grads[0])])
            del case, leaves, grads, out
        interpreted = target.device == "cpu" and target.backend != "eager"  # Triton's interpreter has cycles of its own
        if interpreted:
            gc.collect()
        assert [x() for call in references for x in call] == [None] * sum(map(len, references))
    finally:
        gc.enable()


@over(MAIN)
@over_all
@pytest.mark.parametrize("heads", [1, 2])
def test_results_may_be_changed_in_place(target, operator, heads):
    case = (
        target.make.attention(heads=(heads, heads), backend=target.backend)
        if operator == "attention"
        else small(operator, target)
    )
    results = case(**{name: x.requires_grad_() for name, x in case.floats.items()})
    for x in results if isinstance(results, tuple) else [results]:
        assert not x._is_view()
        x += 1


@over(MAIN)
@over_operators
def test_export_with_a_length_that_has_no_bound(target, operator):
    case, other = sample(operator, target, 20), sample(operator, target, 90)
    names = [name for name, x in case.floats.items() if x.dim() > 2 and name != "initial_state"]
    names += ["indices"] * ("indices" in case.arguments)

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return case(**dict(zip(names, tensors)))[0]

    tensors, time = [case[name].requires_grad_(name != "indices") for name in names], torch.export.Dim("time")
    program = torch.export.export(Model(), (tensors,), dynamic_shapes=([{1: time}] * len(names),))
    longer = [other[name] for name in names]
    target.close(program.module()(longer), Model()(longer))


@pytest.mark.parametrize("operator", ["gated-delta", "linear"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_compiled_call_recomputes_only_on_request(operator, recompute):
    case, found = sample(operator, MAIN[0].values[0], 20), []

    def note_saving(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=getattr(torch.ops.seqmix, case.operator).default):
            found.append(OPERATORS[node.target].unflatten(*node.args).save)
        return graph

    torch.compiler.reset()
    call = torch.compile(lambda q: case(q=q, recompute=recompute), backend=note_saving, fullgraph=True)
    call(case["q"].requires_grad_())
    assert found == [not recompute]


def test_numpy_numbers_as_options():
    make, n = MAIN[0].values[0].make, np.int64
    blocks = torch.eye(5, dtype=torch.bool)
    for case, plain, numpy in (
        (make.attention(), dict(window=9, scale=0.5), dict(window=n(9), scale=np.float32(0.5))),
        (make.attention(), dict(window=(3, -1), causal=True), dict(window=(n(3), n(-1)), causal=np.True_)),
        (
            make.attention(),
            dict(block_mask=seqmix.BlockMask(blocks, 16)),
            dict(block_mask=seqmix.BlockMask(blocks, n(16))),
        ),
        (make.scan(), dict(dim=-1), dict(dim=n(-1))),
        (make.causal_conv(), dict(dilation=2), dict(dilation=n(2))),
    ):
        assert torch.equal(case(**numpy), case(**plain))
