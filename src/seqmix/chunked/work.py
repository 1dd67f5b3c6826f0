"""What a Hopper walk needs prepared, all in one launch: its list of work, and each chunk's gates.

With `finishing`, this holds all that depends on the dtype and formula of beta and of a gate per head.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from seqmix.chunked import gates, tiles
from seqmix.chunked.geometry import Chunks, Geometry
from seqmix.chunked.tiles import corner
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.plan import Plan, Saved
from seqmix.runtime.triton.fills import Padding, clear_padding
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.sequences import first_tile_id, locate_all, span

INCLUDE = Path(__file__).parent / "include"
FORMULAS = "given", "softplus", "bounded"  # in the order of `Formula`
# The fields of the records in chunk.cuh and channel_gates.cuh, whose sizes those headers assert.
_WORK_INTS, _FACTORS_PER_TOKEN, _UNIT_FLOATS, _FORMULA_TAIL = (tl.constexpr(n) for n in (8, 8, 3, 4))
_LISTED = tl.constexpr(32)  # pieces that a program describes
# Among more pieces the order hardly matters, and finding it takes quadratic time.
_MOST_SORTED = tl.constexpr(1024)

WALK = Struct(
    "Walk",
    work="const Work*",  # null if the pieces are the whole sequences of a dense batch
    factors="Factors*",  # these four for each chunk id and head
    inverses="Box*",
    states="SavedState*",  # null if the forward saves nothing
    units="Units*",  # null unless SCALED
    first="const float*",  # [piece, head, K, V], or null for zeros. With MAPS, only whether it is null counts.
    last="float*",  # [sequence, head, K, V], or null. With MAPS, [piece, head, V + K, K].
    length="int",
    heads="int",
    group="int",
    normalize="int",
    scale="float",
)
CHANNEL_WALK = Struct(
    "ChannelWalk",
    errors="Box*",  # E transposed, two boxes for each chunk id and head. Null if the forward saves nothing.
    parameters="const GateParameters*",  # for each head, or null if the formula is GIVEN
    walk=WALK,
    formula="enum Formula",
    wide_gates="int",  # float32, and else bfloat16
    lower_bound="float",
)


@dataclass(frozen=True, kw_only=True)
class _Config(Geometry):
    gate: str
    formula: str
    warps: int = 1
    stages: int = 1


def macros(sizes: Geometry) -> dict[str, int]:
    """For the headers in INCLUDE."""
    return {
        "KEY_SIZE": sizes.key_size,
        "VALUE_SIZE": sizes.value_size,
        "CHUNK": sizes.chunk,
        "WORK_BYTES": 4 * _WORK_INTS.value,
        "FACTORS_BYTES": 4 * _FACTORS_PER_TOKEN.value * sizes.chunk,
        "UNITS_BYTES": 4 * _UNIT_FLOATS.value,
        "GATE_PARAMETERS_BYTES": 4 * (sizes.key_size + _FORMULA_TAIL.value),
    }


def scratch_layout(chunks: Chunks, p: Any, for_backward: bool) -> Saved:
    sizes, entries, dtype = chunks.geometry, chunks.entries, p.v.dtype
    by_channel, records = gates.gate_kind(p).gate == "channel", (chunks.tile_ids(sizes.chunk), _WORK_INTS.value)
    layout: Saved = {"factors": ((entries, _FACTORS_PER_TOKEN.value, sizes.chunk), torch.float32)}
    if for_backward:
        layout["inverses"] = (entries, sizes.chunk, sizes.chunk), torch.float16
        layout["states"] = (entries, sizes.value_size, sizes.key_size), dtype
        if by_channel:
            layout["errors"] = (entries, sizes.value_size, sizes.chunk), dtype
    layout["work"] = records, torch.int32  # there are no more pieces than chunk ids
    if by_channel and for_backward and chunks.cu_seqlens is not None:
        layout["chunk_work"] = records, torch.int32
    if by_channel and p.A_log is not None:
        layout["parameters"] = (chunks.heads, sizes.key_size + _FORMULA_TAIL.value), torch.float32
    if for_backward and dtype == torch.float16:
        layout["units"] = (entries, _UNIT_FLOATS.value), torch.float32
    return layout


@triton.jit
def _describe(layout: tl.tuple, piece: tl.tensor, segment: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The fields of `Work` for a vector of pieces: segments, or without `segment` whole sequences."""
    if segment is None:
        sequence, offset, most = piece, tl.zeros_like(piece), layout[2]
    else:
        sequence, number = locate_all(layout, piece, segment)
        offset, most = number * segment, segment
    batch, start, length = span(layout, sequence)
    tile_id = first_tile_id(layout, sequence, cfg.chunk) + offset // cfg.chunk
    closes = ((offset < length) | (offset == 0)) & (length - offset <= most)
    tokens = tl.minimum(tl.maximum(length - offset, 0), most)
    return batch, start + offset, tokens, tile_id, piece, sequence, offset == 0, closes


