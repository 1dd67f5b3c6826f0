"""The last steps of a backward, which both GPU back ends take.

Their main kernels leave sums per token in `token_sums` [chunk id, head, part, 3, C], whose parts add up to:

    RUNNING     the gradient of G, where it scales what the token reads and its pairs
    CARRIED     the gradient of G_C - G, where it scales what the token writes to the leaving state
    BETA        the gradient of beta
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from seqmix.chunked import gates, tiles
from seqmix.chunked.gates import gate_kind
from seqmix.chunked.geometry import NORM_EPSILON, Chunks, Geometry
from seqmix.chunked.tiles import corner
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.fills import Padding, clear_padding
from seqmix.runtime.triton.launch import ceil_div, kernel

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
    warps: int = 1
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
    total = tl.zeros([cfg.chunk], tl.float32)
    for part in tl.static_range(cfg.parts):
        total += tl.load(
            token_sums_at(sums, entry, part, which, cfg) - delay, tl.arange(0, cfg.chunk) >= delay, other=0.0
        )
    return total


@kernel("seqmix_chunked_finish_gates", "entries", "sequences", "total", "heads")
def _finish_gates(
    beta: tl.tensor, beta_strides: tl.tuple, log_decay: tl.tensor, log_decay_strides: tl.tuple, A_log: tl.tensor,
    dt_bias: tl.tensor, beta_scale: tl.tensor, lower_bound: tl.tensor,
    token_sums: tl.tensor, d_beta: tl.tensor, d_log_decay: tl.tensor, gate_sums: tl.tensor,
    padded: tl.tuple, padded_axes: tl.tuple, entries: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk, the gradients of what the caller gave for beta and for a gate per head. Later programs pad."""
    layout = cu_seqlens, sequences, total
    if padded is not None:
        if tl.program_id(0) >= entries:
            clear_padding(padded, padded_axes, layout, tl.program_id(0) - entries)
            return
    entry, tile_id, head = tl.program_id(0).to(tl.int64), tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, token, count = tiles.find_chunk(layout, tile_id, cfg)
    if count > 0:
        i = tl.arange(0, cfg.chunk)
        position = (batch * total + token + i) * heads + head
        _, slope = gates.load_beta(
            corner(beta, beta_strides, batch, token, head), beta_strides[1], count, beta_scale, cfg
        )
        tl.store(d_beta + position, _total(token_sums, entry, BETA, 0, cfg) * slope, i < count)
        if cfg.gate == "head":
            first = corner(log_decay, log_decay_strides, batch, token, head)
            gate = first, log_decay_strides[1], A_log, dt_bias, lower_bound, head
            _, by_raw, by_rate = gates.load_gates(gate, count, None, cfg)
            d_g = tl.cumsum(_total(token_sums, entry, RUNNING, 0, cfg), 0, reverse=True)
            d_g += tl.cumsum(_total(token_sums, entry, CARRIED, 1, cfg), 0)
            tl.store(d_log_decay + position, d_g * by_raw, i < count)
            gates.store_sums(gate_sums, entry, 0, d_g * by_rate, d_g * by_raw, 1)
    elif gate_sums is not None:
        width: tl.constexpr = cfg.keys if cfg.gate == "channel" else 1
        tl.store(gate_sums + entry * (2 * width) + tl.arange(0, 2 * width), 0.0)


@kernel("seqmix_chunked_finish_formula", "tile_ids")
def _finish_formula(
    gate_sums: tl.tensor, d_A_log: tl.tensor, d_dt_bias: tl.tensor, tile_ids: tl.tensor, cfg: tl.constexpr
) -> None:
    """Add up the chunks' shares. Each head has a program for A_log, and then one for dt_bias."""
    program, channel = tl.program_id(0), tl.arange(0, cfg.width)
    sums = tl.zeros([cfg.rows, cfg.width], tl.float32)
    for start in range(0, tile_ids, cfg.rows):
        tile_id = (start + tl.arange(0, cfg.rows)).to(tl.int64)[:, None]
        at = gate_sums + (tile_id * tl.num_programs(0) + program) * cfg.width + channel[None, :]
        sums += tl.load(at, (tile_id < tile_ids) & (channel[None, :] < cfg.size), other=0.0)
    by_channel = tl.sum(sums, 0)
    if program % 2 == 0:
        tl.store(d_A_log + program // 2, tl.sum(by_channel))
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


def new_gate_sums(plan: Plan, chunks: Chunks, p: Any) -> Any:
    """Room for each chunk's shares of the gradients of A_log and dt_bias, if there is a formula."""
    width = chunks.geometry.keys if gate_kind(p).gate == "channel" else 1
    return None if p.A_log is None else plan.new("gate_sums", (chunks.entries, 2, width))


def finish_keys(
    plan: Plan, chunks: Chunks, inputs: dict[str, Any], shares: dict[str, Any], found: dict[str, Any], normalize: bool
) -> None:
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
    plan: Plan,
    chunks: Chunks,
    p: Any,
    arguments: dict[str, Any],
    token_sums: Any,
    gate_sums: Any,
    found: dict[str, Any],
) -> None:
    """Fill in the gradients of beta, of a gate per head and of the formula, and zero all gradients' padding.

    `arguments` are the `gate_arguments`.
    """
    sizes, kind = chunks.geometry, gate_kind(p)
    cfg = _GatesConfig(**sizes.sizes(), **kind._asdict(), parts=token_sums.shape[1])
    padding = Padding.of(chunks.cu_seqlens, *(found.get(name) for name in ("q", "k", "v", "beta", "log_decay")))
    plan.launch(
        _finish_gates, chunks.entries + padding.programs, cfg, **arguments, token_sums=token_sums, d_beta=found["beta"],
        d_log_decay=found.get("log_decay"), gate_sums=gate_sums, **padding.arguments, entries=chunks.entries,
        **chunks.layout,
    )  # fmt: skip
    if gate_sums is not None:
        width = gate_sums.shape[2]
        summing = _FormulaConfig(sizes.key_size if kind.gate == "channel" else 1, width, min(_SUMS_TILE // width, 512))
        plan.launch(
            _finish_formula, 2 * chunks.heads, summing, gate_sums=gate_sums, d_A_log=found["A_log"],
            d_dt_bias=found.get("dt_bias"), tile_ids=chunks.tile_ids(sizes.chunk),
        )  # fmt: skip
