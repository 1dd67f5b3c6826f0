"""What a Hopper walk needs prepared, all in one launch: its list of work, and each chunk's gates.

With `finishing`, this holds all that depends on the dtype and formula of beta and of a gate per head.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from seqmix.chunked import gates, tiles
from seqmix.chunked.geometry import Chunks, Geometry
from seqmix.chunked.problem import gate_kind
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.sequences import first_tile_id, locate_all, span

# The fields of the records `Work`, `Units` and `GateParameters`, whose sizes their headers assert.
WORK_INTS, UNIT_FLOATS, FORMULA_TAIL = tl.constexpr(8), tl.constexpr(3), tl.constexpr(4)
_CLEARED = tl.constexpr(1024)  # elements at a time
_LISTED = tl.constexpr(32)  # pieces that a program describes
# Among more pieces the order hardly matters, and finding it takes quadratic time.
_MOST_SORTED = tl.constexpr(1024)


@dataclass(frozen=True, kw_only=True)
class _Config(Geometry):
    gate: str
    formula: str
    factors: int  # per token, of which this writes the first two
    sorts: bool
    together: int  # the heads of a program
    warps: int
    stages: int = 1


@triton.jit
def _describe(layout: tl.tuple, piece: tl.tensor, segment: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The fields of `Work` for a vector of pieces: segments, or without `segment` whole sequences.

    A spare piece takes no sequence's chunk ids, so that these rise with the pieces.
    """
    if segment is None:
        sequence, offset, most = piece, tl.zeros_like(piece), layout[2]
    else:
        sequence, number = locate_all(layout, piece, segment)
        offset, most = number * segment, segment
    batch, start, length = span(layout, sequence)
    tile_id = first_tile_id(layout, sequence, cfg.chunk) + offset // cfg.chunk
    if segment is not None:
        tile_id = tl.minimum(tile_id, first_tile_id(layout, sequence + 1, cfg.chunk))
        tile_id = tl.where(piece < first_tile_id(layout, sequence, segment), 0, tile_id)
    closes = ((offset < length) | (offset == 0)) & (length - offset <= most)
    tokens = tl.minimum(tl.maximum(length - offset, 0), most)
    return batch, start + offset, tokens, tile_id, piece, sequence, offset, closes


@triton.jit
def _list_work(
    work: tl.tensor, layout: tl.tuple, pieces: tl.tensor, records: tl.tensor, segment: tl.tensor, cfg: tl.constexpr
) -> None:
    """If it `sorts`, longest first, so that the blocks which start last are the shortest. Spare records are zeroed."""
    piece = tl.program_id(0) * _LISTED + tl.arange(0, _LISTED)
    fields, rank = _describe(layout, tl.minimum(piece, pieces - 1), segment, cfg), piece
    if (pieces <= (_MOST_SORTED if cfg.sorts else 0)) & (tl.program_id(0) * _LISTED < pieces):
        tokens, ahead = fields[2][:, None], tl.zeros_like(piece)
        for first in range(0, pieces, _LISTED):
            other = first + tl.arange(0, _LISTED)
            other_tokens = _describe(layout, tl.minimum(other, pieces - 1), segment, cfg)[2][None, :]
            earlier = (other_tokens > tokens) | ((other_tokens == tokens) & (other[None, :] < piece[:, None]))
            ahead += tl.sum((earlier & (other[None, :] < pieces)).to(tl.int32), 1)
        rank = tl.where(piece < pieces, ahead, piece)
    for i in tl.static_range(WORK_INTS):
        value = tl.where(piece < pieces, fields[i].to(tl.int32), 0)
        tl.store(work + rank.to(tl.int64) * WORK_INTS + i, value, piece < records)


@triton.jit
def _clear(x: tl.tensor, number: tl.tensor, size: tl.constexpr) -> None:
    if x is not None:
        for first in range(0, size, _CLEARED):
            at = first + tl.arange(0, _CLEARED)
            tl.store(x + number.to(tl.int64) * size + at, 0.0, at < size)