@triton.jit
def _list_work(
    work: tl.tensor, layout: tl.tuple, pieces: tl.tensor, records: tl.tensor, segment: tl.tensor, cfg: tl.constexpr
) -> None:
    """Longest first, so that the blocks which start last are the shortest. Records beyond the pieces are zeroed."""
    piece = tl.program_id(0) * _LISTED + tl.arange(0, _LISTED)
    fields, rank = _describe(layout, tl.minimum(piece, pieces - 1), segment, cfg), piece
    if (pieces <= (0 if layout[0] is None else _MOST_SORTED)) & (tl.program_id(0) * _LISTED < pieces):
        tokens, ahead = fields[2][:, None], tl.zeros_like(piece)
        for first in range(0, pieces, _LISTED):
            other = first + tl.arange(0, _LISTED)
            other_tokens = _describe(layout, tl.minimum(other, pieces - 1), segment, cfg)[2][None, :]
            earlier = (other_tokens > tokens) | ((other_tokens == tokens) & (other[None, :] < piece[:, None]))
            ahead += tl.sum((earlier & (other[None, :] < pieces)).to(tl.int32), 1)
        rank = tl.where(piece < pieces, ahead, piece)
    for i in tl.static_range(_WORK_INTS):
        value = tl.where(piece < pieces, fields[i].to(tl.int32), 0)
        tl.store(work + rank.to(tl.int64) * _WORK_INTS + i, value, piece < records)


@triton.jit
def _clear(x: tl.tensor, entry: tl.tensor, size: tl.constexpr) -> None:
    if x is not None:
        for first in range(0, size, 256):
            tl.store(x + entry * size + first + tl.arange(0, 256), 0.0)


@triton.jit
def _copy_parameters(
    parameters: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, cfg: tl.constexpr
) -> None:
    """A head's `GateParameters`, in float32."""
    at, key = parameters + head * (cfg.key_size + _FORMULA_TAIL), tl.arange(0, cfg.keys)
    bias = tl.zeros([cfg.keys], tl.float32)
    if dt_bias is not None:
        bias = tl.load(dt_bias + head * cfg.key_size + key, key < cfg.key_size).to(tl.float32)
    tl.store(at + key, bias, key < cfg.key_size)
    tl.store(at + cfg.key_size + tl.arange(0, _FORMULA_TAIL), tl.load(A_log + head).to(tl.float32))


