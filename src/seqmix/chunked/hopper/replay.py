"""Deterministic steps, which run the training kernels again over each slot's open chunk.

A batch of single tokens is appended to the open chunks, and the state pass reads those where they lie. Any other batch
is gathered into sequences that start at an edge of a chunk, and the results are scattered.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from seqmix.chunked import pending
from seqmix.chunked.geometry import Geometry
from seqmix.chunked.hopper.prepare import SEGMENT_INTS, copy_parameters, write_factors
from seqmix.chunked.problem import Step, gate_kind
from seqmix.chunked.shared_triton import deferred, gates
from seqmix.chunked.shared_triton.deferred import Sizes, counts_at, read_counts
from seqmix.chunked.shared_triton.tiles import corner
from seqmix.runtime import fields
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.sequences import tile_ids
from seqmix.runtime.triton.launch import kernel, power_of_two
from seqmix.runtime.triton.rows import readable
from seqmix.runtime.triton.sequences import layout_arguments, locate, span
from seqmix.runtime.triton.slots import PADDING, REFUSED, output_for, own_slots, pool_arguments, snapshot_arguments

_CHUNK, _COUNTED_VALUES = tl.constexpr(pending.CHUNK), tl.constexpr(pending.COUNTED_VALUES)
_LISTED, _TOKENS = tl.constexpr(256), tl.constexpr(16)  # sequences at a time, and a program's tokens


@dataclass(frozen=True, kw_only=True)
class _Config(Sizes):
    widths: tuple[int, ...]  # of each input's rows
    padded: tuple[int, ...]
    parts: int  # of a head's counts, as padded
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True, kw_only=True)
class _AppendConfig(_Config):
    gate: str
    formula: str
    keys: int
    chunk: int
    factors: int
    together: int


def is_in_place(p: Step) -> bool:
    """Whether a deterministic step has one token for each sequence, which goes on in its own slot."""
    moves = p.pool.accepted is not None or p.pool.snapshot_slots is not None or p.pool.initial_slots is not None
    return p.exact and p.cu_seqlens is None and not moves and p.q.shape[1] == 1


def open_chunks(p: Step) -> Step:
    """The step with the slots' open chunks in place of its tokens, but for q."""
    return fields.replace(p, **{name: x for name, x in _kept(p).items() if x is not None})


def _kept(p: Step) -> dict[str, Any]:
    """For each input that has a time axis, the array that keeps it, or None for q."""
    assert p.deferral.pending is not None
    views, found = p.pending_layout.views(p.deferral.pending), {}
    for name, x in p.tokens.items():
        kept = views.get(pending.array_of(name))
        found[name] = kept and kept.as_strided(kept.shape[: x.dim()], kept.stride()[: x.dim()])
    return found


def _flat(tensors: Mapping[str, Array]) -> tuple[Any, ...]:
    """For `_tile`: each one's address, first three strides and heads. Triton 3.6 misreads nested tuples.

    q comes first. Where it is absent, k stands in, unused.
    """
    return tuple(
        part for x in tensors.values() for y in [x or tensors["k"]] for part in (y, *y.stride()[:3], y.shape[2])
    )


def _settings(plan: Plan, p: Step) -> tuple[Arguments, Arguments, Arrays]:
    """The fields of a `_Config`, the arguments that all kernels have, and the inputs that have a time axis."""
    assert p.deferral.pending is not None
    given = {name: readable(plan, x) if x.dim() == 4 else x for name, x in p.tokens.items()}
    widths, counts = (
        [int(x.shape[3]) if x.dim() == 4 else 1 for x in given.values()],
        p.pending_layout.views(p.deferral.pending)["counts"],
    )
    sizes = {
        "widths": tuple(widths),
        "padded": tuple(map(power_of_two, widths)),
        "parts": power_of_two(int(counts.shape[3])),
    }
    return Sizes.of(p) | sizes, {"counts": counts, "heads": p.v.shape[2]}, given


