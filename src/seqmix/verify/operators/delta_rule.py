"""The delta rule and its step, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.delta import reference
from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker
from seqmix.verify.oracle import by_sequence
from seqmix.verify.random_cases import SIZES, Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import (
    LENGTHS,
    PACKED_LENGTHS,
    SFT_LENGTHS,
    Lengths,
    Workload,
    batch_of,
    decay_parameters,
    decoding,
    fewer_heads,
    on_pool,
    sweep,
)


def case(
    make: Maker, batch: int = 1, length: int = 70, heads: tuple[int, int] = (1, 1), sizes: tuple[int, int] = (64, 64),
    *, gate: str | None = "head", formula: str | None = None, state: bool = False,
    bounds: Sequence[int] | None = None, normalize_qk: bool = True, beta_logits: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """`gate` is None, "head" or "channel". `formula` is None for log decays, "softplus" or "bounded"."""
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    q, k = (make.normal(batch, length, key_heads, key_size) for _ in "qk")
    if not normalize_qk:
        q, k = (F.normalize(x.to(make.wide), dim=-1).to(make.dtype) for x in (q, k))
    beta = make.normal(batch, length, value_heads)
    arguments: dict[str, Any] = {"q": q, "k": k, "v": make.normal(batch, length, value_heads, value_size)}
    arguments |= {"beta": beta if beta_logits else beta.sigmoid(), "beta_logits": beta_logits}
    if gate is not None:
        channels = (key_size,) if gate == "channel" else ()
        raw = make.normal(batch, length, value_heads, *channels, wide=True)
        # Heads range from almost no decay to a decay of about 1/2 per token.
        rate = torch.logspace(-3 if value_heads > 2 else -1, 0, value_heads, device=make.device, dtype=make.wide)
        if formula is None:
            rate[3::4] = 0
            arguments["log_decay"] = -F.softplus(raw) * (rate[:, None] if channels else rate)
        else:
            bias = make.normal(value_heads, *channels, wide=True) - (2 if formula == "bounded" else 0)
            arguments |= {"log_decay": raw.to(make.dtype), "dt_bias": bias}
            arguments |= (
                {"A_log": rate.log() / 8, "lower_bound": -2.0} if formula == "bounded" else {"A_log": rate.log()}
            )
    if state:
        count = batch if bounds is None else len(bounds) - 1
        initial = make.normal(count, value_heads, key_size, value_size, wide=True) * key_size**-0.5
        arguments |= {"initial_state": initial, "return_state": True}
    arguments |= {"normalize_qk": normalize_qk, "cu_seqlens": make.boundaries(bounds)}
    return Case("delta_rule", arguments | options)


def definition(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None = None, *,
    initial_state: Tensor | None = None, return_state: bool = False, cu_seqlens: Tensor | None = None,
    recompute: bool = False, deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    results = by_sequence(reference.delta_rule, [q, k, v, beta, log_decay], 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def _checks(make: Maker) -> Iterator[Check]:
    for name, gate in (("DeltaNet", None), ("Gated DeltaNet", "head"), ("KDA", "channel")):
        yield Check(name, case(make, 1, 133, (1, 2), (128, 128), gate=gate, state=True, bounds=[0, 70, 70, 133]), True)
    yield Check("delta_rule_step", case(make, 2, 2, (1, 2), state=True))
    yield Check("deferred delta_rule_step", case(make, 2, 2, (1, 2), state=True))


def _random(draw: Draw) -> Case:
    recipe, (batch, length, bounds) = draw.recipe, draw.batch(min(draw.longest, 260))
    sizes = (recipe.choice(SIZES),) * 2 if draw.chance() else (recipe.choice(SIZES), recipe.choice(SIZES))
    gate = recipe.choice([None, "head", "head"] + ["channel"] * 3)
    key_heads, group, logits = recipe.choice([1, 2]), recipe.choice([1, 2, 3]), draw.chance()
    formula = gate and recipe.choice([None, None, "softplus", "bounded"])
    drawn = case(
        draw.make, batch, length, (key_heads, key_heads * group), (128, 128) if draw.on_hopper else sizes, gate=gate,
        formula=formula, state=draw.chance(), bounds=bounds, normalize_qk=draw.chance(), beta_logits=logits,
        beta_scale=draw.own.choice([1, 2]) if logits else 1, recompute=draw.chance(0.2), scale=1.0,
        deterministic=draw.chance(0.3),
    )  # fmt: skip
    if gate and not formula:
        drawn = drawn.with_(log_decay=drawn["log_decay"] * draw.own.choice([0.01, 1, 1, 30]))
    return drawn


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half = Maker(torch.bfloat16)
    fused: dict[str, Any] = {"formula": "softplus", "beta_logits": True, "state": True, "bounds": [0, 1, 64]}
    yield "split", case(half, 1, 4096, (1, 2), (128, 128))
    yield "KDA", case(half, 1, 64, (1, 1), (128, 128), gate="channel", **fused)
    yield "step", steps.as_step(case(half, 2, 1, (1, 2), (128, 128), gate="channel", state=True))
    yield from steps.deferred_forms(
        steps.as_step(case(half, 1, 64, (1, 2), (128, 128), gate="channel", formula="softplus", state=True)), chip
    )
    for gate in ("head", "channel") if chip == "sm_90" else ():
        made = case(half, 1, 4096, (1, 3), (128, 128), gate=gate, formula="softplus", bounds=[0, 1, 4096])
        yield f"on Hopper, {gate}", made.with_(backend="hopper")
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if everything else ():
        for size in (16, 32, 64, 128, 256):
            for kind in (None, "head", "channel"):
                yield f"{kind} {size} {dtype}", case(Maker(dtype), 1, 64, (1, 2), (size, size), gate=kind)


def workload(
    name: str, batch: int, length: Lengths, heads: tuple[int, int], gate: str | None, draw: str = "mild",
    sizes: tuple[int, int] = (128, 128),
) -> Workload:  # fmt: skip
    """The gates are "mild", a "layer"'s log decays, its "raw" gates, or those for a "bounded" decay."""

    def build(make: Maker, shrink: int) -> Case:
        count, tokens, bounds = batch_of(batch, length, shrink)
        made = case(make, count, tokens, fewer_heads(heads, shrink), sizes, gate=gate, bounds=bounds)
        if draw == "mild":
            return made
        raw = make.normal(*made["log_decay"].shape)
        formula = decay_parameters(make, *raw.shape[2:])
        if draw == "layer":
            return made.with_(log_decay=-formula["A_log"].exp() * F.softplus(raw + formula["dt_bias"]))
        made = made.with_(log_decay=raw, **formula)
        return made if draw == "raw" else made.with_(A_log=0 * formula["A_log"], lower_bound=-5.0)

    return Workload(name, torch.bfloat16, build)


