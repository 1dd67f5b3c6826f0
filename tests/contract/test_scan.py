from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.verify import compare, oracle
from seqmix.verify.cases import Maker
from tests.support.targets import ALL, MAIN, ON_GPU, over

CASES = {
    "middle": dict(shape=(2, 37, 5)),
    "middle-wide": dict(shape=(2, 70, 96), state=True, log_gates=True),
    "middle-chained": dict(shape=(1, 1100, 3), state=True, reverse=True),
    "last": dict(shape=(2, 3, 200), dim=-1, state=True),
    "last-reversed": dict(shape=(5, 48), dim=-1, state=True, reverse=True, log_gates=True),
    "last-chained": dict(shape=(1, 1, 4500), dim=2, state=True),
    "first": dict(shape=(19, 2, 3), dim=0, state=True),
    "one-axis": dict(shape=(33,), dim=0, state=True),
    "four-axes": dict(shape=(2, 3, 21, 4), dim=2, state=True),
    "packed": dict(shape=(1, 100, 2, 3), state=True, bounds=[0, 0, 70, 70, 99, 99]),
    "packed-chained": dict(shape=(1, 300, 4), state=True, bounds=[3, 3, 170, 171, 171, 290], reverse=True),
    "packed-last": dict(shape=(1, 3, 130), dim=2, state=True, bounds=[0, 1, 128], log_gates=True),
}


@over(ALL)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_definition(target, name):
    target.check(target.make.scan(**CASES[name]))


@over(MAIN)
@settings(max_examples=12)
@given(st.data())
def test_random_shapes_and_strides(target, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    dim, order = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.permutations(range(len(shape))))
    case = target.make.scan(shape, dim=dim, state=True, reverse=data.draw(st.booleans()))
    shuffled = case["inputs"].permute(order).contiguous().permute([order.index(i) for i in range(len(shape))])
    target.check(case.with_(inputs=shuffled), floor=0.5)


@over(MAIN)
def test_gates_broadcast_and_keep_their_dtype(target):
    case = target.make.scan((2, 40, 6))
    target.check(case.with_(gates=case["gates"][0, :, :1].float()))


@over(MAIN)
def test_a_transposed_view_keeps_its_layout(target):
    case = target.make.scan((2, 40, 6))
    out = seqmix.scan(case["gates"].mT, case["inputs"].mT, dim=2, backend=target.backend)
    assert out.mT.is_contiguous()
    assert torch.equal(out.mT, case(backend=target.backend))


@over(MAIN)
@pytest.mark.parametrize("dim", [0, 1])
def test_carry_between_tiles(target, dim):
    ones = torch.ones(4099, 2, device=target.device).movedim(0, dim).contiguous()
    inputs = ones.clone().requires_grad_()
    h = seqmix.scan(ones, inputs, dim=dim, backend=target.backend)
    h.sum().backward()
    assert torch.equal(h, ones.cumsum(dim))
    assert torch.equal(inputs.grad, ones.cumsum(dim).flip(dim))


@over(MAIN)
def test_reversed(target):
    h = seqmix.scan(target.tensor([2, 3, 5, 7]), target.tensor([1] * 4), dim=0, reverse=True, backend=target.backend)
    assert h.tolist() == [39, 19, 6, 1]


@over(MAIN)
def test_zero_and_negative_gates(target):
    case = target.make.scan((2, 150, 4), state=True)
    choice = torch.randint(3, (2, 150, 4), generator=torch.Generator().manual_seed(0))
    target.check(case.with_(gates=target.tensor([0, -1, 0.999])[choice]))


@over(MAIN)
def test_log_gates_of_minus_infinity_reset(target):
    case = target.make.scan((2, 50, 4), state=True, log_gates=True)
    case["gates"][:, ::7] = -torch.inf
    target.check(case)


@over(ON_GPU)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1, 65536, 64), 2),
        ((1, 64, 65536 * 8), 1),
        ((2, 3, 1_500_001), 2),
        ((1, 70001, 130), 1),
        ((8, 300, 2560), 1),
        ((2048, 9000), 1),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_large_shapes_match_eager_and_repeat(target, shape, dim, reverse):
    case = target.make.scan(shape, dim=dim, state=True, reverse=reverse, log_gates=True)
    case = case.with_(gates=case["gates"] / 1024)  # a memory longer than many tiles
    got, want = target.evaluate(case), type(target)("eager", "cuda", target.dtype).evaluate(case)
    again = target.evaluate(case)
    for name in want:
        target.close(got[name], want[name])
        assert torch.equal(got[name], again[name])


