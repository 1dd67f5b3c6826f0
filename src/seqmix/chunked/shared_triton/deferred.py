"""Decoding on deferred states, which `seqmix.chunked.pending` describes. With G the running log decay, and w_j and
e_j what a waiting token j writes:

    x S_now = (x 2^G) S + sum_j (x 2^(G - G_j) . k_j) w_j e_j        for x = k and x = q

So a token reads the state and does not write it. That is in float32, with no tensor cores.

A program is one warp, so that its sums need no barrier. It finds the scores of the waiting tokens once, and then goes
through its value channels 16 at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.chunked import pending
from seqmix.chunked.problem import Step, gate_kind
from seqmix.chunked.shared_triton import decoding, gates
from seqmix.chunked.shared_triton.decoding import load_key, norm_of
from seqmix.chunked.shared_triton.states import load_state, store_state
from seqmix.chunked.shared_triton.tiles import corner
from seqmix.runtime import fields
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.runtime.triton.rows import readable
from seqmix.runtime.triton.sequences import layout_arguments, span
from seqmix.runtime.triton.slots import (
    PADDING,
    REFUSED,
    output_for,
    own_check_arguments,
    own_slots,
    pool_arguments,
    slot_at,
    snapshot_arguments,
    unless_shared,
)

_CHUNK, _COUNTED_VALUES = tl.constexpr(pending.CHUNK), tl.constexpr(pending.COUNTED_VALUES)
_LANE_KEYS = tl.constexpr(32)  # that lie across a warp. Each thread sums more keys by itself, which spares shuffles.
# `scripts/fit recurrence-deferred` fits these on an H100: a program's most value channels, the programs for each
# processor below which it takes fewer, and its registers.
_MOST_VALUES, _LEAST_PROGRAMS, _REGISTERS = 64, 32, 168


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What kernels on a slot's pending bytes are compiled for."""

    key_size: int
    value_size: int
    rows: int
    drafted: int
    deterministic: bool

    @staticmethod
    def of(p: Step) -> Arguments:
        layout = p.pending_layout
        return {name: int(getattr(layout, name)) for name in Sizes.__dataclass_fields__}


@dataclass(frozen=True, kw_only=True)
class _Config(Sizes):
    keys: int
    values: int  # of a program
    value_block: int = pending.COUNTED_VALUES
    gate: str
    formula: str
    is_delta: bool
    normalize: bool
    eviction: str
    dtype: tl.dtype  # of a fold's operands
    precision: str
    registers: int | None
    warps: int = 1
    chunk: int = 1
    stages: int = 1


class _Ring(NamedTuple):
    """One head's arrays, in one slot."""

    log_decay: tl.tensor
    beta: tl.tensor
    v: tl.tensor
    k: tl.tensor