@triton.jit
def _copy_parameters(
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
    "seqmix_chunked_prepare_walks", "counters", "listers", "pieces", "segment", "entries", "sequences", "total", "heads"
)
def _prepare(
    beta: tl.tensor, beta_strides: tl.tuple, log_decay: tl.tensor, log_decay_strides: tl.tuple, rate: tl.tensor,
    dt_bias: tl.tensor, beta_scale: tl.tensor, lower_bound: tl.tensor, dt_limit: tl.tuple,
    factors: tl.tensor, inverses: tl.tensor, states: tl.tensor, errors: tl.tensor, units: tl.tensor,
    parameters: tl.tensor, work: tl.tensor, chunk_work: tl.tensor,
    counts: tl.tensor, counters: tl.tensor, listers: tl.tensor, pieces: tl.tensor, segment: tl.tensor,
    entries: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """The first `listers` programs list the work, and zero the `counts`. Then one for each few entries writes
    their G and beta.

    A spare entry is zeroed, so that all that the operator returns is defined.
    """
    layout, number = (cu_seqlens, sequences, total), tl.program_id(0) - listers
    if number < 0:
        _list_work(work, layout, pieces, entries // heads, segment, cfg)
        if counts is not None:
            for first in range(tl.program_id(0) * 256, counters, listers * 256):
                tl.store(counts + first + tl.arange(0, 256), 0, first + tl.arange(0, 256) < counters)
        return
    entry = number.to(tl.int64) * cfg.together
    tile_id, head = number // (heads // cfg.together), number % (heads // cfg.together) * cfg.together
    batch, token, count = tiles.find_chunk(layout, tile_id, cfg)
    if count > 0:
        given = beta, beta_strides, log_decay, log_decay_strides, rate, dt_bias, beta_scale, lower_bound, dt_limit
        own, g = tl.arange(0, cfg.together)[:, None], tl.zeros([cfg.together, cfg.chunk], tl.float32)
        strength, _ = gates.load_beta(given, (batch, token, head + own, count), cfg)
        if cfg.gate == "head":
            g = gates.load_gates(given, (batch, token, head + own, count), None, cfg)[0]
        at = factors + (entry + own) * (cfg.factors * cfg.chunk) + tl.arange(0, cfg.chunk)
        tl.store(at, tl.cumsum(g, 1))
        tl.store(at + cfg.chunk, strength)
    elif states is not None:
        _clear(factors, number, cfg.together * cfg.factors * cfg.chunk)
        _clear(inverses, number, cfg.together * cfg.chunk * cfg.chunk)
        _clear(states, number, cfg.together * cfg.slices * cfg.values * cfg.keys)
        _clear(errors, number, cfg.together * cfg.values * cfg.chunk)
    _clear(units, number, cfg.together * cfg.slices * UNIT_FLOATS)
    if parameters is not None:
        if tile_id == 0:
            for member in range(cfg.together):
                _copy_parameters(parameters, rate, dt_bias, head + member, cfg)
    if chunk_work is not None:
        if head == 0:  # only a `Work`'s start and length count here
            column, rows = tl.arange(0, WORK_INTS), tl.minimum(tl.maximum(count, 0), cfg.chunk)
            record = tl.where(column == 1, token.to(tl.int32), tl.where(column == 2, rows, 0))
            tl.store(chunk_work + tile_id.to(tl.int64) * WORK_INTS + column, record)


def prepare_walks(
    plan: Plan, chunks: Chunks, p: Any, arguments: dict[str, Any], scratch: dict[str, Any], *, segment: int | None,
    sorts: bool, counts: Any,
) -> None:  # fmt: skip
    """Also zeroes `counts`, if given. `arguments` are the `gate_arguments`."""
    sizes, factors = chunks.geometry, scratch["factors"].shape[1]
    program = gates.heads_together(chunks.heads)
    cfg = _Config(**sizes.sizes(), **gate_kind(p)._asdict(), **program, factors=factors, sorts=sorts)
    names = "factors", "inverses", "states", "errors", "units", "parameters", "work", "chunk_work"
    listers = ceil_div(chunks.tile_ids(cfg.chunk), _LISTED.value)
    plan.launch(
        _prepare, listers + chunks.entries // cfg.together, cfg, **arguments,
        **{name: scratch.get(name) for name in names}, counts=counts,
        counters=counts and counts.shape[0], listers=listers, pieces=chunks.pieces(segment), segment=segment,
        entries=chunks.entries, **chunks.layout,
    )  # fmt: skip
