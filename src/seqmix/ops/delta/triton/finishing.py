"""The last steps of the delta rule's backward, which both GPU back ends take.

They leave sums per token in `token_sums` [chunk slot, head, part, 3, C], whose parts add up to:

    RUNNING     the gradient of G, where it scales what the token reads and its pairs
    CARRIED     the gradient of G_C - G, where it scales what the token writes to the leaving state
    BETA        the gradient of beta
"""

import triton
import triton.language as tl

from seqmix.ops.delta.problem import NORM_EPSILON
from seqmix.ops.delta.triton import gates, tiles
from seqmix.ops.delta.triton.tiles import corner
from seqmix.runtime.triton.launch import kernel

EPSILON = tl.constexpr(NORM_EPSILON)
RUNNING, CARRIED, BETA = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# Beta's gradient is both rowsum(K dW) and rowsum(dV E) / beta. The second does not cancel when keys repeat, so it
# serves wherever beta is above this.
CLEAR_BETA = tl.constexpr(1 / 16)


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


@kernel("sequences", "total", "heads")
def finish_gates(
    beta: tl.tensor, beta_strides: tl.tuple, log_decay: tl.tensor, log_decay_strides: tl.tuple, A_log: tl.tensor,
    dt_bias: tl.tensor, beta_scale: tl.tensor, lower_bound: tl.tensor,
    token_sums: tl.tensor, d_beta: tl.tensor, d_log_decay: tl.tensor, gate_sums: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, total: tl.tensor, heads: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk, the gradients of what the caller gave for beta and for a gate per head."""
    entry, slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, token, count = tiles.find_chunk((cu_seqlens, sequences, total), slot, cfg)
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


@kernel("total", "rows", "heads")
def finish_keys(
    x: tl.tensor, strides: tl.tuple, shares: tl.tensor, d_x: tl.tensor, total: tl.tensor, rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """For q or k: sum the value heads' shares of its gradient, and remove the part that would change its norm."""
    row = (tl.program_id(0).to(tl.int64) * cfg.chunk + tl.arange(0, cfg.chunk))[:, None]
    keys = tl.arange(0, cfg.keys)[None, :]
    mask = (row < rows) & (keys < cfg.key_size)
    if cfg.normalize:
        token = row // heads
        values = tl.load(corner(x, strides, token // total, token % total, row % heads) + keys, mask, other=0.0)
    gradient = tl.zeros([cfg.chunk, cfg.keys], tl.float32)
    for member in range(group):
        gradient += tl.load(shares + (row * group + member) * cfg.key_size + keys, mask, other=0.0).to(tl.float32)
    if cfg.normalize:
        values = values.to(tl.float32)
        gradient -= values * (tl.sum(values * gradient, 1) / (tl.sum(values * values, 1) + EPSILON))[:, None]
    tl.store(d_x + row * cfg.key_size + keys, gradient, mask)
