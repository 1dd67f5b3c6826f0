"""The gated RMS norm in Triton. With n = x / rms(x) and a = activation(gate), in float32:

    y = n w a        dn = dy w a        dx = (dn - n mean(dn n)) / rms(x)        dw = sum over rows of dy n a

With the gate first, x a takes the place of x, and a is 1 in the rest. The backward finds the norm again, since it loads
x anyway. Tensors are seen as [tokens, heads, dim], so a slice of a fused projection is read in place. With groups, each
is a head with weights of its own, and a tile keeps to one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from seqmix.ops.norm.problem import Problem
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two, unsupported_dtype
from seqmix.runtime.triton.sums import sum_shares

_LARGEST = 16384
_FORWARD_TILE, _BACKWARD_TILE = 2048, 1024  # elements


@dataclass(frozen=True)
class _Config:
    size: int
    padded: int
    rows: int
    silu: bool
    gate_first: bool
    groups: int
    warps: int
    stages: int = 1
    # The order of a sum depends on how its tensor is aligned. Where float64 is fast, it hides that from the forward.
    sums_exactly: bool = False


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    token, head, channel, mask = place
    return tl.load(x + token * strides[0] + head * strides[1] + channel, mask, other=0.0).to(tl.float32)


@triton.jit
def _place(tile: tl.tensor, rows: tl.tensor, heads: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """A tile's place as `_load` takes it, and its offsets in a contiguous tensor."""
    row = (tile // cfg.groups * cfg.rows + tl.arange(0, cfg.rows))[:, None] * cfg.groups + tile % cfg.groups
    channel = tl.arange(0, cfg.padded)[None, :]
    place = (row // heads).to(tl.int64), (row % heads).to(tl.int64), channel, (row < rows) & (channel < cfg.size)
    return place, row.to(tl.int64) * cfg.size + channel


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    terms = x.to(tl.float64) if cfg.sums_exactly else x
    return tl.rsqrt(tl.sum(terms * terms, 1, keep_dims=True).to(tl.float32) / cfg.size + eps)


@triton.jit
def _weights(weight: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, cfg.padded)[None, :]
    return tl.load(weight + tl.program_id(0) % cfg.groups * cfg.size + channel, channel < cfg.size, other=0.0).to(
        tl.float32
    )


@kernel("seqmix_norm_forward", "rows", "heads")
def _normalize(
    x: tl.tensor, x_strides: tl.tuple, gate: tl.tensor, gate_strides: tl.tuple, weight: tl.tensor, out: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    place, at = _place(tl.program_id(0), rows, heads, cfg)
    values, gates = _load(x, x_strides, place), _load(gate, gate_strides, place)
    activated = gates * tl.sigmoid(gates) if cfg.silu else tl.sigmoid(gates)
    if cfg.gate_first:
        values, activated = values * activated, 1.0
    tl.store(out + at, values * _inverse_rms(values, eps, cfg) * _weights(weight, cfg) * activated, place[3])


@kernel("seqmix_norm_backward", "rows", "heads")
def _normalize_backward(
    x: tl.tensor, x_strides: tl.tuple, gate: tl.tensor, gate_strides: tl.tuple, d_out: tl.tensor,
    d_out_strides: tl.tuple, weight: tl.tensor, d_x: tl.tensor, d_gate: tl.tensor, shares: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes many tiles, and writes one share of the weight's gradient."""
    weights, d_weight = _weights(weight, cfg), tl.zeros([cfg.rows, cfg.padded], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, cfg.rows * cfg.groups) * cfg.groups, tl.num_programs(0)):
        place, at = _place(tile, rows, heads, cfg)
        values, gates = _load(x, x_strides, place), _load(gate, gate_strides, place)
        d_y, activated = _load(d_out, d_out_strides, place), tl.sigmoid(gates)
        slope = activated * (1.0 - activated)
        if cfg.silu:
            activated, slope = gates * activated, activated + gates * slope
        given, after = values * activated if cfg.gate_first else values, 1.0 if cfg.gate_first else activated
        inverse_rms = _inverse_rms(given, eps, cfg)
        normed, d_normed = tl.where(place[3], given * inverse_rms, 0.0), d_y * weights * after
        d_given = (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / cfg.size)) * inverse_rms
        tl.store(d_x + at, d_given * activated if cfg.gate_first else d_given, place[3])
        tl.store(d_gate + at, (d_given * values if cfg.gate_first else d_y * normed * weights) * slope, place[3])
        d_weight += d_y * normed * after
    channel = tl.arange(0, cfg.padded)
    tl.store(shares + tl.program_id(0) * cfg.size + channel, tl.sum(d_weight, 0), channel < cfg.size)


def unsupported(p: Problem) -> str | None:
    if p.size > _LARGEST or p.x.numel() // p.size >= 2**30:
        return f"it needs under 2**30 rows of at most {_LARGEST}, got shape {list(p.x.shape)}"
    return unsupported_dtype(p.x)


def forward(plan: Plan, p: Problem, out: Array) -> None:
    cfg = replace(_config(p, _FORWARD_TILE), sums_exactly=plan.gpu.hopper)
    shared = _shared_arguments(plan, p, cfg)
    plan.launch(_normalize, ceil_div(shared["rows"], cfg.rows * cfg.groups) * cfg.groups, cfg, out=out, **shared)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    found, cfg = {name: p.new_gradient(name) for name in p.differentiable}, _config(p, _BACKWARD_TILE)
    shared, resident = _shared_arguments(plan, p, cfg), plan.gpu.processors * max(384 // cfg.warps**2, 1)
    for_each_group = sym_min(ceil_div(shared["rows"], cfg.rows * cfg.groups), max(resident // cfg.groups, 1))
    shares = plan.new("shares", (for_each_group, 1, cfg.groups * cfg.size))
    plan.launch(
        _normalize_backward, for_each_group * cfg.groups, cfg, d_out=_by_heads(plan, grads[0], cfg), d_x=found["x"],
        d_gate=found["gate"], shares=shares, **shared,
    )  # fmt: skip
    sum_shares(plan, shares, found["weight"])
    return dict(found)


def _config(p: Problem, elements: int) -> _Config:
    padded = power_of_two(size := int(p.size), 16)
    rows, groups = max(elements // padded, 1), int(p.x.shape[-1]) // size
    return _Config(size, padded, rows, p.silu, p.gate_first, groups, min(max(padded // 512, 4), 16))


def _shared_arguments(plan: Plan, p: Problem, cfg: _Config) -> Arguments:
    x, gate = _by_heads(plan, p.x, cfg), _by_heads(plan, p.gate, cfg)
    tokens, heads, _ = x.shape
    return {"x": x, "gate": gate, "weight": plan.dense(p.weight), "eps": p.eps, "rows": tokens * heads, "heads": heads}


def _by_heads(plan: Plan, x: Array, cfg: _Config) -> Any:
    """`x` as [tokens, heads, dim], with its last axis contiguous."""
    x = x if x.stride()[-1] == 1 else plan.dense(x)
    if cfg.groups > 1:
        x = x.as_strided((*x.shape[:-1], cfg.groups, cfg.size), (*x.stride()[:-1], cfg.size, 1))
    return plan.merged(x, max(x.dim() - 2, 0), int(x.dim() > 1), 1)
