"""Summing the keys' gradients over the queries that picked them, with atomics.

Sums of floats depend on their order. So a deterministic backward runs twice. Its first pass finds the largest term of
each key, and its second adds the terms as 64-bit integers, in units that the key's largest term sets.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.fills import fill
from seqmix.runtime.triton.launch import ceil_div, kernel

FLOATS, PEAKS, INTEGERS = "floats", "peaks", "integers"  # a backward's passes
# A key's largest term has so many bits as an integer, which leaves room for 2^28 of them.
FRACTION_BITS = tl.constexpr(34)
_CONVERTED = tl.constexpr(2048)  # elements by a program


class Sums(NamedTuple):
    totals: Array  # [outer, length, heads, channels]
    peaks: Array | None  # [outer, length, heads]: the bits of a float32, if the totals are integers


@dataclass(frozen=True)
class _Config:
    channels: int
    warps: int = 4
    stages: int = 1


def passes(deterministic: bool) -> tuple[str, ...]:
    return (PEAKS, INTEGERS) if deterministic else (FLOATS,)


def new_sums(plan: Plan, like: Array, deterministic: bool) -> Sums:
    fill(plan, 0, totals := plan.new("totals", like.shape, torch.int64 if deterministic else torch.float32))
    if not deterministic:
        return Sums(totals, None)
    fill(plan, 0, peaks := plan.new("peaks", like.shape[:3], torch.int32))
    return Sums(totals, peaks)


@triton.jit
def _exponent(peaks: tl.tensor) -> tl.tensor:
    """The biased exponent of a key's unit."""
    return tl.maximum((peaks >> 23) - (FRACTION_BITS - 1), 1)


@triton.jit
def add(
    totals: tl.tensor, peaks: tl.tensor, row: tl.tensor, exists: tl.tensor, terms: tl.tensor, first: tl.constexpr,
    size: tl.constexpr, channels: tl.constexpr, phase: tl.constexpr,
) -> None:  # fmt: skip
    """Add `terms` [keys, width] from the channel `first` up to `size`. `row` and `exists` are [keys, 1]."""
    channel = first + tl.arange(0, terms.shape[1])[None, :]
    at, inside = totals + row * channels + channel, exists & (channel < size)
    if phase == "floats":
        tl.atomic_add(at, terms, inside, sem="relaxed")
    elif phase == "peaks":
        sizes = tl.where(channel < size, terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        tl.atomic_max(peaks + row, tl.max(sizes, 1)[:, None], exists, sem="relaxed")
    else:
        per_unit = (254 - _exponent(tl.load(peaks + row, exists, other=0)) << 23).to(tl.float32, bitcast=True)
        tl.atomic_add(at, (terms * per_unit).to(tl.int64), inside, sem="relaxed")


@kernel("seqmix_finish_sums")
def _finish(totals: tl.tensor, peaks: tl.tensor, result: tl.tensor, size: tl.tensor, cfg: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * _CONVERTED + tl.arange(0, _CONVERTED)
    x = tl.load(totals + at, at < size).to(tl.float32)
    if peaks is not None:
        peak = tl.load(peaks + at // cfg.channels, at < size, other=0)
        x = tl.where(peak >> 23 == 255, float("nan"), x * (_exponent(peak) << 23).to(tl.float32, bitcast=True))
    tl.store(result + at, x, at < size)


def finish(plan: Plan, sums: Sums, result: Array) -> Array:
    size, cfg = result.numel(), _Config(int(result.shape[3]))
    plan.launch(_finish, ceil_div(size, _CONVERTED.value), cfg, **sums._asdict(), result=result, size=size)
    return result
