"""The checks that the delta rule and linear attention share."""

from torch import Tensor

from seqmix.runtime import checks, sequences
from seqmix.runtime.slots import StatePool


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int]:
    """Returns the shape of what has one number for each token and value head."""
    (batch, length, key_heads, _), (_, _, heads, value_size) = q.shape, v.shape
    checks.check_shape("k", k, "like q", q.shape)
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


def check_step(q: Tensor, v: Tensor, pool: StatePool, cu_seqlens: Tensor | None, out: Tensor | None) -> None:
    state = pool.state
    checks.check_float("state", state, q.device)
    shape = *state.shape[:1], v.shape[2], q.shape[3], v.shape[3]
    checks.check_shape("state", state, "[slots, value heads, K, V]", shape)
    checks.check_out(out, v, v.shape)
    pool.check(q, cu_seqlens)


def checked_scale(scale: float | None, q: Tensor) -> float | None:
    return None if scale is None else checks.check_number("scale", scale, q)
