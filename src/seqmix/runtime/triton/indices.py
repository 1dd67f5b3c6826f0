"""Checking a call's boundaries and slots on the device, where the host cannot read them without stalling it.

A plan with such indices opens with one launch that writes the versions which its other kernels read. The same launch
fills the padding of the results: the tokens that lie in no sequence. That is with zeros, or with NaN if the boundaries
were invalid, in which case every token is padding. A last launch does the same for gradients, and for results that
have no time axis.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import triton
import triton.language as tl

from seqmix.runtime import fields, sequences
from seqmix.runtime.plans.buffers import Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import Size, sym_max, sym_min
from seqmix.runtime.protocols import Problem
from seqmix.runtime.slots import PoolStep
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.shorthands import Shorthands, spell_out, without_shorthands
from seqmix.runtime.triton.slots import check_slots, slot_check_arguments

P = TypeVar("P", bound=Problem)
_BLOCK = tl.constexpr(1024)  # boundaries or elements at a time
_TOKENS_PER_PROGRAM = 8
_INVALID = tl.constexpr(sequences.INVALID)


@dataclass(frozen=True)
class _Config:
    warps: int = 4
    stages: int = 1


@triton.jit
def _inspect(packing: tl.tuple, count: tl.tensor) -> tl.tuple:
    """The index of the last positive boundary, its value, and whether the list is valid."""
    given, _, _, _ = packing
    last_real, end = tl.full([_BLOCK], -1, tl.int32), tl.zeros([_BLOCK], tl.int64)
    first_fall = tl.full([_BLOCK], 2**30, tl.int32)
    for first in range(0, count, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        value = tl.load(given + i, i < count, other=0).to(tl.int64)
        before = tl.load(given + i - 1, (i > 0) & (i < count), other=0).to(tl.int64)
        last_real, end = tl.where(value > 0, i, last_real), tl.maximum(end, value)
        first_fall = tl.where(value < before, tl.minimum(first_fall, i), first_fall)
        never_valid = (value < -1) | (value > packing[2])
        if packing[3] is not None:
            never_valid |= (i > 0) & (value > 0) & (value - before > packing[3])
        first_fall = tl.where(never_valid, -1, first_fall)
    last = tl.max(last_real)
    return last, tl.max(end).to(tl.int32), tl.min(first_fall) > last


@triton.jit
def _fill_range(x: tl.tensor, planes: tl.tensor, stride: tl.tensor, size: tl.tensor, value: tl.tensor) -> None:
    """The first `size` elements of each plane, shared among all programs."""
    blocks = tl.cdiv(size, _BLOCK)
    for number in range(tl.program_id(0).to(tl.int64), planes * blocks, tl.num_programs(0)):
        at = number % blocks * _BLOCK + tl.arange(0, _BLOCK)
        tl.store(x + number // blocks * stride + at, value, at < size)


@triton.jit
def _fill_padding(padded: tl.tuple, total: tl.tensor, first: tl.tensor, end: tl.tensor, valid: tl.tensor) -> None:
    """`padded` has a (tensor, planes, elements per token) for each tensor [planes, total, elements]."""
    if padded is not None:
        for i in tl.static_range(len(padded)):
            x, planes, width = padded[i]
            row = tl.cast(width, tl.int64)
            if x.dtype.element_ty.is_int():  # indices
                value = tl.where(valid, -1, _INVALID)
            else:
                value = tl.where(valid, 0.0, float("nan"))
            _fill_range(x, planes, total * row, first * row, value)
            _fill_range(x + end * row, planes, total * row, (total - end) * row, value)


@triton.jit
def _canonicalize(packing: tl.tuple, padded: tl.tuple, count: tl.tensor, found: tl.tuple, valid: tl.tensor) -> None:
    given, canonical, total, _ = packing
    last_real, end, _ = found
    if tl.program_id(0) == 0:
        for first in range(0, count, _BLOCK):
            i = first + tl.arange(0, _BLOCK)
            value = tl.where(i <= last_real, tl.load(given + i, i < count).to(tl.int32), end)
            tl.store(canonical + i, tl.where(valid, value, 0), i < count)
    start = tl.where(valid, tl.maximum(tl.load(given), 0), 0).to(tl.int32)
    _fill_padding(padded, total, start, tl.where(valid, end, 0), valid)


@kernel("seqmix_check_indices", "count", "total", "total_k", "longest", "longest_k", "pool_size", "snapshots", "tokens")
def _check(
    given: tl.tensor, canonical: tl.tensor, total: tl.tensor, longest: tl.tensor, padded: tl.tuple,
    given_k: tl.tensor, canonical_k: tl.tensor, total_k: tl.tensor, longest_k: tl.tensor,
    validity: tl.tensor, counter: tl.tensor, count: tl.tensor,
    slots: tl.tensor, initial_slots: tl.tensor, token_slots: tl.tensor, snapshot_slots: tl.tensor,
    snapshots: tl.tensor, pool_size: tl.tensor, tokens: tl.tensor, owners: tl.tensor, checked_slots: tl.tensor,
    shorthands: Shorthands, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Every program reads all `count` boundaries, so that none has to wait for another's verdict."""
    if given is not None:
        packing = given, canonical, total, longest
        found = _inspect(packing, count)
        valid = found[2]
        if given_k is not None:
            packing_k = given_k, canonical_k, total_k, longest_k
            found_k = _inspect(packing_k, count)
            valid &= found_k[2]
            _canonicalize(packing_k, None, count, found_k, valid)
        _canonicalize(packing, padded, count, found, valid)
        if tl.program_id(0) == 0:
            tl.store(validity, valid.to(tl.int32))
            tl.store(counter, 0)
    if checked_slots is not None:
        if tl.program_id(0) == 0:
            tl.debug_barrier()  # the canonical boundaries are written
            places = slots, initial_slots, token_slots, snapshot_slots, snapshots
            if shorthands.padding_slot is not None:
                spell_out(shorthands, (canonical, count - 1, total), tokens, places, pool_size)
            check_slots((canonical, count - 1, total), tokens, places, pool_size, owners, checked_slots)