@kernel("seqmix_chunked_prepare_walks", "listers", "pieces", "segment", "entries", "sequences", "total", "heads")
def _prepare(
    beta: tl.tensor, beta_strides: tl.tuple, log_decay: tl.tensor, log_decay_strides: tl.tuple, A_log: tl.tensor,
    dt_bias: tl.tensor, beta_scale: tl.tensor, lower_bound: tl.tensor,
    factors: tl.tensor, inverses: tl.tensor, states: tl.tensor, errors: tl.tensor, units: tl.tensor,
    parameters: tl.tensor, work: tl.tensor, chunk_work: tl.tensor, padded: tl.tuple, padded_axes: tl.tuple,
    listers: tl.tensor, pieces: tl.tensor, segment: tl.tensor, entries: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """The first `listers` programs list the work. Then one for each entry writes its G and beta, and the rest pad.

    A spare entry is zeroed, so that all that the operator returns is defined.
    """
    layout, number = (cu_seqlens, sequences, total), tl.program_id(0) - listers
    if number < 0:
        _list_work(work, layout, pieces, entries // heads, segment, cfg)
        return
    if padded is not None:
        if number >= entries:
            clear_padding(padded, padded_axes, layout, number - entries)
            return
    entry, tile_id, head = number.to(tl.int64), number // heads, number % heads
    batch, token, count = tiles.find_chunk(layout, tile_id, cfg)
    if count > 0:
        first_beta = corner(beta, beta_strides, batch, token, head)
        strength, _ = gates.load_beta(first_beta, beta_strides[1], count, beta_scale, cfg)
        g = tl.zeros_like(strength)
        if cfg.gate == "head":
            first = corner(log_decay, log_decay_strides, batch, token, head)
            gate = first, log_decay_strides[1], A_log, dt_bias, lower_bound, head
            g, _, _ = gates.load_gates(gate, count, None, cfg)
        at = factors + entry * (_FACTORS_PER_TOKEN * cfg.chunk) + tl.arange(0, cfg.chunk)
        tl.store(at, tl.cumsum(g, 0))
        tl.store(at + cfg.chunk, strength)
    elif states is not None:
        _clear(factors, entry, _FACTORS_PER_TOKEN * cfg.chunk)
        _clear(inverses, entry, cfg.chunk * cfg.chunk)
        _clear(states, entry, cfg.value_size * cfg.key_size)
        _clear(errors, entry, cfg.value_size * cfg.chunk)
    if units is not None:
        field = tl.arange(0, 4)
        tl.store(units + entry * _UNIT_FLOATS + field, 0.0, field < _UNIT_FLOATS)
    if parameters is not None:
        if tile_id == 0:
            _copy_parameters(parameters, A_log, dt_bias, head, cfg)
    if chunk_work is not None:
        if head == 0:  # only a `Work`'s start and length count here
            column, rows = tl.arange(0, _WORK_INTS), tl.minimum(tl.maximum(count, 0), cfg.chunk)
            record = tl.where(column == 1, token.to(tl.int32), tl.where(column == 2, rows, 0))
            tl.store(chunk_work + tile_id.to(tl.int64) * _WORK_INTS + column, record)


def piece_count(chunks: Chunks, segment: int | None) -> int:
    return chunks.sequences if segment is None else chunks.tile_ids(segment)


def prepare_walks(
    plan: Plan,
    chunks: Chunks,
    p: Any,
    arguments: dict[str, Any],
    scratch: dict[str, Any],
    segment: int | None,
    out: Any,
) -> None:
    """Also zeroes the padding of `out`, if given. `arguments` are the `gate_arguments`."""
    cfg = _Config(**chunks.geometry.sizes(), **gates.gate_kind(p)._asdict())
    names = "factors", "inverses", "states", "errors", "units", "parameters", "work", "chunk_work"
    padding, listers = Padding.of(chunks.cu_seqlens, out), ceil_div(chunks.tile_ids(cfg.chunk), _LISTED.value)
    plan.launch(
        _prepare, listers + chunks.entries + padding.programs, cfg, **arguments,
        **{name: scratch.get(name) for name in names}, **padding.arguments, listers=listers,
        pieces=piece_count(chunks, segment), segment=segment, entries=chunks.entries, **chunks.layout,
    )  # fmt: skip