@triton.jit
def counts_at(counts: tl.tensor, strides: tl.tuple, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return counts + slot * strides[0] + head * strides[2]


@triton.jit
def read_counts(
    at: tl.tensor, exists: tl.tensor, accepted: tl.tensor, sequence: tl.tensor, length: tl.tensor, cfg: tl.constexpr
) -> tl.tuple:
    """The row at which the waiting tokens start, how many count, and whether the slot and the drafts are valid."""
    word = tl.load(at, exists, other=0)
    sure, drafts, start = word & 255, word >> 8 & 255, word >> 16
    if cfg.deterministic:
        is_valid = (start == 0) & (sure < _CHUNK)
    else:
        is_valid = (start >= 0) & (start < cfg.rows) & (sure + drafts <= cfg.rows - cfg.drafted)
    is_valid &= drafts < cfg.drafted
    if accepted is not None:
        kept = tl.load(accepted + sequence) - 1
        is_valid &= (kept >= 0) & (kept <= tl.where(exists, drafts, cfg.drafted - 1)) & (length <= cfg.drafted)
        sure += tl.where(exists, kept, 0).to(tl.int32)
    return tl.where(is_valid, start, 0), tl.where(is_valid, sure, 0), is_valid


@triton.jit
def _store_counts(at: tl.tensor, word: tl.tensor, first_value: tl.tensor, cfg: tl.constexpr) -> None:
    part = first_value // _COUNTED_VALUES + tl.arange(0, cfg.values // _COUNTED_VALUES)
    tl.store(at + part, word, part * _COUNTED_VALUES < cfg.value_size)


@triton.jit
def _ring(arrays: tl.tuple, slot: tl.tensor, head: tl.tensor, group: tl.tensor) -> _Ring:
    """`arrays` has each one's address, and its strides of slots and of heads."""
    head = head.to(tl.int64)
    return _Ring(
        arrays[0] + slot * arrays[1] + head * arrays[2], arrays[3] + slot * arrays[4] + head * arrays[5],
        arrays[6] + slot * arrays[7] + head * arrays[8], arrays[9] + slot * arrays[10] + head // group * arrays[11],
    )  # fmt: skip


@triton.jit
def _load_rows(x: tl.tensor, row: tl.tensor, exists: tl.tensor, channels: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """For one row or a column of them."""
    return tl.load(x + row * size + channels[None, :], exists & (channels[None, :] < size), other=0.0).to(tl.float32)


@triton.jit
def _running(ring: _Ring, row: tl.tensor, exists: tl.tensor, keys: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.gate == "channel":
        running = _load_rows(ring.log_decay, row, exists, keys, cfg.key_size)
    else:
        running = tl.load(ring.log_decay + row, exists, other=0.0)
    return running


@triton.jit
def _waiting_keys(ring: _Ring, rows: tl.tensor, exists: tl.tensor, now: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """A column of rows' keys and weights, with their decays until the running log decay is `now`."""
    keys = tl.arange(0, cfg.keys)
    k, weights = _load_rows(ring.k, rows, exists, keys, cfg.key_size), tl.load(ring.beta + rows, exists, other=0.0)
    decay = tl.exp2(now - _running(ring, rows, exists, keys, cfg))
    if cfg.gate == "channel":
        k *= decay
    else:
        weights *= decay
    return k, weights


@triton.jit
def _fold(
    pool: tl.tensor, pool_strides: tl.tuple, slot: tl.tensor, out: tl.tensor, out_strides: tl.tuple, target: tl.tensor,
    ring: _Ring, start: tl.tensor, count: tl.tensor, head: tl.tensor,
    first_value: tl.tensor, factor: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the state of `slot` with its waiting rows, times `factor`, to the slot `target` of `out`."""
    earlier, keys = tl.arange(0, cfg.rows)[:, None], tl.arange(0, cfg.keys)
    now, rows = _running(ring, (start + count - 1) % cfg.rows, count > 0, keys, cfg), (start + earlier) % cfg.rows
    k, weights = _waiting_keys(ring, rows, earlier < count, now, cfg)
    k = k.to(cfg.dtype)
    for first in range(first_value, tl.minimum(first_value + cfg.values, cfg.value_size), cfg.value_block):
        values = tl.multiple_of(first, cfg.value_block) + tl.arange(0, cfg.value_block)
        state = load_state(pool, pool_strides, slot, head, values, cfg) * tl.exp2(now)
        written = tl.trans(_load_rows(ring.v, rows, earlier < count, values, cfg.value_size) * weights)
        high = written.to(cfg.dtype)
        state = tl.dot(high, k, state, input_precision=cfg.precision)
        if cfg.dtype == tl.bfloat16:
            state = tl.dot((written - high).to(cfg.dtype), k, state)
        store_state(out, out_strides, target, head, values, state * factor, cfg)


@triton.jit
def _assign(heads: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and first value channel."""
    blocks, program = tl.cdiv(cfg.value_size, cfg.values), tl.program_id(0)
    return program // blocks // heads, program // blocks % heads, program % blocks * cfg.values


@triton.jit
def _in_lanes(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    across: tl.constexpr = min(cfg.keys, _LANE_KEYS)
    return tl.reshape(x, [1, cfg.keys // across, across])


@triton.jit
def _read(x: tl.tensor, state: tl.tensor, scores: tl.tensor, old_values: tl.tensor) -> tl.tensor:
    """What the state and the waiting rows give for a query or key."""
    return tl.sum(tl.sum(state * x, 1), 1) + tl.sum(old_values * scores, 0)


@kernel("seqmix_chunked_deferred_step", "pool_size", "padding_slot", "sequences", "total", "heads", "group")
def _advance(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    gate_inputs: gates.Inputs, skip: tl.tensor, skip_strides: tl.tuple, scale: tl.tensor, out: tl.tensor,
    pool: tl.tensor, pool_strides: tl.tuple, counts: tl.tensor, counts_strides: tl.tuple, arrays: tl.tuple,
    slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, padding_slot: tl.tensor, accepted: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the sequences of a few tokens, and all that have drafts."""
    sequence, head, first_value = _assign(heads, cfg)
    batch, first_token, length = span((cu_seqlens, sequences, total), sequence)
    if accepted is None:
        if length > cfg.drafted:
            return
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    if padding_slot is not None:
        first, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
    at = counts_at(counts, counts_strides, first, head) + first_value // _COUNTED_VALUES
    start, count, is_valid = read_counts(at, first >= 0, accepted, sequence, length, cfg)
    own = tl.where(is_valid | (own < 0), own, REFUSED)
    if (own >= 0) & ((first != own) | (count + length > cfg.rows - cfg.drafted)):
        ring = _ring(arrays, first, head, group)
        _fold(pool, pool_strides, first, pool, pool_strides, own, ring, start, count, head, first_value, 1.0, cfg)
        start, count = tl.where(first == own, (start + count) % cfg.rows, 0), count * 0
    tl.debug_barrier()
    if own >= 0:
        drafts = 0 if accepted is None else length - 1
        word = (count + length - drafts) | drafts << 8 | start << 16
        _store_counts(counts_at(counts, counts_strides, own, head), word, first_value, cfg)

    ring, earlier, keys = _ring(arrays, own, head, group), tl.arange(0, cfg.rows)[:, None], tl.arange(0, cfg.keys)
    across: tl.constexpr = min(cfg.keys, _LANE_KEYS)
    state_keys = tl.arange(0, cfg.keys // across)[None, :, None] * across + tl.arange(0, across)[None, None, :]
    pool += own * pool_strides[0] + head.to(tl.int64) * pool_strides[1]
    for token in range(first_token, first_token + length):
        query = load_key(corner(q, q_strides, batch, token, head // group), keys, cfg)
        key = load_key(corner(k, k_strides, batch, token, head // group), keys, cfg)
        strength, _ = gates.load_beta(gate_inputs, (batch, token, head, 1), cfg)
        row, rows, waits = (start + count) % cfg.rows, (start + earlier) % cfg.rows, (earlier < count) & (own >= 0)
        now = _running(ring, (start + count - 1) % cfg.rows, (count > 0) & (own >= 0), keys, cfg)
        if cfg.gate == "channel":
            now += gates.load_gates(gate_inputs, (batch, token, head, 1), keys, cfg)[0]
        elif cfg.gate == "head":
            now += tl.sum(gates.load_gates(gate_inputs, (batch, token, head, 1), keys, cfg)[0])
        old_keys, weights = _waiting_keys(ring, rows, waits, now, cfg)
        query_scores = weights * tl.sum(old_keys * query[None, :], 1, keep_dims=True)
        key_scores = weights * tl.sum(old_keys * key[None, :], 1, keep_dims=True)
        decay, key_norm, query_norm = tl.exp2(now), norm_of(key, cfg), norm_of(query, cfg) * scale
        weight = tl.sum(strength) * key_norm
        own_score = tl.sum(query * key) * weight
        if (own >= 0) & ((first_value == 0) | (length > 1)):  # a program that reads them again writes the same bits
            tl.store(ring.beta + row, weight)
            if cfg.gate == "channel":
                tl.store(ring.log_decay + row * cfg.key_size + keys[None, :], now, keys[None, :] < cfg.key_size)
            else:
                tl.store(ring.log_decay + row, now)
            if (head % group == 0) | (length > 1):
                tl.store(ring.k + row * cfg.key_size + keys, key, keys < cfg.key_size)
        decayed_query, decayed_key = _in_lanes(query[None, :] * decay, cfg), _in_lanes(key[None, :] * decay, cfg)

        for first_of_block in range(first_value, tl.minimum(first_value + cfg.values, cfg.value_size), cfg.value_block):
            values = tl.multiple_of(first_of_block, cfg.value_block) + tl.arange(0, cfg.value_block)
            exists = values < cfg.value_size
            within = values[:, None, None].to(tl.int64) * pool_strides[3] + state_keys.to(tl.int64) * pool_strides[2]
            inside = exists[:, None, None] & (state_keys < cfg.key_size) & (own >= 0)
            state = tl.load(pool + within, inside, other=0.0, eviction_policy=cfg.eviction).to(tl.float32)
            old_values = _load_rows(ring.v, rows, waits, values, cfg.value_size)
            value = tl.load(corner(v, v_strides, batch, token, head) + values, exists, other=0.0).to(tl.float32)
            skipped = 0.0 if skip is None else value * gates.load_skip(skip, skip_strides, head, values, cfg)
            if cfg.is_delta:
                value -= _read(decayed_key, state, key_scores, old_values) * key_norm
            o = (_read(decayed_query, state, query_scores, old_values) + own_score * value) * query_norm + skipped
            position = (batch * total + token) * heads + head
            tl.store(out + position * cfg.value_size + values, output_for(own, o), exists)
            tl.store(ring.v + row * cfg.value_size + values, value, exists & (own >= 0))
        count += 1
        tl.debug_barrier()


@kernel(
    "seqmix_chunked_fold_for_prefill", "pool_size", "padding_slot", "snapshots", "sequences", "total", "heads", "group"
)
def _fold_for_prefill(
    pool: tl.tensor, pool_strides: tl.tuple, counts: tl.tensor, counts_strides: tl.tuple, arrays: tl.tuple,
    slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, padding_slot: tl.tensor,
    snapshot_slots: tl.tensor, snapshots: tl.tensor, plain_slots: tl.tensor, plain_initial_slots: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, group: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    """Makes plain the slots of the sequences that `_advance` leaves, and lists them for a plain step."""
    sequence, head, first_value = _assign(heads, cfg)
    _, _, length = span((cu_seqlens, sequences, total), sequence)
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    if padding_slot is not None:
        first, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
    if snapshot_slots is None:
        own = tl.where(length > cfg.drafted, own, PADDING)
    at = counts_at(counts, counts_strides, first, head) + first_value // _COUNTED_VALUES
    start, count, is_valid = read_counts(at, (first >= 0) & (own >= 0), None, sequence, length, cfg)
    own = tl.where(is_valid, own, REFUSED)
    if count > 0:
        ring = _ring(arrays, first, head, group)
        _fold(pool, pool_strides, first, pool, pool_strides, own, ring, start, count, head, first_value, 1.0, cfg)
    tl.debug_barrier()
    if own >= 0:
        _store_counts(counts_at(counts, counts_strides, own, head), 0, first_value, cfg)
        if snapshot_slots is not None:
            for number in range(snapshots):
                slot = slot_at(snapshot_slots, sequence.to(tl.int64) * snapshots + number, pool_size)
                if slot >= 0:
                    _store_counts(counts_at(counts, counts_strides, slot, head), 0, first_value, cfg)
    if (head == 0) & (first_value == 0):
        tl.store(plain_slots + sequence, tl.where(own == REFUSED, pool_size, own))
        tl.store(plain_initial_slots + sequence, tl.where(count > 0, own, first))


@kernel("seqmix_chunked_read_states", "pool_size", "padding_slot", "heads", "group")
def _read_states(
    pool: tl.tensor, pool_strides: tl.tuple, counts: tl.tensor, counts_strides: tl.tuple, arrays: tl.tuple,
    slots: tl.tensor, pool_size: tl.tensor, padding_slot: tl.tensor, accepted: tl.tensor, out: tl.tensor,
    out_strides: tl.tuple, heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """With the waiting rows folded in, unless the slots are deterministic."""
    sequence, head, first_value = _assign(heads, cfg)
    _, own = own_slots((slots, None, pool_size), sequence, 1)
    own = tl.where(own == padding_slot, PADDING, own)
    start, count, is_valid = read_counts(
        counts_at(counts, counts_strides, own, head), own >= 0, accepted, sequence, 0, cfg
    )
    factor, ring = output_for(tl.where(is_valid | (own < 0), own, REFUSED), 1.0), _ring(arrays, own, head, group)
    target, count = sequence.to(tl.int64), count * 0 if cfg.deterministic else count
    _fold(pool, pool_strides, own, out, out_strides, target, ring, start, count, head, first_value, factor, cfg)


def step(plan: Plan, p: Step, out: Array, plain_step: Callable[[Plan, Step, Array], None]) -> None:
    """Longer sequences are folded, and then go to `plain_step`."""
    if p.deferral.fold:
        return read_states(plan, p, out)
    (batch, length, _, _), (programs, cfg, shared) = p.v.shape, _launch_settings(plan, p)
    shared |= layout_arguments(batch, length, p.cu_seqlens) | pool_arguments(plan, p) | own_check_arguments(p)
    snapshots = snapshot_arguments(plan, p)
    if p.pool.accepted is None and (length > cfg.drafted or p.pool.snapshot_slots is not None):
        plain = {name: plan.new(name, (shared["sequences"],), torch.int32) for name in ("slots", "initial_slots")}
        plan.launch(
            _fold_for_prefill, programs, cfg, **shared, snapshot_slots=snapshots["snapshot_slots"],
            snapshots=snapshots["snapshots"], plain_slots=plain["slots"], plain_initial_slots=plain["initial_slots"],
        )  # fmt: skip
        plain_step(plan, fields.replace(p, **plain, pending=None, padding_slot=-1), out)
        if p.cu_seqlens is None or p.pool.snapshot_slots is not None:
            return
    plan.launch(
        _advance, programs, cfg, q=readable(plan, p.q), k=readable(plan, p.k), v=readable(plan, p.v), out=out,
        gate_inputs=gates.inputs_of(plan, p), skip=gates.skip_argument(p), scale=p.query_scale, **shared,
        accepted=plan.dense(p.pool.accepted),
    )  # fmt: skip


def read_states(plan: Plan, p: Step, out: Array) -> None:
    programs, cfg, shared = _launch_settings(plan, p)
    plan.launch(
        _read_states, programs, cfg, **shared, slots=plan.dense(p.pool.slots), pool_size=p.pool.state.shape[0],
        padding_slot=p.pool.padding_slot, accepted=plan.dense(p.pool.accepted), out=out,
    )  # fmt: skip


def _launch_settings(plan: Plan, p: Step) -> tuple[int, _Config, Arguments]:
    """The programs, the configuration and the arguments that all three kernels have."""
    assert p.deferral.pending is not None
    sizes, (count, heads, *_), views = Sizes.of(p), p.state_shape, p.pending_layout.views(p.deferral.pending)
    keys, values = power_of_two(sizes["key_size"], 16), power_of_two(sizes["value_size"], 16)
    values, wanted = min(values, _MOST_VALUES), _LEAST_PROGRAMS * plan.gpu.processors
    while values > pending.COUNTED_VALUES and count * heads * ceil_div(sizes["value_size"], values) < wanted:
        values //= 2
    is_narrow = p.q.dtype == torch.bfloat16
    sizes["rows"] = 16 if p.exact else sizes["rows"]  # a deterministic slot's are not read here
    cfg = _Config(
        **sizes, keys=keys, values=values, **gate_kind(p.rule)._asdict(), is_delta=p.rule.is_delta,
        normalize=p.rule.normalize_qk, eviction=decoding.eviction(p), dtype=tl.bfloat16 if is_narrow else tl.float32,
        precision="tf32x3" if plan.gpu.vendor == "cuda" and not is_narrow else "ieee",
        registers=_REGISTERS if plan.gpu.vendor == "cuda" and keys * sizes["rows"] <= 2048 and is_narrow else None,
    )  # fmt: skip
    arrays = tuple(part for name in _Ring._fields for part in (views[name], *views[name].stride()[:3:2]))
    shared = {"pool": p.pool.state, "counts": views["counts"], "arrays": arrays, "heads": heads}
    return count * heads * ceil_div(cfg.value_size, values), cfg, shared | {"group": heads // p.q.shape[2]}
