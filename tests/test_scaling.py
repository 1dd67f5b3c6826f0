"""At ten times the length, the eager back end takes no more memory or arithmetic than the job grows by."""

from itertools import accumulate

import pytest
import torch
from torch.profiler import profile

import seqmix
from seqmix.verify import compare, steps
from seqmix.verify.cases import Maker

SMALL = dict(heads=(1, 1), sizes=(16, 16))
# Each call, and by how much its arithmetic must grow.
CALLS = {
    "attention": (lambda make, n: make.attention(1, (n, n), **SMALL, causal=True, sinks=True), 100),
    "window": (lambda make, n: make.attention(1, (n, n), **SMALL, causal=True, window=32), 10),
    "diagonal-blocks": (lambda make, n: make.attention(1, (n, n), **SMALL, block_mask=diagonal(n)), 10),
    "gated-delta": (lambda make, n: make.delta_rule(1, n, **SMALL), 10),
    "packed-kda": (lambda make, n: make.delta_rule(1, n, **SMALL, gate="channel", bounds=[0, n // 4, n]), 10),
    "scan": (lambda make, n: make.scan((1, n, 16)), 10),
    "conv": (lambda make, n: make.causal_conv((1, n, 16)), 10),
}


def diagonal(length):
    return seqmix.BlockMask(torch.eye(length // 128, dtype=torch.bool))


def cost(case, run=compare.evaluate):
    """Peak bytes and floating-point operations, of the forward and the backward."""
    with profile(profile_memory=True, with_flops=True) as profiler:
        run(case)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return peak, sum(event.flops() for event in events)


@pytest.mark.parametrize("name", CALLS)
def test_growth(name):
    call, growth = CALLS[name]
    (memory, work), (more_memory, more_work) = (cost(call(Maker(), n)) for n in (1024, 10240))
    assert 1 < more_memory / memory <= 11
    assert 1 < more_work / work <= 1.1 * growth


def test_a_windowed_step_costs_the_same_on_any_cache():
    cases = (steps.as_step(Maker().attention(1, (1, n), **SMALL, causal=True, window=128)) for n in (2000, 200000))
    short, long = (cost(case, lambda step: step()) for case in cases)
    assert short == long > (0, 0)
