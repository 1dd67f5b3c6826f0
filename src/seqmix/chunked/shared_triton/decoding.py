"""The recurrence for decoding: the definition itself, a token at a time, on a block of a state held in registers.

It is bound by reading and writing the state once. All arithmetic is in float32, with no tensor cores.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.chunked.geometry import NORM_EPSILON
from seqmix.chunked.problem import Step, gate_kind
from seqmix.chunked.shared_triton import gates
from seqmix.chunked.shared_triton.tiles import corner
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.runtime.triton.rows import readable
from seqmix.runtime.triton.sequences import layout_arguments, span
from seqmix.runtime.triton.slots import (
    output_for,
    own_check_arguments,
    own_slots,
    pool_arguments,
    snapshot_arguments,
    snapshot_at,
    store_slot,
    unless_shared,
)

EPSILON = tl.constexpr(NORM_EPSILON)
# `scripts/fit recurrence-steps` fits these on an H100.
# A program's bytes of a state, and its warps. Where keys are neighbours in memory, one warp takes a few whole rows, and
# its sums need no shared memory.
_ROWS, _BLOCK = (4096, 1), (16384, 8)
_CACHED_BYTES = 40 << 20  # more states than this go faster if the L2 cache does not try to keep them


@dataclass(frozen=True, kw_only=True)
class _Config:
    key_size: int
    value_size: int
    keys: int
    value_block: int
    gate: str
    formula: str
    is_delta: bool
    normalize: bool
    eviction: str
    prefilled: int  # the chunk of the prefill that this finishes, or 0 for a whole step
    takes_decodes: bool  # which that prefill has skipped
    warps: int
    chunk: int = 1
    stages: int = 1


@triton.jit
def load_key(at: tl.tensor, keys: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.load(at + keys, keys < cfg.key_size, other=0.0).to(tl.float32)


@triton.jit
def norm_of(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 0) + EPSILON) if cfg.normalize else 1.0


@kernel("seqmix_chunked_step", "padding_slot", "pool_size", "snapshots", "sequences", "total", "heads", "group")
def _advance(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    gate_inputs: gates.Inputs,
    skip: tl.tensor, skip_strides: tl.tuple, scale: tl.tensor, pool: tl.tensor, pool_strides: tl.tuple, out: tl.tensor,
    slots: tl.tensor, initial_slots: tl.tensor, pool_size: tl.tensor, token_slots: tl.tensor, padding_slot: tl.tensor,
    snapshot_counts: tl.tensor, snapshot_slots: tl.tensor, snapshots: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor,
    heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """After a prefill, each sequence's first programs overwrite its output if it has no slot, or take its one
    token. The next take each of its snapshots from the edge of a chunk to its count."""
    layout, blocks, program = (cu_seqlens, sequences, total), tl.cdiv(cfg.value_size, cfg.value_block), tl.program_id(0)
    state_pass, head = program // blocks // heads, program // blocks % heads
    sequence = state_pass % sequences if cfg.prefilled else state_pass
    batch, start, length = span(layout, sequence)
    first, own = own_slots((slots, initial_slots, pool_size), sequence, length)
    if padding_slot is not None:
        first, own = unless_shared((slots, initial_slots, pool_size), sequences, first, own, padding_slot)
    is_bad_snapshot = tl.zeros([], tl.int1)
    if cfg.prefilled:
        is_whole = (own < 0) | ((length == 1) & cfg.takes_decodes)
        first, end = tl.where(is_whole, first, -1), tl.where(is_whole, length, 0)
        if snapshot_counts is not None:
            if state_pass >= sequences:
                taken = snapshot_counts, snapshot_slots, snapshots
                count, own = snapshot_at(taken, sequence, state_pass // sequences - 1, own, length, pool_size)
                first, end, is_bad_snapshot = own, count % cfg.prefilled, (own >= 0) & (count == 0)
                start += count - end
                end += is_bad_snapshot.to(tl.int32)  # one token, so that it is stored
        if end == 0:
            return
        length = end

    keys, values = tl.arange(0, cfg.keys), program % blocks * cfg.value_block + tl.arange(0, cfg.value_block)
    inside = (keys[:, None] < cfg.key_size) & (values[None, :] < cfg.value_size)
    pool += head.to(tl.int64) * pool_strides[1]
    pool += keys[:, None].to(tl.int64) * pool_strides[2] + values[None, :].to(tl.int64) * pool_strides[3]
    stored = tl.where(first >= 0, inside, False)
    state = tl.load(pool + first * pool_strides[0], stored, other=0.0, eviction_policy=cfg.eviction).to(tl.float32)
    if snapshot_counts is not None:
        state = tl.where(is_bad_snapshot, float("nan"), state)
    for token in range(start, start + length):
        # Every load comes before the first sum, whose barriers would make them wait for one another.
        query = load_key(corner(q, q_strides, batch, token, head // group), keys, cfg)
        key = load_key(corner(k, k_strides, batch, token, head // group), keys, cfg)
        value = tl.load(corner(v, v_strides, batch, token, head) + values, values < cfg.value_size, other=0.0)
        strength, _ = gates.load_beta(gate_inputs, (batch, token, head, 1), cfg)
        if skip is not None:
            skipped = value * gates.load_skip(skip, skip_strides, head, values, cfg)
        if cfg.gate != "none":
            g, _, _ = gates.load_gates(gate_inputs, (batch, token, head, 1), keys, cfg)
            state *= tl.exp2(tl.reshape(g, g.numel))[:, None]
        position, key_norm, written = batch * total + token, norm_of(key, cfg), value.to(tl.float32)
        target = store_slot(token_slots, own, position, token == start + length - 1, pool_size)
        if cfg.is_delta:
            written -= tl.sum(state * key[:, None], 0) * key_norm
        state += key[:, None] * (strength * key_norm * written)[None, :]
        if target >= 0:
            tl.store(pool + target * pool_strides[0], state, inside, eviction_policy=cfg.eviction)
        o = tl.sum(state * query[:, None], 0) * (norm_of(query, cfg) * scale)
        if skip is not None:
            o += skipped
        wanted = values < (cfg.value_size if snapshot_counts is None else tl.where(own < 0, cfg.value_size, 0))
        tl.store(out + (position * heads + head) * cfg.value_size + values, output_for(own, o), wanted)


def step(plan: Plan, p: Step, out: Array) -> None:
    _launch(plan, p, out, 0)


def finish_prefill(plan: Plan, p: Step, out: Array, chunk: int) -> None:
    """What the state passes over chunks leave undone."""
    if p.pool.slots is not None or p.pool.snapshot_counts is not None or p.skips_decodes:
        _launch(plan, p, out, chunk)


def eviction(p: Step) -> str:
    """The policy with which a step's states pass through the L2 cache."""
    count, heads, key_size, value_size = p.state_shape
    size = int(key_size) * int(value_size) * min(p.pool.state.element_size(), 4)
    return "evict_first" if count * heads * size > _CACHED_BYTES else ""


