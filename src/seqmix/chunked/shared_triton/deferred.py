"""Decoding on deferred states, which `seqmix.chunked.pending` describes. With G the running log decay, and w_j and
e_j what a waiting token j writes:

    x S_now = (x 2^G) S + sum_j (x 2^(G - G_j) . k_j) w_j e_j        for x = k and x = q

So a token reads the state and does not write it. All arithmetic is in float32.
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
_FOLDED = tl.constexpr(4)  # rows whose loads are in flight together
# `scripts/fit recurrence-deferred` fits these on an H100: a program's elements of a state and its warps, where the
# states fill the GPU and where they do not.
_TILE, _SMALL_TILE = (8192, 4), (2048, 4)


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
    value_block: int
    gate: str
    formula: str
    is_delta: bool
    normalize: bool
    eviction: str
    warps: int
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
def _store_counts(at: tl.tensor, word: tl.tensor, block: tl.tensor, cfg: tl.constexpr) -> None:
    part = block * (cfg.value_block // _COUNTED_VALUES) + tl.arange(0, cfg.value_block // _COUNTED_VALUES)
    tl.store(at + part, word, part * _COUNTED_VALUES < cfg.value_size)


@triton.jit
def _ring(arrays: tl.tuple, slot: tl.tensor, head: tl.tensor, group: tl.tensor) -> _Ring:
    g, g_strides, beta, beta_strides, v, v_strides, k, k_strides = arrays
    return _Ring(
        corner(g, g_strides, slot, 0, head), corner(beta, beta_strides, slot, 0, head),
        corner(v, v_strides, slot, 0, head), corner(k, k_strides, slot, 0, head // group),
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
def _waiting(
    ring: _Ring, row: tl.tensor, exists: tl.tensor, now: tl.tensor, channels: tl.tuple, cfg: tl.constexpr
) -> tl.tuple:
    """Rows' keys, weights and values, with their decays until the running log decay is `now`."""
    keys, values = channels
    k, v = _load_rows(ring.k, row, exists, keys, cfg.key_size), _load_rows(ring.v, row, exists, values, cfg.value_size)
    weight, decay = tl.load(ring.beta + row, exists, other=0.0), tl.exp2(now - _running(ring, row, exists, keys, cfg))
    if cfg.gate == "channel":
        k *= decay
    else:
        weight *= decay
    return k, weight, v


@triton.jit
def _fold(
    state: tl.tensor, ring: _Ring, start: tl.tensor, count: tl.tensor, channels: tl.tuple, cfg: tl.constexpr
) -> tl.tensor:
    now = _running(ring, (start + count - 1) % cfg.rows, count > 0, channels[0], cfg)
    state *= tl.exp2(now)
    for first in range(0, count, _FOLDED):
        for i in tl.static_range(_FOLDED):
            k, weight, v = _waiting(ring, (start + first + i) % cfg.rows, first + i < count, now, channels, cfg)
            state += tl.reshape(v * weight, [cfg.value_block, 1]) * k
    return state


