"""The checks that the delta rule and linear attention share."""

import torch
from torch import Tensor

from seqmix.chunked.pending import drafted_by_size
from seqmix.chunked.problem import Step
from seqmix.runtime import checks, sequences
from seqmix.runtime.precision import wide
from seqmix.runtime.slots import StatePool


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int]:
    """Returns the shape of what has one number for each token and value head."""
    batch, length, key_heads, _ = shape = q.shape
    value_batch, values, heads, value_size = v.shape
    if k.shape != shape or value_batch != batch or values != length:
        checks.check_shape("k", k, "like q", shape)
        checks.check_shape("v", v, "[batch, time, value heads, V]", (batch, length, heads, value_size))
    if heads % key_heads != 0:
        raise ValueError(f"v must have a multiple of the {key_heads} heads of q and k, got {heads}")
    return batch, length, heads


def check_sequences(q: Tensor, v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None:
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
    if initial_state is not None:
        shape = (sequences.count(q.shape[0], cu_seqlens), v.shape[2], q.shape[3], v.shape[3])
        checks.check_optional("initial_state", initial_state, q.device, "[sequences, value heads, K, V]", shape)


def check_step(
    q: Tensor, v: Tensor, pool: StatePool, cu_seqlens: Tensor | None, out: Tensor | None, keeps_drafts: bool
) -> None:
    state = pool.state
    checks.check_float("state", state, q.device)
    shape = *state.shape[:1], v.shape[2], q.shape[3], v.shape[3]
    checks.check_shape("state", state, "[slots, value heads, K, V]", shape)
    checks.check_out(out, v, v.shape)
    pool.check(q, cu_seqlens, keeps_drafts)


def check_deferral(p: Step) -> None:
    """Also fills in `drafted`."""
    deferral, pool, pending = p.deferral, p.pool, p.deferral.pending
    if pending is None:
        raise ValueError(f"{'fold' if deferral.fold else 'deterministic'}=True needs pending, got pending=None")
    checks.check_tensor("pending", pending, p.q.device)
    if pending.dtype not in (torch.uint8, torch.float32, torch.float64):
        raise TypeError(f"pending must be torch.uint8, torch.float32 or torch.float64, got {pending.dtype}")
    checks.check_shape(
        "pending", pending, "[slots, bytes]", (pool.state.shape[0], pending.shape[-1] if pending.dim() else 1)
    )
    deferral.drafted = drafted_by_size(p.pending_layout, pending.shape[1] * pending.element_size())
    if pool.token_slots is not None or pool.has_table:
        raise ValueError("pending keeps the drafts itself, and takes neither token_slots nor a table, got one of them")
    if deferral.deterministic and pool.state.dtype != wide(p.q):
        raise ValueError(f"state must be {wide(p.q)} for deterministic=True, got {pool.state.dtype}")
    if deferral.fold:
        others = {
            "cu_seqlens": p.cu_seqlens,
            "initial_slots": pool.initial_slots,
            "snapshot_slots": pool.snapshot_slots,
            "out": p.out,
        }
        given = [name for name, x in others.items() if x is not None] + ["tokens"] * (p.q.shape[1] != 0)
        if given:
            raise ValueError(f"fold=True only reads slots, and needs a time axis of 0, got {given[0]} too")


def checked_scale(scale: float | None, q: Tensor) -> float | None:
    return None if scale is None else checks.check_number("scale", scale, q)