def _launch(plan: Plan, p: Step, out: Array, prefilled: int) -> None:
    (batch, length, heads, _), key_size, value_size = p.v.shape, int(p.q.shape[3]), int(p.v.shape[3])
    layout, snapshots = layout_arguments(batch, length, p.cu_seqlens), snapshot_arguments(plan, p)
    keys, width = power_of_two(key_size, 16), min(p.pool.state.element_size(), 4)
    tile_bytes, warps = _ROWS if p.pool.state.stride()[2] == 1 and not prefilled else _BLOCK
    cfg = _Config(
        key_size=key_size, value_size=value_size, keys=keys,
        value_block=min(tile_bytes // width // keys, power_of_two(value_size, 16)), **gate_kind(p.rule)._asdict(),
        is_delta=p.rule.is_delta, normalize=p.rule.normalize_qk, eviction=eviction(p),
        prefilled=prefilled, takes_decodes=bool(prefilled) and p.skips_decodes, warps=warps,
    )  # fmt: skip
    passes = layout["sequences"] * (1 if p.pool.snapshot_counts is None else 1 + snapshots["snapshots"])
    programs = passes * heads * ceil_div(value_size, cfg.value_block)
    plan.launch(
        _advance, programs, cfg, q=readable(plan, p.q), k=readable(plan, p.k), v=readable(plan, p.v),
        gate_inputs=gates.inputs_of(plan, p), skip=gates.skip_argument(p), scale=p.query_scale, pool=p.pool.state,
        out=out, **pool_arguments(plan, p), token_slots=plan.dense(p.pool.token_slots), **snapshots,
        **own_check_arguments(p), **layout, heads=heads, group=heads // p.q.shape[2],
    )  # fmt: skip
