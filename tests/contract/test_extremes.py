"""Extreme and degenerate values of each argument."""

import pytest
import torch

import seqmix
from tests.support.targets import HALVES, MAIN, over

INF = torch.inf


def filled(case, name, *values):
    """One argument's elements take the values in turn."""
    x = case[name]
    index = torch.arange(x.numel(), device=x.device).view_as(x) % len(values)
    return case.with_(**{name: x.new_tensor(values)[index]})


def scaled(case, **factors):
    return case.with_(**{name: case[name] * factor for name, factor in factors.items()})


ATTENTION = {
    "zero-scale": lambda make: make.attention(scale=0, causal=True),
    "tiny-scale": lambda make: make.attention(scale=1e-30, causal=True),
    "large-scores": lambda make: make.attention(scale=1.5, causal=True, return_lse=True),
    "zero-inputs": lambda make: scaled(make.attention(causal=True), q=0, k=0),
    "tiny-softcap": lambda make: make.attention(softcap=1e-20),
    "huge-softcap": lambda make: make.attention(softcap=1e20),
    "huge-window": lambda make: make.attention(window=2**40),
    "huge-blocks": lambda make: make.attention(blocks=(2**20, 2**20), density=1),
    "no-blocks": lambda make: make.attention(blocks=(128, 128), density=0, return_lse=True),
    "no-queries": lambda make: make.attention(lengths=(0, 9)),
    "absent-sinks": lambda make: filled(make.attention(lengths=(70, 9), causal=True, sinks=True), "sinks", -INF, -1e4),
    "huge-sinks": lambda make: filled(make.attention(sinks=True, return_lse=True), "sinks", 20, 90),
    "flat-and-steep-slopes": lambda make: filled(make.attention(alibi=True), "alibi_slopes", 0, 1e4),
    "tiny-dropout": lambda make: make.attention(dropout=1e-12),
    "nearly-all-dropped": lambda make: make.attention(dropout=1 - 1e-12),
}
RAW = dict(heads=(1, 2), formula="softplus", state=True)
BOUNDED = RAW | dict(formula="bounded")
DELTA_RULE = {
    "zero-scale": lambda make, gate: make.delta_rule(gate=gate, scale=0, state=True),
    "negative-scale": lambda make, gate: make.delta_rule(gate=gate, scale=-2),
    "zero-keys": lambda make, gate: scaled(make.delta_rule(gate=gate, normalize_qk=False, state=True), k=0),
    "zero-values": lambda make, gate: scaled(make.delta_rule(gate=gate), v=0),
    "zero-queries-normalised": lambda make, gate: scaled(make.delta_rule(gate=gate), q=0),
    "huge-keys-normalised": lambda make, gate: scaled(make.delta_rule(gate=gate), q=1e3, k=1e3),
    "tiny-keys-normalised": lambda make, gate: scaled(make.delta_rule(gate=gate), q=1e-3, k=1e-3),
    # With no decay a sequence's gates share most of their gradient, so it takes several to make the error typical.
    "no-decay": lambda make, gate: scaled(make.delta_rule(4, gate=gate, state=True), log_decay=0),
    "infinite-logits": lambda make, gate: filled(make.delta_rule(gate=gate, beta_logits=True), "beta", -INF, INF, 0),
    "extreme-raw-gates": lambda make, gate: filled(make.delta_rule(gate=gate, **RAW), "log_decay", -1e4, 0, 1e4),
    "extreme-bounded-gates": lambda make, gate: filled(
        make.delta_rule(gate=gate, **BOUNDED), "log_decay", -1e4, 0, 1e4
    ),
    "extreme-rates": lambda make, gate: filled(make.delta_rule(4, gate=gate, **RAW), "A_log", -80, 30),
    "one-token": lambda make, gate: make.delta_rule(8, 1, gate=gate, state=True),
}
OTHERS = {
    "scan-growing": lambda make: filled(make.scan((2, 150, 5), state=True), "gates", 1.03125),
    "scan-all-reset": lambda make: filled(make.scan(log_gates=True, state=True), "gates", -INF),
    "scan-one-token": lambda make: make.scan((3, 1, 1), state=True),
    "scan-no-channels": lambda make: make.scan((2, 9, 0), state=True),
    "conv-saturated": lambda make: filled(make.causal_conv(), "bias", -1e4, 1e4, -100),
    "conv-one-channel": lambda make: make.causal_conv((2, 1, 1), state=True),
    "conv-no-channels": lambda make: make.causal_conv((2, 9, 0), state=True),
    "norm-zero-rows": lambda make: scaled(make.gated_rms_norm(), x=0),
    "norm-huge-rows": lambda make: scaled(make.gated_rms_norm(), x=1e3),
    "norm-saturated": lambda make: filled(make.gated_rms_norm(), "gate", -1e4, 1e3, -100),
    "beta-saturated": lambda make: filled(make.beta_sigmoid(scale=-3), "x", -INF, -100, 100, INF),
}


@over(HALVES)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(target, name):
    target.check(ATTENTION[name](target.make), floor=0.05)


@over(MAIN)
@pytest.mark.parametrize("gate", ["head", "channel"])
@pytest.mark.parametrize("name", DELTA_RULE)
def test_delta_rule(target, name, gate):
    target.check(DELTA_RULE[name](target.make, gate), floor=1e-6)


@over(MAIN)
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_operators(target, name):
    target.check(OTHERS[name](target.make), floor=1e-6)


def vast(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.parametrize(("batch", "length"), [(1, 2**28 + 1), (2**24 + 1, 1)])
def test_sizes_past_the_limits_are_refused_before_any_work(batch, length):
    x = vast(batch, length, 1, 256)
    for name, call in (
        ("q", lambda: seqmix.attention(x, x, x)),
        ("k", lambda: seqmix.attention(x[:1, :1], x, x)),
        ("q", lambda: seqmix.delta_rule(x, x, x, x[..., 0])),
        ("x", lambda: seqmix.causal_conv(x[:, :, 0], vast(256, 4))),
        ("inputs", lambda: seqmix.scan(vast(2**28 + 1), vast(2**28 + 1), dim=0)),
        ("cu_seqlens", lambda: seqmix.scan(x[:1, :1], x[:1, :1], cu_seqlens=torch.tensor(0).expand(2**24 + 2))),
    ):
        with pytest.raises(ValueError, match=f"^{name} must .* at most .*, got "):
            call()
