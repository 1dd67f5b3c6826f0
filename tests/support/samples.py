"""One small call of each operator, for the tests that apply to all alike."""

import pytest


def first_block(make, batch, n, bounds=None, **more):
    """Sparse attention with the only picks that are in range whatever the boundaries."""
    case = make.sparse_attention(batch, (n, n), count=1, block=96, return_lse=True, **more)
    return case.with_(indices=case["indices"] * 0, cu_seqlens=make.boundaries(bounds))


SAMPLES = {
    "attention": lambda make, batch, n, **more: make.attention(batch, (n, n), causal=True, return_lse=True, **more),
    "sparse": first_block,
    "gated-delta": lambda make, batch, n, **more: make.delta_rule(batch, n, state=True, normalize_qk=False, **more),
    "kda": lambda make, batch, n, **more: make.delta_rule(
        batch, n, gate="channel", state=True, normalize_qk=False, **more
    ),
    "linear": lambda make, batch, n, **more: make.linear_attention(batch, n, state=True, **more),
    "scan": lambda make, batch, n, **more: make.scan((batch, n, 2, 16), state=True, **more),
    "selective": lambda make, batch, n, **more: make.selective_scan((batch, n, 8), 4, state=True, **more),
    "conv": lambda make, batch, n, **more: make.causal_conv((batch, n, 32), state=True, **more),
}
PARAMETERS = "initial_state", "weight", "bias", "A", "D", "dt_bias"
over_operators = pytest.mark.parametrize("operator", SAMPLES)


def sample(operator, target, length=70, batch=1, **more):
    return SAMPLES[operator](target.make, batch, length, **more).with_(backend=target.backend)


def repeating(operator, target, *sizes, **more):
    """A sample whose results repeat bit for bit. On a GPU, these two otherwise sum some gradients in any order."""
    case = sample(operator, target, *sizes, **more)
    return case.with_(deterministic=True) if operator in ("sparse", "selective") and target.device == "cuda" else case


def per_token(case):
    """The arguments [batch, time, ...]."""
    return {name: x for name, x in case.floats.items() if name not in PARAMETERS}


def tokens_of(results, span):
    """The output and the per-token gradients, for a span of tokens."""
    return {
        name: x[:, span] for name, x in results.items() if name != "extra" and name.removeprefix("d_") not in PARAMETERS
    }
