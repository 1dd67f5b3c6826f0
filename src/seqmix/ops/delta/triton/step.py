"""The delta rule for decoding: the definition itself, a token at a time, on a block of a state held in registers.

It is bound by reading and writing the state once, which is faster if the L2 cache does not try to keep it. All
arithmetic is in float32, with no tensor cores.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from seqmix.chunked import gates
from seqmix.chunked.geometry import NORM_EPSILON
from seqmix.chunked.tiles import corner
from seqmix.ops.delta.problem import Step
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two
from seqmix.runtime.triton.rows import readable
from seqmix.runtime.triton.slots import slot_at, store_slot

_STATE_TILE = 4096  # elements
EPSILON = tl.constexpr(NORM_EPSILON)


@dataclass(frozen=True)
class _Config:
    key_size: int
    value_size: int
    keys: int
    value_block: int
    gate: str
    formula: str
    normalize: bool
    chunk: int = 1
    warps: int = 8  # with more threads than keys, q and k load straight into the state's layout
    stages: int = 1


@triton.jit
def _load_key(at: tl.tensor, keys: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.load(at + keys, keys < cfg.key_size, other=0.0).to(tl.float32)


@triton.jit
def _norm(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 0) + EPSILON) if cfg.normalize else 1.0


@kernel("seqmix_delta_step", "pool_size", "length", "heads", "group")
def _advance(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    beta: tl.tensor, beta_strides: tl.tuple, log_decay: tl.tensor, log_decay_strides: tl.tuple, A_log: tl.tensor,
    dt_bias: tl.tensor, beta_scale: tl.tensor, lower_bound: tl.tensor, scale: tl.tensor,
    pool: tl.tensor, pool_strides: tl.tuple, out: tl.tensor, slots: tl.tensor, token_slots: tl.tensor,
    pool_size: tl.tensor, length: tl.tensor, heads: tl.tensor, group: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    blocks, program = tl.cdiv(cfg.value_size, cfg.value_block), tl.program_id(0)
    batch, head = (program // blocks // heads).to(tl.int64), program // blocks % heads
    keys, values = tl.arange(0, cfg.keys), program % blocks * cfg.value_block + tl.arange(0, cfg.value_block)
    slot, inside = slot_at(slots, batch, pool_size), (keys[:, None] < cfg.key_size) & (values[None, :] < cfg.value_size)
    pool += head.to(tl.int64) * pool_strides[1]
    pool += keys[:, None].to(tl.int64) * pool_strides[2] + values[None, :].to(tl.int64) * pool_strides[3]
    stored = tl.where(slot >= 0, inside, False)
    state = tl.load(pool + slot * pool_strides[0], stored, other=0.0, eviction_policy="evict_first").to(tl.float32)
    for token in range(length.to(tl.int64)):
        # Every load comes before the first sum, whose barriers would make them wait for one another.
        query = _load_key(corner(q, q_strides, batch, token, head // group), keys, cfg)
        key = _load_key(corner(k, k_strides, batch, token, head // group), keys, cfg)
        value = tl.load(corner(v, v_strides, batch, token, head) + values, values < cfg.value_size, other=0.0)
        strength, _ = gates.load_beta(corner(beta, beta_strides, batch, token, head), 0, 1, beta_scale, cfg)
        if cfg.gate != "none":
            gate = corner(log_decay, log_decay_strides, batch, token, head), 0, A_log, dt_bias, lower_bound, head
            g, _, _ = gates.load_gates(gate, 1, keys, cfg)
            state *= tl.exp2(tl.reshape(g, g.numel))[:, None]
        target, key_norm = store_slot(token_slots, slot, batch, token, length, pool_size), _norm(key, cfg)
        state += key[:, None] * (strength * key_norm * (value - tl.sum(state * key[:, None], 0) * key_norm))[None, :]
        if target >= 0:
            tl.store(pool + target * pool_strides[0], state, inside, eviction_policy="evict_first")
        o = tl.where(slot >= 0, tl.sum(state * query[:, None], 0) * (_norm(query, cfg) * scale), 0.0)
        tl.store(out + ((batch * length + token) * heads + head) * cfg.value_size + values, o, values < cfg.value_size)


def step(plan: Plan, p: Step) -> list[Any]:
    (out,), (batch, length, heads, _) = p.new_results(), p.v.shape
    key_size, value_size = int(p.q.shape[3]), int(p.v.shape[3])
    keys = power_of_two(key_size, 16)
    block = min(_STATE_TILE // keys, power_of_two(value_size, 16))
    cfg = _Config(key_size, value_size, keys, block, *gates.gate_kind(p), p.normalize_qk)
    plan.launch(
        _advance, batch * heads * ceil_div(value_size, block), cfg, q=readable(plan, p.q), k=readable(plan, p.k),
        v=readable(plan, p.v), **gates.gate_arguments(plan, p), scale=p.query_scale, pool=p.state, out=out,
        slots=plan.dense(p.slots), token_slots=plan.dense(p.token_slots), pool_size=p.state.shape[0], length=length,
        heads=heads, group=heads // p.q.shape[2],
    )  # fmt: skip
    return [out]