@over(MAIN)
@pytest.mark.parametrize("length", [256, 5000])
@pytest.mark.parametrize("dim", [1, 2])
def test_growing_gates_leave_zeros_at_zero(target, length, dim):
    inputs = target.tensor([0.0] * (length - 1) + [1.0]).view(1, *((-1, 1) if dim == 1 else (1, -1)))
    gates = torch.full_like(inputs, 2.0).requires_grad_()
    out = seqmix.scan(gates, inputs, dim=dim, backend=target.backend)
    assert torch.equal(out, inputs)
    assert not torch.autograd.grad(out.flatten()[0], gates)[0].any()


@over(MAIN[:1])
def test_eager_is_exact_where_only_the_gates_product_overflows(target):
    gates, inputs = target.tensor([[2.0] * 201 + [0.5] * 200]), target.tensor([[2.0**-100] + [0.0] * 400])
    assert torch.equal(seqmix.scan(gates, inputs)[0, ::200], target.tensor([2.0**-100, 2.0**100, 2.0**-100]))


@over(MAIN[:2] + ON_GPU[:1])
@pytest.mark.parametrize("bounds", [None, [0, 30, 30, 95]])
@pytest.mark.parametrize(("dim", "reverse", "log_gates"), [(1, False, False), (2, True, False), (2, False, True)])
def test_complex_numbers(target, bounds, dim, reverse, log_gates):
    make, shape = Maker(torch.float32, target.device), (1, 100, 3) if dim == 1 else (1, 3, 100)
    inputs, logs = (torch.complex(make.normal(*shape), 3 * make.normal(*shape)) for _ in "ab")
    logs.real = -logs.real.abs() / 8
    logs.select(dim, 50).real.fill_(-torch.inf)
    initial = torch.complex(*make.normal(2, 3 if bounds else 1, 3))
    options = dict(dim=dim, reverse=reverse, log_gates=log_gates, return_state=True, cu_seqlens=make.boundaries(bounds))
    found = []
    for function, dtype in ((partial(seqmix.scan, backend=target.backend), torch.cfloat), (oracle.scan, torch.cdouble)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (logs if log_gates else logs.exp(), inputs, initial)]
        results = function(*leaves[:2], initial_state=leaves[2], **options)
        assert results[0].dtype == results[1].dtype == dtype
        found.append([*results, *torch.autograd.grad(results, leaves, [inputs.to(dtype), initial.to(dtype)])])
    for got, want in zip(*found):
        assert (got - want).abs().max() < 1e-5 * want.abs().max()


@over(MAIN[:2] + ON_GPU[:1])
@pytest.mark.parametrize("log_gates", [False, True])
def test_a_long_complex_memory(target, log_gates):
    make = Maker(torch.float32, target.device)
    gates = torch.polar(torch.full((1, 1, 4), 0.9999, device=target.device), 3 * make.normal(1, 1, 4))
    gates, inputs = gates.log() if log_gates else gates, torch.complex(*make.normal(2, 1, 20_000, 4))
    got = seqmix.scan(gates, inputs, log_gates=log_gates, backend=target.backend).cpu()
    want = oracle.scan(gates.cpu().cdouble(), inputs.cpu().cdouble(), log_gates=log_gates)
    assert (got - want).norm() < 2e-5 * want.norm()


def test_a_long_memory_in_pytorch():
    gates, inputs = torch.tensor([0.9997, 0.9998, 0.99993]), Maker().normal(1, 20_000, 3)
    assert compare.error(seqmix.scan(gates, inputs), oracle.scan(gates.double(), inputs.double())).whole < 2e-6


@over(MAIN[:2] + ON_GPU[:1])
@pytest.mark.parametrize("log_gates", [False, True])
def test_complex_padding_and_boundaries(target, log_gates, unchecked):
    make = Maker(torch.float32, target.device)
    logs, inputs = (torch.complex(-make.normal(1, 40, 3).abs(), make.normal(1, 40, 3)) for _ in "ab")
    leaves = [logs if log_gates else logs.exp(), inputs]
    for x in leaves:
        x[:, :2] = x[:, 30:] = torch.nan
        x.requires_grad_()

    def run(*bounds):
        out = seqmix.scan(*leaves, log_gates=log_gates, cu_seqlens=make.boundaries(bounds), backend=target.backend)
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    for x, padded, bad in zip(run(2, 9, 30), run(2, 9, 30, 0, -1), run(2, 30, 9)):
        assert (x[:, :2] == 0).all() and (x[:, 30:] == 0).all() and x.isfinite().all()
        assert torch.equal(x, padded)
        assert bad.isnan().all()


@over(ON_GPU[:1])
def test_the_complex_scan_replays_in_a_graph(target):
    gates, inputs = torch.complex(*Maker(torch.float32, target.device).normal(2, 2, 1, 50, 3) / 3)
    seqmix.scan(gates, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = seqmix.scan(gates, inputs)
    inputs.mul_(2)
    graph.replay()
    assert torch.equal(out, seqmix.scan(gates, inputs))
