"""What a Hopper state pass needs prepared, all in one launch: its list of work, and each chunk's gates.

With `finishing`, this holds all that depends on the dtype and formula of beta and of a gate per head.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from seqmix.chunked.geometry import Chunks, Geometry
from seqmix.chunked.problem import Problem, gate_kind
from seqmix.chunked.shared_triton import gates, tiles
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.sequences import first_tile_id, locate_all, span

# The fields of the records `Segment`, `OperandScales` and `GateParameters`, whose sizes their headers assert.
SEGMENT_INTS, OPERAND_SCALES, FORMULA_TAIL = tl.constexpr(8), tl.constexpr(3), tl.constexpr(4)
SUMMED = tl.constexpr(64)  # the tokens by which every state pass advances
_CLEARED = tl.constexpr(1024)  # elements at a time
_LISTED = tl.constexpr(32)  # segments that a program describes
# Among more segments the order hardly matters, and finding it takes quadratic time.
_MOST_SORTED = tl.constexpr(1024)


@dataclass(frozen=True, kw_only=True)
class _Config(Geometry):
    gate: str
    formula: str
    factors: int  # per token, of which this writes the first two
    sorts: bool
    skips_decodes: bool
    together: int  # the heads of a program
    warps: int
    stages: int = 1


@triton.jit
def _describe(layout: tl.tuple, segment: tl.tensor, segment_tokens: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The fields of `Segment` for a vector of segments: segments, or without `segment_tokens` whole sequences.

    A spare segment takes no sequence's chunk ids, so that these rise with the segments.
    """
    if segment_tokens is None:
        sequence, offset, most = segment, tl.zeros_like(segment), layout[2]
    else:
        sequence, number = locate_all(layout, segment, segment_tokens)
        offset, most = number * segment_tokens, segment_tokens
    batch, start, length = span(layout, sequence)
    tile_id = first_tile_id(layout, sequence, cfg.chunk) + offset // cfg.chunk
    if segment_tokens is not None:
        tile_id = tl.minimum(tile_id, first_tile_id(layout, sequence + 1, cfg.chunk))
        tile_id = tl.where(segment < first_tile_id(layout, sequence, segment_tokens), 0, tile_id)
    closes = ((offset < length) | (offset == 0)) & (length - offset <= most)
    tokens = tl.minimum(tl.maximum(length - offset, 0), most)
    if cfg.skips_decodes:
        tokens = tl.where(length == 1, 0, tokens)
    return batch, start + offset, tokens, tile_id, segment, sequence, offset, closes


