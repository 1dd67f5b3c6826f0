"""The gated RMS norm in Triton. With n = x / rms(x) and a = activation(gate), in float32:

    y = n w a        dn = dy w a        dx = (dn - n mean(dn n)) / rms(x)        dw = sum over rows of dy n a

The backward finds the norm again, since it loads x anyway. Tensors are seen as [tokens, heads, dim], so a slice of a
fused projection is read in place.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.norm.problem import Problem
from seqmix.runtime.triton.hardware import describe
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two, unsupported_dtype

_LARGEST = 16384


class _Config(NamedTuple):
    size: int
    padded: int
    rows: int
    silu: bool
    warps: int
    stages: int = 1


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    token, head, channel, mask = place
    return tl.load(x + token * strides[0] + head * strides[1] + channel, mask, other=0.0).to(tl.float32)


@triton.jit
def _place(tile: tl.tensor, rows: tl.tensor, heads: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """A tile's place as `_load` takes it, and its offsets in a contiguous tensor."""
    row, channel = (tile * cfg.rows + tl.arange(0, cfg.rows))[:, None], tl.arange(0, cfg.padded)[None, :]
    place = (row // heads).to(tl.int64), (row % heads).to(tl.int64), channel, (row < rows) & (channel < cfg.size)
    return place, row.to(tl.int64) * cfg.size + channel


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / cfg.size + eps)


@triton.jit
def _weights(weight: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, cfg.padded)[None, :]
    return tl.load(weight + channel, channel < cfg.size, other=0.0).to(tl.float32)


@kernel("rows", "heads")
def _normalize(
    x: tl.tensor, x_strides: tl.tuple, gate: tl.tensor, gate_strides: tl.tuple, weight: tl.tensor, out: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    place, at = _place(tl.program_id(0), rows, heads, cfg)
    values, gates = _load(x, x_strides, place), _load(gate, gate_strides, place)
    activated = gates * tl.sigmoid(gates) if cfg.silu else tl.sigmoid(gates)
    tl.store(out + at, values * _inverse_rms(values, eps, cfg) * _weights(weight, cfg) * activated, place[3])


@kernel("rows", "heads")
def _normalize_backward(
    x: tl.tensor, x_strides: tl.tuple, gate: tl.tensor, gate_strides: tl.tuple, d_out: tl.tensor,
    d_out_strides: tl.tuple, weight: tl.tensor, d_x: tl.tensor, d_gate: tl.tensor, shares: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes many tiles, and writes one share of the weight's gradient."""
    weights, d_weight = _weights(weight, cfg), tl.zeros([cfg.rows, cfg.padded], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, cfg.rows), tl.num_programs(0)):
        place, at = _place(tile, rows, heads, cfg)
        values, gates, d_y = (
            _load(x, x_strides, place),
            _load(gate, gate_strides, place),
            _load(d_out, d_out_strides, place),
        )
        inverse_rms, activated = _inverse_rms(values, eps, cfg), tl.sigmoid(gates)
        normed, slope = tl.where(place[3], values * inverse_rms, 0.0), activated * (1.0 - activated)
        if cfg.silu:
            activated, slope = gates * activated, activated + gates * slope
        d_normed = d_y * weights * activated
        tl.store(
            d_x + at,
            (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / cfg.size)) * inverse_rms,
            place[3],
        )
        tl.store(d_gate + at, d_y * normed * weights * slope, place[3])
        d_weight += d_y * normed * activated
    channel = tl.arange(0, cfg.padded)
    tl.store(shares + tl.program_id(0) * cfg.size + channel, tl.sum(d_weight, 0), channel < cfg.size)


def unsupported(p: Problem) -> str | None:
    if p.x.shape[-1] > _LARGEST or p.x.numel() // p.x.shape[-1] >= 2**30:
        return f"it needs under 2**30 rows of at most {_LARGEST}, got shape {list(p.x.shape)}"
    return unsupported_dtype(p.x)


def forward(p: Problem) -> list[Tensor]:
    (out,), cfg, sizes = p.new_results(), _config(p, 2048), _sizes(p)
    _normalize.launch(
        ceil_div(sizes[0], cfg.rows), cfg, *_strided(p.x, p.gate), p.weight.contiguous(), out, p.eps, *sizes
    )
    return [out]


def backward(p: Problem, kept: list[Tensor], grads: list[Tensor]) -> dict[str, Tensor]:
    d_x, d_gate, cfg, sizes = p.new_gradient("x"), p.new_gradient("gate"), _config(p, 1024), _sizes(p)
    programs = min(ceil_div(sizes[0], cfg.rows), describe(p.x.device).processors * max(128 // cfg.warps**2, 1))
    shares = p.x.new_empty((programs, cfg.size), dtype=torch.float32)
    tensors = *_strided(p.x, p.gate, grads[0]), p.weight.contiguous(), d_x, d_gate, shares
    _normalize_backward.launch(programs, cfg, *tensors, p.eps, *sizes)
    return {"x": d_x, "gate": d_gate, "weight": shares.sum(0)}


def _config(p: Problem, elements: int) -> _Config:
    padded = power_of_two(p.x.shape[-1], 16)
    return _Config(p.x.shape[-1], padded, max(elements // padded, 1), p.silu, min(max(padded // 512, 4), 16))


def _sizes(p: Problem) -> tuple[int, int]:
    """Rows, and heads."""
    return p.x.numel() // p.x.shape[-1], max(p.x.shape[-2], 1) if p.x.dim() > 1 else 1


def _strided(*tensors: Tensor) -> list[Any]:
    parts: list[Any] = []
    for x in tensors:
        x = x if x.stride(-1) == 1 else x.contiguous()
        x = x.flatten(0, -3) if x.dim() > 2 else torch.atleast_2d(x)[None]
        parts += x, x.stride()
    return parts
