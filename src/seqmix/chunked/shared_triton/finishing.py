"""The last steps of a backward, which both GPU back ends take.

Their main kernels leave sums per token in `token_sums` [chunk id, head, part, 3, C], whose parts add up to:

    RUNNING     the gradient of G, where it scales what the token reads and its pairs
    CARRIED     the gradient of G_C - G, where it scales what the token writes to the leaving state
    BETA        the gradient of beta
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from seqmix.chunked.geometry import NORM_EPSILON, Chunks, Geometry
from seqmix.chunked.problem import Problem, gate_kind, rate_name
from seqmix.chunked.shared_triton import gates, tiles
from seqmix.chunked.shared_triton.tiles import corner
from seqmix.runtime.plans.buffers import Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.triton.launch import ceil_div, kernel
from seqmix.runtime.triton.sums import sum_shares

EPSILON = tl.constexpr(NORM_EPSILON)
RUNNING, CARRIED, BETA = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# Beta's gradient is both rowsum(K dW) and rowsum(dV E) / beta. The second does not cancel when keys repeat, so it
# serves wherever beta is above this.
CLEAR_BETA = tl.constexpr(1 / 16)
_KEYS_TILE, _SUMS_TILE = 2048, 4096  # elements


@dataclass(frozen=True, kw_only=True)
class _GatesConfig(Geometry):
    gate: str
    formula: str
    parts: int
    together: int  # the heads of a program
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class _FormulaConfig:
    size: int  # of a head's dt_bias
    width: int  # the same as padded
    rows: int
    warps: int = 8
    stages: int = 3


@dataclass(frozen=True)
class _KeysConfig:
    key_size: int
    keys: int
    rows: int
    normalize: bool
    warps: int = 4
    stages: int = 1


@triton.jit
def token_sums_at(
    sums: tl.tensor, entry: tl.tensor, part: tl.tensor, which: tl.constexpr, cfg: tl.constexpr
) -> tl.tensor:
    return sums + ((entry * cfg.parts + part) * 3 + which) * cfg.chunk + tl.arange(0, cfg.chunk)


@triton.jit
def _total(sums: tl.tensor, entry: tl.tensor, which: tl.constexpr, delay: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """All parts' sum, for the token `delay` before each."""
    total = tl.zeros([cfg.together, cfg.chunk], tl.float32)
    for part in tl.static_range(cfg.parts):
        total += tl.load(
            token_sums_at(sums, entry, part, which, cfg) - delay, tl.arange(0, cfg.chunk) >= delay, other=0.0
        )
    return total


