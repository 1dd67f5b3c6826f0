"""Linear attention and its step, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.linear import reference
from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker
from seqmix.verify.operators import delta_rule
from seqmix.verify.oracle import by_sequence
from seqmix.verify.random_cases import SIZES, Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import (
    Workload,
    batch_of,
    decay_parameters,
    decoding,
    fewer_heads,
    on_pool,
)


def case(
    make: Maker, batch: int = 1, length: int = 70, heads: tuple[int, int] = (1, 1), sizes: tuple[int, int] = (64, 64),
    *, gate: str | None = "head", beta: bool = True, skip: str | None = None, state: bool = False,
    bounds: Sequence[int] | None = None, **options: Any,
) -> Case:  # fmt: skip
    """`gate` is None, "constant", "head", "channel" or Mamba's "dt". `skip` is None, "head" or "channel"."""
    kind = gate if gate in (None, "channel") else "head"
    like = delta_rule.case(make, batch, length, heads, sizes, gate=kind, state=state, bounds=bounds, normalize_qk=False)
    arguments = {name: x for name, x in like.arguments.items() if name not in ("beta_logits", "normalize_qk", "beta")}
    if beta or gate == "dt":
        arguments["beta"] = make.normal(*like["beta"].shape) if gate == "dt" else like["beta"] * 4
    rates = -torch.logspace(-2, -0.5, heads[1], device=make.device, dtype=make.wide)
    if gate == "constant":
        arguments["log_decay"] = rates
    if gate == "dt":
        del arguments["log_decay"]
        arguments |= {"A": rates, "dt_bias": make.normal(heads[1], wide=True) - 1, "dt_softplus": True}
    if skip is not None:
        arguments["D"] = make.normal(heads[1], *sizes[1:] * (skip == "channel"), wide=True) / 4
    return Case("linear_attention", arguments | options)


def definition(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None = None, *, beta: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, cu_seqlens: Tensor | None = None,
    recompute: bool = False, deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    if log_decay is not None and log_decay.dim() == 1:
        log_decay = log_decay.expand(v.shape[:3])
    tensors = [q, k, v, log_decay, beta]
    results = by_sequence(reference.linear_attention, tensors, 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def _checks(make: Maker) -> Iterator[Check]:
    mamba = case(make, 1, 133, (1, 2), (128, 64), gate="dt", skip="head", state=True, bounds=[0, 70, 70, 133])
    yield Check("Mamba-2", mamba, True)
    for name in ("linear_attention_step", "deferred linear_attention_step"):
        yield Check(name, case(make, 2, 2, (1, 2), gate="dt", state=True))


def _random(draw: Draw) -> Case:
    if draw.on_hopper:
        draw.use(torch.bfloat16)
    recipe, (batch, length, bounds) = draw.recipe, draw.batch(draw.longest)
    served = [size for size in SIZES if size % 8 == 0 or not draw.on_hopper]
    sizes = recipe.choice(served), recipe.choice(served)
    gate = recipe.choice([None, "constant", "head", "dt", "dt"] + ["channel"] * (not draw.on_hopper))
    key_heads, group = recipe.choice([1, 2]), recipe.choice([1, 2, 5])
    return case(
        draw.make, batch, length, (key_heads, key_heads * group), sizes, gate=gate, beta=draw.chance(),
        state=draw.chance(), skip=recipe.choice([None, "head", "channel"]), bounds=bounds, recompute=draw.chance(0.2),
        scale=1.0, deterministic=draw.chance(0.3),
    )  # fmt: skip


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half = Maker(torch.bfloat16)
    mamba: dict[str, Any] = {"gate": "dt", "skip": "head", "dt_limit": (0.0, 1.0), "state": True}
    yield "Mamba-2", case(half, 1, 4096, (1, 2), (128, 64), **mamba)
    yield "GLA", case(half, 1, 64, (1, 1), (128, 128), gate="channel", beta=False, bounds=[0, 1, 64])
    yield "prefill", steps.with_every_index(steps.as_step(case(half, 1, 64, (1, 2), (128, 64), **mamba)))
    drafts = steps.as_step(case(half, 1, 3, (1, 2), (128, 64), **mamba))
    table = torch.zeros(1, 3, dtype=torch.int32)
    yield "a table of drafts", drafts.with_(slots=table, accepted=table[:, 0], padding_slot=0)
    if chip == "sm_90":
        yield "on Hopper", case(half, 1, 4096, (1, 2), (128, 64), **mamba, backend="hopper", bounds=[0, 1, 4096])


def _mamba(
    name: str, batch: int, length: int, heads: tuple[int, int], size: int = 128, state: bool = False
) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        count, tokens, _ = batch_of(batch, length, shrink)
        made = case(
            make, count, tokens, fewer_heads(heads, shrink), (size, 64), gate="dt", skip="head", scale=1.0, state=state
        )
        formula = decay_parameters(make, len(made["A"]))
        return made.with_(A=-formula["A_log"].exp(), dt_bias=formula["dt_bias"])

    return Workload(name, torch.bfloat16, build)


def _linear(name: str, heads: int, gate: str) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        count, tokens, _ = batch_of(8, 4096, shrink)
        return case(make, count, tokens, fewer_heads((heads, heads), shrink), (128, 128), gate=gate, beta=False)

    return Workload(name, torch.bfloat16, build)


_TRAINING = (
    _mamba("ssd-nemotron", 8, 4096, (8, 64)),
    _mamba("ssd-granite", 8, 4096, (1, 48)),
    _mamba("ssd-8k", 1, 8192, (8, 64)),
    _mamba("ssd-state256", 2, 4096, (8, 256), 256),
    _linear("lightning", 32, "head"),
    _linear("gla", 16, "channel"),
)
_DECODING = [
    decoding(name, _mamba(name, 256, 1, (8, 128), state=True).build)
    for name in ("ssd-decode-256", "deferred-ssd-256", "exact-ssd-256")
]
_WORKLOADS = *_TRAINING, on_pool("ssd-prefill", _TRAINING[0]), *_DECODING
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS, on_hopper=True, weight=2)