@kernel("seqmix_fill_padding", "count", "total", "total_k")
def _finish(
    canonical: tl.tensor, total: tl.tensor, padded: tl.tuple, canonical_k: tl.tensor, total_k: tl.tensor,
    padded_k: tl.tuple, timeless: tl.tuple, validity: tl.tensor, count: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    valid = tl.load(validity) != 0
    _fill_padding(padded, total, tl.load(canonical), tl.load(canonical + count - 1), valid)
    if canonical_k is not None:
        _fill_padding(padded_k, total_k, tl.load(canonical_k), tl.load(canonical_k + count - 1), valid)
    _fill_padding(timeless, 1, 0, valid.to(tl.int32), valid)


class CheckedIndices(Generic[P]):
    """Adds the two launches to a plan. `problem` is the call as its back end takes it.

    The first launch pads those of `results` that have a time axis.
    """

    def __init__(self, plan: Plan, problem: P, results: Arrays, checks_slots: bool = False) -> None:
        self.plan, self.packings = plan, problem.packings
        changes: Arrays = {}
        arguments: Arguments = dict.fromkeys(_check.parameters) | {"shorthands": Shorthands()}
        for packing, suffix in zip(self.packings, ("", "_k")):
            given = plan.dense(getattr(problem, packing.field))
            changes[packing.field] = plan.new(packing.field, given.shape, torch.int32)
            own = {"given": given, "canonical": changes[packing.field], "total": packing.total}
            arguments |= {name + suffix: x for name, x in (own | {"longest": packing.longest}).items()}
        if self.packings:
            self.validity, plan.spare_counter = (plan.new(name, (1,), torch.int32) for name in ("validity", "counter"))
            arguments |= {"validity": self.validity, "counter": plan.spare_counter, "count": given.shape[0]}
            arguments["padded"] = _padded(results, self.packings[0].time_axes)
        if checks_slots and isinstance(problem, PoolStep):
            problem, arguments["shorthands"] = without_shorthands(plan, problem)
            arguments |= slot_check_arguments(plan, problem)
            changes["slots"] = arguments["checked_slots"]
        plan.launch(_check, self._programs(), _Config(), **arguments)
        self.problem = fields.replace(problem, **changes)

    def finish(self, tensors: Arrays) -> None:
        """Pad these, if they have a time axis, and otherwise fill them with NaN if the boundaries were invalid."""
        arguments = dict.fromkeys(_finish.parameters)
        for packing, suffix in zip(self.packings, ("", "_k")):
            canonical = getattr(self.problem, packing.field)
            own = {"canonical": canonical, "total": packing.total, "padded": _padded(tensors, packing.time_axes)}
            arguments |= {name + suffix: x for name, x in own.items()} | {"count": canonical.shape[0]}
            tensors = {name: x for name, x in tensors.items() if name not in packing.time_axes}
        arguments["timeless"] = tuple((x, 1, x.numel()) for x in tensors.values()) or None
        self.plan.launch(_finish, self._programs(), _Config(), **arguments | {"validity": self.validity})

    def _programs(self) -> Size:
        tokens = sum(packing.total for packing in self.packings)
        return sym_max(sym_min(ceil_div(tokens, _TOKENS_PER_PROGRAM), 2 * self.plan.gpu.processors), 1)


def _padded(tensors: Arrays, time_axes: dict[str, int]) -> tuple[Any, ...] | None:
    """For `_fill_padding`. A tensor without gaps is [planes, time, stride of time], whatever the order of its axes."""
    found = []
    for name, x in tensors.items():
        if name in time_axes:
            tokens, stride = x.shape[time_axes[name]], x.stride()[time_axes[name]]
            found.append((x, x.numel() // sym_max(tokens * stride, 1), stride))
    return tuple(found) or None