@triton.jit
def _tile(
    tensors: tl.tuple, i: tl.constexpr, batch: tl.tensor, token: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The addresses and the mask of a column of tokens, or of heads, in one of the `_flat` tensors."""
    strides, channels = (
        (tensors[5 * i + 1], tensors[5 * i + 2], tensors[5 * i + 3]),
        tl.arange(0, cfg.padded[i])[None, :],
    )
    return corner(tensors[5 * i], strides, batch, token, head) + channels, (channels < cfg.widths[i]) & (
        head < tensors[5 * i + 4]
    )


@triton.jit
def _store_counts(
    counts: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor, word: tl.tensor, cfg: tl.constexpr
) -> None:
    part = tl.arange(0, cfg.parts)[None, :]
    tl.store(counts_at(counts, strides, slot, head) + part, word, part * _COUNTED_VALUES < cfg.value_size)


@kernel("seqmix_chunked_append", "pool_size", "heads")
def _append(
    given: tl.tuple, kept: tl.tuple, counts: tl.tensor, counts_strides: tl.tuple, gate_inputs: gates.Inputs,
    factors: tl.tensor, parameters: tl.tensor, segment_table: tl.tensor, out: tl.tensor, slots: tl.tensor,
    pool_size: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Appends a token for a few heads, and does for the open chunk what `prepare_state_passes` does for a chunk."""
    program, members = tl.program_id(0), tl.arange(0, cfg.together)[:, None]
    sequence, head = program // (heads // cfg.together), program % (heads // cfg.together) * cfg.together
    _, own = own_slots((slots, None, pool_size), sequence, 1)
    _, count, is_valid = read_counts(counts_at(counts, counts_strides, own, head), own >= 0, None, sequence, 1, cfg)
    own, entry = tl.where(is_valid, own, REFUSED), program.to(tl.int64) * cfg.together
    tl.debug_barrier()
    if own >= 0:
        for i in tl.static_range(1, len(given) // 5):
            own_head = (head + members) // (heads // given[5 * i + 4])
            at, inside = _tile(given, i, sequence.to(tl.int64), 0, own_head, cfg)
            tl.store(_tile(kept, i, own, count, own_head, cfg)[0], tl.load(at, inside), inside)
        _store_counts(counts, counts_strides, own, head + members, (count + 1) % _CHUNK, cfg)
        tl.debug_barrier()
        write_factors(gate_inputs, (own, 0, head, count + 1), factors, entry, cfg)
    else:
        for first in range(0, cfg.together * cfg.value_size, 128):
            at = first + tl.arange(0, 128)
            tl.store(out + entry * cfg.value_size + at, output_for(own, 0.0), at < cfg.together * cfg.value_size)
    if head == 0:
        column, length = tl.arange(0, SEGMENT_INTS), tl.where(own >= 0, count + 1, 0)
        record = tl.where((column >= 3) & (column <= 5), sequence, 0) + tl.where(column == 2, length, 0)
        record += tl.where(column == 0, own.to(tl.int32), 0) + tl.where((column == 7) & (length == _CHUNK), 1, 0)
        tl.store(segment_table + sequence * SEGMENT_INTS + column, record)
    if parameters is not None and gate_inputs.gate.log_decay is not None:
        if sequence == 0:
            for member in range(cfg.together):
                copy_parameters(parameters, gate_inputs.gate.A_log, gate_inputs.gate.dt_bias, head + member, cfg)


def append(plan: Plan, p: Step, out: Array, sizes: Geometry, scratch: Arrays) -> None:
    """Add the launch that comes before a state pass in place. Each sequence's `Segment` has its slot for a batch."""
    (settings, shared, given), kept = _settings(plan, p), _kept(p)
    together = gates.heads_together(p.v.shape[2])["together"]
    own = {"keys": sizes.keys, "chunk": sizes.chunk, "factors": scratch["factors"].shape[1], "together": together}
    cfg = _AppendConfig(**settings, **gate_kind(p.rule)._asdict(), **own)
    plan.launch(
        _append, p.v.shape[0] * (p.v.shape[2] // together), cfg, given=_flat(given), kept=_flat(kept), **shared,
        out=out, gate_inputs=gates.inputs_of(plan, open_chunks(p)), slots=plan.dense(p.pool.slots),
        pool_size=p.pool.state.shape[0],
        **{name: scratch.get(name) for name in ("factors", "parameters", "segment_table")},
    )  # fmt: skip


@kernel("seqmix_chunked_list_replays", "pool_size", "padding_slot", "snapshots", "sequences", "total")
def _list(
    counts: tl.tensor, counts_strides: tl.tuple, slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor,
    padding_slot: tl.tensor, accepted: tl.tensor, snapshot_counts: tl.tensor, snapshot_slots: tl.tensor,
    snapshots: tl.tensor, bounds: tl.tensor, own_slot: tl.tensor, first_slot: tl.tensor, target_counts: tl.tensor,
    target_slots: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """By one program: the joined sequences' boundaries and slots. Their *targets* are their own slots and then their
    snapshots', each with the count of joined tokens that is sure to stay. That is 0 for a bad snapshot."""
    end = tl.zeros([], tl.int32)
    tl.store(bounds, end)
    for start in range(0, sequences, _LISTED):
        inside = start + tl.arange(0, _LISTED) < sequences
        sequence = tl.minimum(start + tl.arange(0, _LISTED), sequences - 1)
        length = span((cu_seqlens, sequences, total), sequence)[2] + tl.zeros_like(sequence)
        first, own = own_slots((slots, initial_slots, pool_size), sequence, length + (target_slots is None))
        first, own = tl.where(own == padding_slot, PADDING, first), tl.where(own == padding_slot, PADDING, own)
        at = counts_at(counts, counts_strides, first, 0)
        _, count, is_valid = read_counts(at, first >= 0, accepted, sequence, length, cfg)
        own, joined = tl.where(is_valid | (own < 0), own, REFUSED), tl.where(inside, count + length, 0)
        tl.store(bounds + sequence + 1, end + tl.cumsum(joined, 0), inside)
        end += tl.sum(joined)
        tl.store(own_slot + sequence, own, inside)
        tl.store(first_slot + sequence, first, inside)
        if target_slots is not None:
            row = sequence * (1 if snapshot_slots is None else 1 + snapshots)
            tl.store(target_slots + row, own, inside)
            tl.store(target_counts + row, joined if accepted is None else count + 1, inside)
            if snapshot_slots is not None:
                for number in range(snapshots):
                    taken = tl.load(snapshot_counts + sequence * snapshots + number)
                    slot = tl.load(snapshot_slots + sequence * snapshots + number)
                    tl.store(target_slots + row + 1 + number, tl.where((own >= 0) & (slot >= 0), slot, -1), inside)
                    tl.store(
                        target_counts + row + 1 + number,
                        tl.where((taken > 0) & (taken <= length), count + taken, 0),
                        inside,
                    )


@triton.jit
def _assign(layout: tl.tuple, bounds: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """This program's sequence and head, its column of joined rows with where those start and how many there are, and
    the batch index and token of the call that the first joined row would be."""
    joined_layout = bounds, layout[1], tl.load(bounds + layout[1])
    sequence, number = locate(joined_layout, tl.program_id(0) // heads, _TOKENS)
    _, joined_start, joined = span(joined_layout, sequence)
    batch, start, length = span(layout, sequence)
    rows = (number * _TOKENS + tl.arange(0, _TOKENS))[:, None]
    return sequence, tl.program_id(0) % heads, number, rows, joined_start, joined, joined - length, batch, start


@kernel("seqmix_chunked_gather_replays", "sequences", "total", "heads")
def _gather(
    given: tl.tuple, kept: tl.tuple, both: tl.tuple, bounds: tl.tensor, first_slot: tl.tensor, cu_seqlens: tl.tensor,
    sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Each sequence's waiting rows, with zeros for q, and then its tokens."""
    sequence, head, number, rows, joined_start, joined, count, batch, start = _assign(
        (cu_seqlens, sequences, total), bounds, heads
    )
    if number * _TOKENS >= joined:
        return
    first = tl.load(first_slot + sequence).to(tl.int64)
    for i in tl.static_range(len(given) // 5):
        target, inside = _tile(both, i, 0, joined_start + rows, head, cfg)
        at, inside = _tile(given, i, batch, start + rows - count, head, cfg)[0], inside & (rows < joined)
        x = tl.load(at, inside & (rows >= count), other=0.0).to(target.dtype.element_ty)
        if i > 0:
            x = tl.where(rows < count, tl.load(_tile(kept, i, first, rows, head, cfg)[0], inside & (rows < count)), x)
        tl.store(target, x, inside)


@kernel("seqmix_chunked_scatter_replays", "targets", "sequences", "total", "heads")
def _scatter(
    kept: tl.tuple, both: tl.tuple, joined_out: tl.tensor, joined_out_strides: tl.tuple, out: tl.tensor,
    out_strides: tl.tuple, counts: tl.tensor, counts_strides: tl.tuple, pool: tl.tensor, pool_strides: tl.tuple,
    bounds: tl.tensor, own_slot: tl.tensor, target_counts: tl.tensor, target_slots: tl.tensor, targets: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs of the call's tokens, and for each target the rows after its last edge of a chunk."""
    sequence, head, number, rows, joined_start, joined, count, batch, start = _assign(
        (cu_seqlens, sequences, total), bounds, heads
    )
    if number * _TOKENS >= joined:
        return
    values = tl.arange(0, cfg.padded[2])[None, :]
    inside = (values < cfg.value_size) & (rows >= count) & (rows < joined)
    y = tl.load(corner(joined_out, joined_out_strides, 0, joined_start + rows, head) + values, inside)
    y = output_for(tl.load(own_slot + sequence), y.to(tl.float32))
    tl.store(corner(out, out_strides, batch, start + rows - count, head) + values, y, inside)
    for target in range(targets):
        slot = tl.load(target_slots + sequence * targets + target).to(tl.int64)
        sure = tl.load(target_counts + sequence * targets + target)
        edge, end = sure // _CHUNK * _CHUNK, tl.where(target == 0, joined, sure)
        if (slot >= 0) & (number * _TOKENS >= edge):
            for i in tl.static_range(1, len(kept) // 5):
                source, exists = _tile(both, i, 0, joined_start + rows, head, cfg)
                x = tl.load(source, exists & (rows < end))
                tl.store(_tile(kept, i, slot, rows - edge, head, cfg)[0], x, exists & (rows < end))
        if (slot >= 0) & (number == 0):
            _store_counts(counts, counts_strides, slot, head, (sure - edge) | (end - sure) << 8, cfg)
            for key in range(tl.where(sure == 0, cfg.key_size, 0)):
                at = pool + slot * pool_strides[0] + head.to(tl.int64) * pool_strides[1]
                at += tl.cast(key, tl.int64) * pool_strides[2] + values.to(tl.int64) * pool_strides[3]
                tl.store(at, float("nan"), values < cfg.value_size)


def step(plan: Plan, p: Step, out: Array, state_pass: Callable[[Plan, Step, Array | None], None]) -> None:
    """`state_pass` adds the training forward on a step's pool. With snapshots, it stores only their edges."""
    if is_in_place(p):
        return state_pass(plan, p, out)
    (settings, shared, given), kept, (batch, length, heads, _) = _settings(plan, p), _kept(p), p.v.shape
    cfg, layout, snapshots = (
        _Config(**settings),
        layout_arguments(batch, length, p.cu_seqlens),
        snapshot_arguments(plan, p),
    )
    count, folds = layout["sequences"], p.deferral.fold
    if count == 0:
        return
    tokens, targets = (
        batch * length + count * cfg.rows,
        1 if p.pool.snapshot_slots is None else 1 + snapshots["snapshots"],
    )
    bounds = plan.new("bounds", (count + 1,), torch.int32)
    own, first = (plan.new(name, (count,), torch.int32) for name in ("own_slot", "first_slot"))
    tables = {
        x: None if folds else plan.new(x, (count, targets), torch.int32) for x in ("target_counts", "target_slots")
    }
    plan.launch(
        _list, 1, cfg, counts=shared["counts"], **pool_arguments(plan, p), padding_slot=p.pool.padding_slot,
        accepted=plan.dense(p.pool.accepted), **snapshots, bounds=bounds, own_slot=own, first_slot=first, **tables,
        **layout,
    )  # fmt: skip
    joined = {
        name: plan.new(name, (1, tokens, *x.shape[2:]), x.dtype if name in ("q", "k", "v") else torch.float32)
        for name, x in given.items()
    }
    programs = tile_ids(1, tokens, bounds, _TOKENS.value) * heads
    inputs = {"kept": _flat(kept), "both": _flat(joined)}
    plan.launch(
        _gather, programs, cfg, given=_flat(given), **inputs, bounds=bounds, first_slot=first, heads=heads, **layout
    )
    packed = fields.replace(p, **joined, cu_seqlens=bounds, accepted=None, padding_slot=-1)
    if folds:
        deferred.read_states(plan, p, out)
        return state_pass(plan, fields.replace(packed, state=out, slots=None), None)
    stores = {"snapshot_counts": tables["target_counts"], "snapshot_slots": tables["target_slots"]}
    joined_out = plan.new("joined_out", joined["v"].shape, p.v.dtype)
    state_pass(plan, fields.replace(packed, slots=own, initial_slots=first, **stores), joined_out)
    plan.launch(
        _scatter, programs, cfg, **inputs, joined_out=joined_out, out=out, **shared, pool=p.pool.state,
        bounds=bounds, own_slot=own, **tables, targets=targets, **layout,
    )  # fmt: skip