def _decoding(name: str, batch: int, dtype: torch.dtype = torch.float32, gate: str = "head") -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        options: dict[str, Any] = {"state": True, "gate": gate, "formula": "softplus", "beta_logits": True}
        return case(make, max(batch // shrink, 1), 1, (16 if gate == "head" else 32, 32), (128, 128), **options)

    return decoding(name, build, dtype)


_TRAINING = (
    workload("gdn-layer", 8, 4096, (16, 32), "head", "layer"),
    workload("gdn-train", 8, 4096, (16, 32), "head"),
    workload("gdn-packed", 1, PACKED_LENGTHS, (16, 32), "head"),
    workload("gdn-long", 1, 32768, (16, 32), "head"),
    workload("gdn-fewheads", 1, 32768, (2, 8), "head"),
    workload("gdn-8k", 1, 8192, (16, 32), "head", "layer"),
    workload("gdn-2k", 1, 2048, (16, 32), "head", "layer"),
    workload("gdn-sft", 1, SFT_LENGTHS, (16, 32), "head", "layer"),
    workload("gdn-27b", 2, 8192, (16, 48), "head", "layer"),
    workload("gdn-wave", 5, 4096, (16, 32), "head", "layer"),
    workload("gdn-olmo", 4, 4096, (30, 30), "head", "layer", (96, 192)),
    workload("gdn-d64", 8, 4096, (32, 32), "head", "layer", (64, 64)),
    workload("gdn-d256", 4, 4096, (8, 8), "head", "layer", (256, 256)),
    workload("gdn-wide", 4, 4096, (6, 6), "head", "layer", (256, 512)),
    workload("delta-train", 8, 4096, (16, 16), None),
    workload("kda-layer", 8, 4096, (32, 32), "channel", "raw"),
    workload("kda-train", 8, 4096, (32, 32), "channel"),
    workload("kda-bounded", 8, 4096, (32, 32), "channel", "bounded"),
    workload("kda-8k", 1, 8192, (32, 32), "channel", "raw"),
    workload("kda-long", 1, 32768, (32, 32), "channel"),
)
_WORKLOADS = (
    *_TRAINING,
    on_pool("gdn-prefill", _TRAINING[0]),
    _decoding("gdn-decode-1", 1),
    _decoding("gdn-decode-16", 16),
    _decoding("gdn-decode-128", 128),
    _decoding("gdn-decode-128-bf16", 128, torch.bfloat16),
    *(_decoding(name, 256) for name in ("gdn-decode-256", "deferred-gdn-256", "exact-gdn-256")),
    *(_decoding(name, 256, gate="channel") for name in ("kda-decode-256", "deferred-kda-256", "exact-kda-256")),
    _decoding("deferred-gdn-1", 1),
    _decoding("deferred-gdn-16", 16),
    *sweep("gdn-length", LENGTHS, lambda name, n: workload(name, 2**18 // n, n, (4, 8), "head")),
    *sweep("kda-length", LENGTHS, lambda name, n: workload(name, 2**18 // n, n, (8, 8), "channel")),
    *sweep("gdn-heads", (1, 2, 4, 8, 16, 32, 48, 64, 128), lambda name, n: workload(name, 1, 16384, (n, n), "head")),
    *sweep("gdn-batch", tuple(range(1, 13)), lambda name, n: workload(name, n, 4096, (16, 32), "head", "layer")),
    Workload("gdn-cpu", torch.float32, lambda make, _: case(make, 1, 2048, (16, 16), (128, 128)), for_cpu=True),
    Workload(
        "kda-cpu",
        torch.float32,
        lambda make, _: case(make, 1, 2048, (16, 16), (128, 128), gate="channel"),
        for_cpu=True,
    ),
)
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS, on_hopper=True, weight=3)
