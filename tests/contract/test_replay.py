"""Calls that repeat a signature are replayed, and must give what the back end itself would."""

import ctypes
from typing import NamedTuple

import pytest
import torch

from seqmix.runtime import backends, replay
from seqmix.verify import steps
from tests.support.random_cases import VARIATIONS, Draw
from tests.support.samples import over_operators, sample
from tests.support.targets import ON_GPU, over


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor | None
    copies: bool = False


def move(source, target):
    size = source.numel() * source.element_size()
    replay.start(lambda addresses: ctypes.memmove(addresses[1], addresses[0], size), [source, target])


class Joiner:
    """Gives the tail of a, then b or zeros, then two sevens, all by way of scratch memory."""

    calls = 0

    def __call__(self, p):
        self.calls += 1
        a = p.a + 0 if p.copies else p.a.contiguous()
        first, out, second = a.new_empty(3), a.new_empty(9), torch.empty_like(a)
        move(a[1:], first), move(a.new_zeros(4) if p.b is None else p.b, second)
        move(first, out), move(second, out[3:]), move(a.new_full((2,), 7), out[7:])
        return [out]

    def check(self, p):
        (out,) = replay.run(self, p, 2)
        assert out.tolist() == [*p.a[1:].tolist(), *([0] * 4 if p.b is None else p.b.tolist()), 7, 7]


def test_a_replay_follows_new_tensors_even_where_one_was_passed_twice():
    joiner, twice = Joiner(), torch.randn(4)
    for p in [Pair(twice, twice)] * 2 + [Pair(torch.randn(4), torch.randn(4)) for _ in range(3)]:
        joiner.check(p)
    assert joiner.calls == 2


def test_each_part_of_the_signature_has_its_own_recording():
    joiner = Joiner()
    for _ in range(3):
        x = torch.randn(8)
        for p in Pair(x[:4], x[4:]), Pair(x[:4], None), Pair(x[1:5], None), Pair(x[:4].double(), None):
            joiner.check(p)
    assert joiner.calls == 8


@pytest.mark.parametrize(("stride", "copies"), [(2, False), (1, True)])
def test_a_call_in_which_pytorch_computes_is_never_replayed(stride, copies):
    joiner = Joiner()
    for _ in range(4):
        joiner.check(Pair(torch.randn(4 * stride)[::stride], None, copies))
    assert joiner.calls == 4


def other_values(case):
    """The same signature, with every tensor at a new address, half of each value, and new boundaries."""
    changed = {}
    for name, x in case.arguments.items():
        if isinstance(x, torch.Tensor):
            room = x.new_empty(x.untyped_storage().nbytes() // x.element_size())
            changed[name] = room.as_strided(x.shape, x.stride(), x.storage_offset())
            changed[name].copy_(x / 2 if x.is_floating_point() else x // 2)
    return case.with_(**changed)


def results(case):
    """What a call returns, and what it leaves in its arguments."""
    torch.manual_seed(0)
    found = case()
    return [*(found if isinstance(found, tuple) else [found]), *case.floats.values()]


def check_replay(case, monkeypatch=None):
    want, other = results(other_values(case)), other_values(case)
    results(case)
    if monkeypatch:
        monkeypatch.setattr(backends, "choose", None)  # which only a replay does not call
    torch.testing.assert_close(results(other), want, rtol=0, atol=0, equal_nan=True)


@over(ON_GPU)
@over_operators
@pytest.mark.parametrize("bounds", [None, [2, 900, 901, 5000]], ids=["dense", "packed"])
def test_every_operator_is_replayed(target, operator, bounds, monkeypatch):
    options = {"deterministic": True} if operator == "scan" else {}
    check_replay(sample(operator, target, 5000, bounds=bounds, **options), monkeypatch)


@over(ON_GPU[:1])
@pytest.mark.parametrize("operator", ["attention", "gated-delta", "kda", "conv"])
def test_every_step_is_replayed(target, operator, monkeypatch):
    case = target.make.attention(3, (1, 700)) if operator == "attention" else sample(operator, target, 1, 3)
    check_replay(steps.as_step(case), monkeypatch)


@over(ON_GPU)
@pytest.mark.parametrize("number", range(0, 24 * VARIATIONS, VARIATIONS))
def test_a_random_call_repeats(target, number):
    case = Draw(target.backend, target.device, number).case
    check_replay(case.with_(deterministic=True) if case.operator == "scan" else case)


@over(ON_GPU)
def test_a_replay_takes_the_current_stream_and_can_be_captured(target):
    case = target.make.attention(2, (3000, 3000), (8, 8), causal=True, backend=target.backend)
    first, _ = case(), case()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case()
    for factor in (2, 4):
        case["v"].mul_(2)
        graph.replay()
        assert torch.equal(out, factor * first)
