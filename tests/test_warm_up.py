"""After `warm_up`, no batch needs another kernel. Calls are planned as on an H100, and nothing is compiled or run."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

pytest.importorskip("triton")

import seqmix
from seqmix.runtime import backends
from seqmix.runtime.explain import plans_of
from seqmix.runtime.plans.plan import Launch
from seqmix.runtime.triton.launch import Kernel, _example
from tests.support.offline import planning_for

TOKENS, SEQUENCES = 16384, 256


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def recurrence(kind, tokens):
    """The operator's name and arguments, with real models' heads."""
    key_heads, heads, size = {"gdn": (16, 32, 128), "kda": (32, 32, 128), "mamba": (8, 128, 64)}[kind]
    q, k, v = empty(1, tokens, key_heads, 128), empty(1, tokens, key_heads, 128), empty(1, tokens, heads, size)
    arguments, rates = {"q": q, "k": k, "v": v, "beta": empty(1, tokens, heads)}, empty(heads, dtype=torch.float32)
    if kind == "mamba":
        return "linear_attention", arguments | {"A": rates, "dt_softplus": True}
    gates = empty(1, tokens, heads, *[128] * (kind == "kda"))
    return "delta_rule", arguments | {"log_decay": gates, "A_log": rates, "normalize_qk": True}


def call_of(kind, form, lengths):
    tokens, count = sum(lengths), len(lengths)
    packing = {"cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)}
    if kind == "attention":
        name, arguments = kind, {x: empty(1, tokens, 8, 128) for x in "qkv"} | {"causal": True}
    elif kind == "conv":
        name, arguments = "causal_conv", {"x": empty(1, tokens, 8192), "weight": empty(8192, 4)}
    else:
        name, arguments = recurrence(kind, tokens)
    if form == "training":
        return name, {key: x.requires_grad_() if torch.is_tensor(x) else x for key, x in arguments.items()} | packing
    arguments |= packing | {"slots": integers(count), "padding_slot": 0}
    if kind == "conv":
        return f"{name}_step", arguments | {"state": empty(2, 3, 8192)}
    (key_heads, keys), (heads, values) = arguments["q"].shape[2:], arguments["v"].shape[2:]
    arguments["state"] = empty(2, heads, values, keys, dtype=torch.float32).mT
    if form != "plain":
        layout = {"channel_gates": kind == "kda", "deterministic": form == "exact"}
        size = seqmix.pending_bytes(key_heads, heads, keys, values, **layout)
        arguments |= {"pending": empty(2, size, dtype=torch.uint8), "deterministic": form == "exact"}
    return f"{name}_step", arguments


def variants(kind, form, lengths):
    name, arguments = call_of(kind, form, lengths)
    with planning_for("sm_90"):
        nodes = [node for x in plans_of(getattr(seqmix, name), **arguments).values() for node in x.plan.nodes]
        return {variant(node) for node in nodes if isinstance(node, Launch)}


def variant(launch):
    kernel = launch.kernel
    if not isinstance(kernel, Kernel):
        return kernel.name, kernel.source.macros
    examples = [_example(x, name not in kernel._sizes) for name, x in launch.arguments.items()]
    return kernel.name, repr(launch.config), repr([0.0 if type(x) is float else x for x in examples])


def random_lengths(draw):
    count = int(SEQUENCES ** draw.random() + 0.5)
    tokens = max(count, int(count * (TOKENS / count) ** draw.random()))
    return [b - a for a, b in pairwise([0, *sorted(draw.sample(range(1, tokens), count - 1)), tokens])]


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("gdn", "deferred"),
        *(pytest.param(*x, marks=pytest.mark.wide) for x in (("conv", "plain"), ("mamba", "deferred"))),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in (("kda", "exact"), ("gdn", "training"))),
        *(pytest.param(kind, "plain", marks=pytest.mark.slow) for kind in ("gdn", "kda", "mamba")),
        *(pytest.param(kind, "training", marks=pytest.mark.slow) for kind in ("kda", "mamba", "conv", "attention")),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (("kda", "deferred"), ("gdn", "exact"), ("mamba", "exact"))
        ),
    ],
)
def test_no_batch_needs_a_kernel_that_the_warm_up_missed(kind, form, monkeypatch):
    monkeypatch.setattr(backends, "preferred", lambda names, x: names)
    warmed, draw = set(), random.Random(0)
    seqmix.warm_up(lambda lengths: warmed.update(variants(kind, form, lengths)), TOKENS, SEQUENCES)
    for lengths in (random_lengths(draw) for _ in range(200)):
        missed = variants(kind, form, lengths) - warmed
        assert not missed, (len(lengths), sum(lengths), [x[:2] for x in missed])


@pytest.mark.parametrize(("limits", "name"), [((0,), "max_tokens"), ((8, 0), "max_sequences"), ((8.0,), "max_tokens")])
def test_bad_limits_are_refused(limits, name):
    with pytest.raises((TypeError, ValueError), match=name):
        seqmix.warm_up(print, *limits)