@triton.jit
def _assign(heads: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence, head and block of values, and its key and value channels."""
    blocks, program = tl.cdiv(cfg.value_size, cfg.value_block), tl.program_id(0)
    channels = tl.arange(0, cfg.keys), program % blocks * cfg.value_block + tl.arange(0, cfg.value_block)
    return program // blocks // heads, program // blocks % heads, program % blocks, channels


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
    sequence, head, block, channels = _assign(heads, cfg)
    keys, values = channels
    batch, first_token, length = span((cu_seqlens, sequences, total), sequence)
    if accepted is None:
        if length > cfg.drafted:
            return
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    state = load_state(pool, pool_strides, first, head, values, cfg, cfg.eviction)
    part = block * (cfg.value_block // _COUNTED_VALUES)
    at = counts_at(counts, counts_strides, first, head) + part
    start, count, is_valid = read_counts(at, first >= 0, accepted, sequence, length, cfg)
    if padding_slot is not None:
        read, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
        if read != first:
            state, count, is_valid = tl.zeros_like(state), count * 0, length <= cfg.drafted
        first = read
    own = tl.where(is_valid | (own < 0), own, REFUSED)
    tl.debug_barrier()  # every thread has read the slot before any overwrites it
    if (own >= 0) & ((first != own) | (count + length > cfg.rows - cfg.drafted)):
        state = _fold(state, _ring(arrays, first, head, group), start, count, channels, cfg)
        store_state(pool, pool_strides, own, head, values, state, cfg)
        start, count = tl.where(first == own, (start + count) % cfg.rows, 0), count * 0
    if own >= 0:
        drafts = 0 if accepted is None else length - 1
        word = (count + length - drafts) | drafts << 8 | start << 16
        _store_counts(counts_at(counts, counts_strides, own, head), word, block, cfg)

    ring, earlier = _ring(arrays, own, head, group), tl.arange(0, cfg.rows)[:, None]
    for token in range(first_token, first_token + length):
        query = load_key(corner(q, q_strides, batch, token, head // group), keys, cfg)
        key = load_key(corner(k, k_strides, batch, token, head // group), keys, cfg)
        value = tl.load(corner(v, v_strides, batch, token, head) + values, values < cfg.value_size, other=0.0)
        strength, _ = gates.load_beta(gate_inputs, (batch, token, head, 1), cfg)
        now = _running(ring, (start + count - 1) % cfg.rows, (count > 0) & (own >= 0), keys, cfg)
        if cfg.gate == "channel":
            now += gates.load_gates(gate_inputs, (batch, token, head, 1), keys, cfg)[0]
        elif cfg.gate == "head":
            now += tl.sum(gates.load_gates(gate_inputs, (batch, token, head, 1), keys, cfg)[0])
        rows = (start + earlier) % cfg.rows
        old_keys, weights, old_values = _waiting(ring, rows, (earlier < count) & (own >= 0), now, channels, cfg)
        decay, key_norm, written = tl.exp2(now), norm_of(key, cfg), value.to(tl.float32)
        if cfg.is_delta:
            written -= _read(key, state, decay, old_keys, weights, old_values) * key_norm
        weight = tl.sum(strength) * key_norm
        o = _read(query, state, decay, old_keys, weights, old_values) + tl.sum(query * key) * weight * written
        o *= norm_of(query, cfg) * scale
        if skip is not None:
            o += value * gates.load_skip(skip, skip_strides, head, values, cfg)
        position = (batch * total + token) * heads + head
        tl.store(out + position * cfg.value_size + values, output_for(own, o), values < cfg.value_size)

        row = (start + count) % cfg.rows
        if own >= 0:
            tl.store(ring.v + row * cfg.value_size + values, written, values < cfg.value_size)
            if (block == 0) | (length > 1):  # a program that reads them again writes its own, with the same bits
                tl.store(ring.beta + row, weight)
                if cfg.gate == "channel":
                    tl.store(ring.log_decay + row * cfg.key_size + keys[None, :], now, keys[None, :] < cfg.key_size)
                else:
                    tl.store(ring.log_decay + row, now)
                if (head % group == 0) | (length > 1):
                    tl.store(ring.k + row * cfg.key_size + keys, key, keys < cfg.key_size)
        count += 1
        tl.debug_barrier()


@triton.jit
def _read(
    x: tl.tensor, state: tl.tensor, decay: tl.tensor, keys: tl.tensor, weights: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """What the state and the waiting rows give for a query or key."""
    scores = weights * tl.sum(keys * x[None, :], 1, keep_dims=True)
    return tl.sum(state * (x[None, :] * decay), 1) + tl.sum(values * scores, 0)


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
    sequence, head, block, channels = _assign(heads, cfg)
    _, _, length = span((cu_seqlens, sequences, total), sequence)
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    if padding_slot is not None:
        first, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
    if snapshot_slots is None:
        own = tl.where(length > cfg.drafted, own, PADDING)
    at = counts_at(counts, counts_strides, first, head) + block * (cfg.value_block // _COUNTED_VALUES)
    start, count, is_valid = read_counts(at, (first >= 0) & (own >= 0), None, sequence, length, cfg)
    own = tl.where(is_valid, own, REFUSED)
    tl.debug_barrier()
    if count > 0:
        state = load_state(pool, pool_strides, first, head, channels[1], cfg)
        state = _fold(state, _ring(arrays, first, head, group), start, count, channels, cfg)
        tl.debug_barrier()
        store_state(pool, pool_strides, own, head, channels[1], state, cfg)
    if own >= 0:
        _store_counts(counts_at(counts, counts_strides, own, head), 0, block, cfg)
        if snapshot_slots is not None:
            for number in range(snapshots):
                slot = slot_at(snapshot_slots, sequence.to(tl.int64) * snapshots + number, pool_size)
                if slot >= 0:
                    _store_counts(counts_at(counts, counts_strides, slot, head), 0, block, cfg)
    if (head == 0) & (block == 0):
        tl.store(plain_slots + sequence, tl.where(own == REFUSED, pool_size, own))
        tl.store(plain_initial_slots + sequence, tl.where(count > 0, own, first))


@kernel("seqmix_chunked_read_states", "pool_size", "padding_slot", "heads", "group")
def _read_states(
    pool: tl.tensor, pool_strides: tl.tuple, counts: tl.tensor, counts_strides: tl.tuple, arrays: tl.tuple,
    slots: tl.tensor, pool_size: tl.tensor, padding_slot: tl.tensor, accepted: tl.tensor, out: tl.tensor,
    out_strides: tl.tuple, heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """With the waiting rows folded in, unless the slots are deterministic."""
    sequence, head, _, channels = _assign(heads, cfg)
    _, own = own_slots((slots, None, pool_size), sequence, 1)
    own = tl.where(own == padding_slot, PADDING, own)
    start, count, is_valid = read_counts(
        counts_at(counts, counts_strides, own, head), own >= 0, accepted, sequence, 0, cfg
    )
    state = load_state(pool, pool_strides, own, head, channels[1], cfg)
    if not cfg.deterministic:
        state = _fold(state, _ring(arrays, own, head, group), start, count, channels, cfg)
    state = output_for(tl.where(is_valid | (own < 0), own, REFUSED), state)
    store_state(out, out_strides, sequence.to(tl.int64), head, channels[1], state, cfg)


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
    elements, warps = _TILE if count * heads * (keys * values) >= 4 * plan.gpu.processors * _TILE[0] else _SMALL_TILE
    cfg = _Config(
        **sizes, keys=keys, value_block=min(max(elements // keys, 16), values), **gate_kind(p.rule)._asdict(),
        is_delta=p.rule.is_delta, normalize=p.rule.normalize_qk, eviction=decoding.eviction(p), warps=warps,
    )  # fmt: skip
    arrays = tuple(part for name in _Ring._fields for part in (views[name], views[name].stride()))
    shared = {"pool": p.pool.state, "counts": views["counts"], "arrays": arrays, "heads": heads}
    return count * heads * ceil_div(cfg.value_size, cfg.value_block), cfg, shared | {"group": heads // p.q.shape[2]}