@kernel("seqmix_chunked_finish_gates", "sequences", "total", "heads")
def _finish_gates(
    gate_inputs: gates.Inputs,
    token_sums: tl.tensor, d_beta: tl.tensor, d_log_decay: tl.tensor, gate_sums: tl.tensor, skip_sums: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """For a few heads of one chunk, the gradients of what the caller gave for beta and for a gate per head."""
    layout, number = (cu_seqlens, sequences, total), tl.program_id(0)
    own, tile_id = tl.arange(0, cfg.together)[:, None], number // (heads // cfg.together)
    entry, head = number.to(tl.int64) * cfg.together + own, number % (heads // cfg.together) * cfg.together + own
    batch, token, count = tiles.find_chunk(layout, tile_id, cfg)
    if count > 0:
        i, place = tl.arange(0, cfg.chunk), (batch, token, head, count)
        position = (batch * total + token + i) * heads + head
        _, slope = gates.load_beta(gate_inputs, place, cfg)
        d_strength = _total(token_sums, entry, BETA, 0, cfg)
        if cfg.gate == "head":
            _, by_raw, by_rate = gates.load_gates(gate_inputs, place, None, cfg)
            d_g = tl.cumsum(_total(token_sums, entry, RUNNING, 0, cfg), 1, reverse=True)
            d_g += tl.cumsum(_total(token_sums, entry, CARRIED, 1, cfg), 1)
            d_raw = d_g * by_raw
            if gate_inputs.mamba.dt is not None:  # dt is both beta and the decay
                d_strength += d_raw
                d_raw = d_strength * slope
            elif cfg.formula != "constant":
                tl.store(d_log_decay + position, d_raw, i < count)
            gates.store_sums(gate_sums, entry, 0, d_g * by_rate, d_raw, 1, axis=1)
        if d_beta is not None:
            tl.store(d_beta + position, d_strength * slope, i < count)
    else:
        if gate_sums is not None:
            width: tl.constexpr = cfg.keys if cfg.gate == "channel" else 1
            tl.store(gate_sums + entry * (2 * width) + tl.arange(0, 2 * width), 0.0)
        if skip_sums is not None:
            for first in range(0, cfg.value_size, 64):
                values = first + tl.arange(0, 64)
                tl.store(skip_sums + entry * cfg.value_size + values, 0.0, values < cfg.value_size)


@kernel("seqmix_chunked_finish_formula", "tile_ids")
def _finish_formula(
    gate_sums: tl.tensor, d_rate: tl.tensor, d_dt_bias: tl.tensor, tile_ids: tl.tensor, cfg: tl.constexpr
) -> None:
    """Add up the chunks' shares. Each head has a program for its own number, and then one for dt_bias."""
    program, channel = tl.program_id(0), tl.arange(0, cfg.width)
    sums = tl.zeros([cfg.rows, cfg.width], tl.float32)
    for start in range(0, tile_ids, cfg.rows):
        tile_id = (start + tl.arange(0, cfg.rows)).to(tl.int64)[:, None]
        at = gate_sums + (tile_id * tl.num_programs(0) + program) * cfg.width + channel[None, :]
        sums += tl.load(at, (tile_id < tile_ids) & (channel[None, :] < cfg.size), other=0.0)
    by_channel = tl.sum(sums, 0)
    if program % 2 == 0:
        tl.store(d_rate + program // 2, tl.sum(by_channel))
    elif d_dt_bias is not None:
        tl.store(d_dt_bias + program // 2 * cfg.size + channel, by_channel, channel < cfg.size)


@triton.jit
def _finish_rows(
    x: tl.tensor, strides: tl.tuple, shares: tl.tensor, d_x: tl.tensor, sizes: tl.tuple, cfg: tl.constexpr
) -> None:
    total, rows, heads, group = sizes
    row = (tl.program_id(0).to(tl.int64) // 2 * cfg.rows + tl.arange(0, cfg.rows))[:, None]
    keys = tl.arange(0, cfg.keys)[None, :]
    mask = (row < rows) & (keys < cfg.key_size)
    if cfg.normalize:
        token = row // heads
        values = tl.load(corner(x, strides, token // total, token % total, row % heads) + keys, mask, other=0.0)
    gradient = tl.zeros([cfg.rows, cfg.keys], tl.float32)
    for member in range(group):
        gradient += tl.load(shares + (row * group + member) * cfg.key_size + keys, mask, other=0.0).to(tl.float32)
    if cfg.normalize:
        values = values.to(tl.float32)
        gradient -= values * (tl.sum(values * gradient, 1) / (tl.sum(values * values, 1) + EPSILON))[:, None]
    tl.store(d_x + row * cfg.key_size + keys, gradient, mask)


@kernel("seqmix_chunked_finish_keys", "total", "rows", "heads")
def _finish_keys(
    q: tl.tensor, q_strides: tl.tuple, q_shares: tl.tensor, d_q: tl.tensor,
    k: tl.tensor, k_strides: tl.tuple, k_shares: tl.tensor, d_k: tl.tensor,
    total: tl.tensor, rows: tl.tensor, heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) % 2 == 0:
        _finish_rows(q, q_strides, q_shares, d_q, (total, rows, heads, group), cfg)
    else:
        _finish_rows(k, k_strides, k_shares, d_k, (total, rows, heads, group), cfg)


def new_sums(plan: Plan, chunks: Chunks, p: Problem, parts: int) -> Arguments:
    """Room for the sums per token, and for each chunk's shares of the gradients that have no time axis."""
    sizes, entries = chunks.geometry, chunks.entries
    width = sizes.keys if gate_kind(p.rule).gate == "channel" else 1
    return {
        "token_sums": plan.new("token_sums", (entries, parts, 3, sizes.chunk)),
        "gate_sums": None if rate_name(p.rule) is None else plan.new("gate_sums", (entries, 2, width)),
        "skip_sums": None if p.rule.D is None else plan.new("skip_sums", (entries, sizes.value_size)),
    }


def new_shares(plan: Plan, found: Arrays, count: int, dtype: torch.dtype) -> Arguments:
    """Room for `count` shares of each token's gradients of q and k: those themselves, if that is one for each head."""
    batch, length, heads, size = found["q"].shape
    return {
        x: found[x] if count == heads else plan.new(f"{x}_shares", (batch, length, count, size), dtype) for x in "qk"
    }


def finish_keys(plan: Plan, chunks: Chunks, inputs: Arrays, shares: Arrays, found: Arrays, normalize: bool) -> None:
    """For q and k: sum the value heads' shares of the gradient, and remove the part that would change the norm."""
    sizes, heads = chunks.geometry, inputs["q"].shape[2]
    cfg = _KeysConfig(sizes.key_size, sizes.keys, _KEYS_TILE // sizes.keys, normalize)
    rows = chunks.batch * chunks.length * heads
    plan.launch(
        _finish_keys, 2 * ceil_div(rows, cfg.rows), cfg, q=inputs["q"], q_shares=shares["q"], d_q=found["q"],
        k=inputs["k"], k_shares=shares["k"], d_k=found["k"], total=chunks.length, rows=rows, heads=heads,
        group=shares["q"].shape[2] // heads,
    )  # fmt: skip


def finish_gates(
    plan: Plan, chunks: Chunks, p: Problem, gate_inputs: gates.Inputs, sums: Arguments, found: Arrays
) -> None:
    """Fill in the gradients of beta, of a gate per head, of the formula and of D.

    `sums` come from `new_sums`.
    """
    sizes, kind, tile_ids = chunks.geometry, gate_kind(p.rule), chunks.tile_ids(chunks.geometry.chunk)
    program = gates.heads_together(chunks.heads)
    cfg = _GatesConfig(**sizes.sizes(), **kind._asdict(), **program, parts=sums["token_sums"].shape[1])
    plan.launch(
        _finish_gates, chunks.entries // cfg.together, cfg, gate_inputs=gate_inputs, **sums,
        d_beta=found.get("dt", found.get("beta")), d_log_decay=found.get("log_decay"), **chunks.layout,
    )  # fmt: skip
    if (rate := rate_name(p.rule)) is not None:
        width = sums["gate_sums"].shape[2]
        summing = _FormulaConfig(sizes.key_size if kind.gate == "channel" else 1, width, min(_SUMS_TILE // width, 512))
        plan.launch(
            _finish_formula, 2 * chunks.heads, summing, gate_sums=sums["gate_sums"], d_rate=found[rate],
            d_dt_bias=found.get("dt_bias"), tile_ids=tile_ids,
        )  # fmt: skip
    if p.rule.D is not None:
        channels = chunks.heads * sizes.value_size
        by_channel = found["D"] if p.rule.D.dim() == 2 else plan.new("d_skip", p.v.shape[2:])
        shares = sums["skip_sums"].as_strided((tile_ids, 1, channels), (channels, 0, 1))
        sum_shares(plan, shares, by_channel.as_strided((channels,), (1,)))
        if p.rule.D.dim() == 1:
            shares = by_channel.as_strided((sizes.value_size, 1, chunks.heads), (1, 0, sizes.value_size))
            sum_shares(plan, shares, found["D"])