@triton.jit
def _list_segments(
    segment_table: tl.tensor,
    layout: tl.tuple,
    segments: tl.tensor,
    records: tl.tensor,
    segment_tokens: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """If it `sorts`, longest first, so that the blocks which start last are the shortest. Spare records are zeroed."""
    segment = tl.program_id(0) * _LISTED + tl.arange(0, _LISTED)
    fields, rank = _describe(layout, tl.minimum(segment, segments - 1), segment_tokens, cfg), segment
    if (segments <= (_MOST_SORTED if cfg.sorts else 0)) & (tl.program_id(0) * _LISTED < segments):
        tokens, ahead = fields[2][:, None], tl.zeros_like(segment)
        for first in range(0, segments, _LISTED):
            other = first + tl.arange(0, _LISTED)
            other_tokens = _describe(layout, tl.minimum(other, segments - 1), segment_tokens, cfg)[2][None, :]
            earlier = (other_tokens > tokens) | ((other_tokens == tokens) & (other[None, :] < segment[:, None]))
            ahead += tl.sum((earlier & (other[None, :] < segments)).to(tl.int32), 1)
        rank = tl.where(segment < segments, ahead, segment)
    for i in tl.static_range(SEGMENT_INTS):
        value = tl.where(segment < segments, fields[i].to(tl.int32), 0)
        tl.store(segment_table + rank.to(tl.int64) * SEGMENT_INTS + i, value, segment < records)


@triton.jit
def _running_sums(g: tl.tensor) -> tl.tensor:
    """G for log decays [heads, tokens], which starts anew every SUMMED tokens.

    On this grid float64 adds without rounding, so the order that Triton chooses changes no bit.
    """
    rounder = tl.full([], 1.5 * 2**17, tl.float64)
    runs = tl.reshape(g.to(tl.float64) + rounder - rounder, [g.numel // SUMMED, SUMMED])
    return tl.reshape(tl.cumsum(runs, 1).to(tl.float32), g.shape)


@triton.jit
def write_factors(
    gate_inputs: gates.Inputs, place: tl.tuple, factors: tl.tensor, entry: tl.tensor, cfg: tl.constexpr
) -> None:
    """G and beta of one chunk, for a program's heads."""
    batch, token, head, count = place
    own = tl.arange(0, cfg.together)[:, None]
    g = tl.zeros([cfg.together, cfg.chunk], tl.float32)
    strength, _ = gates.load_beta(gate_inputs, (batch, token, head + own, count), cfg)
    if cfg.gate == "head":
        g = gates.load_gates(gate_inputs, (batch, token, head + own, count), None, cfg)[0]
    at = factors + (entry + own) * (cfg.factors * cfg.chunk) + tl.arange(0, cfg.chunk)
    tl.store(at, _running_sums(g))
    tl.store(at + cfg.chunk, strength)


@triton.jit
def _clear(x: tl.tensor, number: tl.tensor, size: tl.constexpr) -> None:
    if x is not None:
        for first in range(0, size, _CLEARED):
            at = first + tl.arange(0, _CLEARED)
            tl.store(x + number.to(tl.int64) * size + at, 0.0, at < size)


@triton.jit
def copy_parameters(
    parameters: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> None:
    """A head's `GateParameters`, in float32."""
    at, key = parameters + head * (cfg.keys + FORMULA_TAIL), tl.arange(0, cfg.keys)
    bias = tl.zeros([cfg.keys], tl.float32)
    if dt_bias is not None:
        bias = tl.load(dt_bias + head * cfg.key_size + key, key < cfg.key_size, other=0.0).to(tl.float32)
    tl.store(at + key, tl.where(key < cfg.key_size, bias, -1e30))  # with which a channel past K does not decay
    tl.store(at + cfg.keys + tl.arange(0, FORMULA_TAIL), tl.load(A_log + head).to(tl.float32))


@kernel(
    "seqmix_chunked_prepare_state_passes",
    "counters",
    "listers",
    "segments",
    "segment_tokens",
    "entries",
    "sequences",
    "total",
    "heads",
)
def _prepare(
    gate_inputs: gates.Inputs,
    factors: tl.tensor, inverses: tl.tensor, states: tl.tensor, v_new: tl.tensor, operand_scales: tl.tensor,
    parameters: tl.tensor, segment_table: tl.tensor, chunk_table: tl.tensor,
    semaphores: tl.tensor, counters: tl.tensor, listers: tl.tensor, segments: tl.tensor, segment_tokens: tl.tensor,
    entries: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """The first `listers` programs list the work, and zero the `semaphores`. Then one for each few entries writes
    their G and beta.

    A spare entry is zeroed, so that all that the operator returns is defined.
    """
    layout, number = (cu_seqlens, sequences, total), tl.program_id(0) - listers
    if number < 0:
        _list_segments(segment_table, layout, segments, entries // heads, segment_tokens, cfg)
        if semaphores is not None:
            for first in range(tl.program_id(0) * 256, counters, listers * 256):
                tl.store(semaphores + first + tl.arange(0, 256), 0, first + tl.arange(0, 256) < counters)
        return
    entry = number.to(tl.int64) * cfg.together
    tile_id, head = number // (heads // cfg.together), number % (heads // cfg.together) * cfg.together
    batch, token, count = tiles.find_chunk(layout, tile_id, cfg)
    if count > 0:
        write_factors(gate_inputs, (batch, token, head, count), factors, entry, cfg)
    elif states is not None:
        _clear(factors, number, cfg.together * cfg.factors * cfg.chunk)
        _clear(inverses, number, cfg.together * cfg.chunk * cfg.chunk)
        _clear(states, number, cfg.together * cfg.slices * cfg.values * cfg.keys)
        _clear(v_new, number, cfg.together * cfg.values * cfg.chunk)
    _clear(operand_scales, number, cfg.together * cfg.slices * OPERAND_SCALES)
    if parameters is not None and gate_inputs.gate.log_decay is not None:
        if tile_id == 0:
            for member in range(cfg.together):
                copy_parameters(parameters, gate_inputs.gate.A_log, gate_inputs.gate.dt_bias, head + member, cfg)
    if chunk_table is not None:
        if head == 0:  # only a `Segment`'s start and length count here
            column, rows = tl.arange(0, SEGMENT_INTS), tl.minimum(tl.maximum(count, 0), cfg.chunk)
            record = tl.where(column == 1, token.to(tl.int32), tl.where(column == 2, rows, 0))
            tl.store(chunk_table + tile_id.to(tl.int64) * SEGMENT_INTS + column, record)


def prepare_state_passes(
    plan: Plan, chunks: Chunks, p: Problem, gate_inputs: gates.Inputs, scratch: Arrays, *,
    segment_tokens: int | None, sorts: bool, skips_decodes: bool, semaphores: Array | None,
) -> None:  # fmt: skip
    """Also zeroes `semaphores`, if given."""
    sizes, factors = chunks.geometry, scratch["factors"].shape[1]
    program = gates.heads_together(chunks.heads)
    options: Arguments = {"factors": factors, "sorts": sorts, "skips_decodes": skips_decodes}
    cfg = _Config(**sizes.sizes(), **gate_kind(p.rule)._asdict(), **program, **options)
    names = "factors", "inverses", "states", "v_new", "operand_scales", "parameters", "segment_table", "chunk_table"
    listers = ceil_div(chunks.tile_ids(cfg.chunk), _LISTED.value)
    plan.launch(
        _prepare, listers + chunks.entries // cfg.together, cfg, gate_inputs=gate_inputs,
        **{name: scratch.get(name) for name in names}, semaphores=semaphores,
        counters=semaphores and semaphores.shape[0], listers=listers, segments=chunks.segments(segment_tokens),
        segment_tokens=segment_tokens, entries=chunks.entries, **chunks.layout,
    )  # fmt: skip
