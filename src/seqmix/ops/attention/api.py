"""`seqmix.attention`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention.block_mask import BlockMask
from seqmix.ops.attention.dropout import Stream, new_seed
from seqmix.ops.attention.eager import probabilities
from seqmix.ops.attention.ops import OPERATOR
from seqmix.ops.attention.problem import MAX_HEAD_SIZE, UNLIMITED, Problem
from seqmix.runtime import backends, checks, sequences

Window = int | tuple[int | None, int | None] | None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    key_ranges: Tensor | None = None,
    key_mask: Tensor | None = None,
    block_mask: BlockMask | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact softmax attention, in memory linear in the length.

    The last query of a sequence is aligned with its last key. A query sees the keys that all masks allow, and gives
    zeros if there is none.

    Args:
        q: [batch, queries, H, D].
        k: [batch, keys, HK, D]. Each key head serves H / HK consecutive query heads.
        v: [batch, keys, HK, DV].
        causal: a query sees no key after its own position.
        scale: multiplies q . k. D ** -0.5 by default.
        window: (left, right): how many keys a query sees on each side of its own position, None or -1 for all.
            A number n stands for (n - 1, n - 1): with `causal`, the last n keys.
        key_ranges: [batch, queries, 2] integers (first, end): a query sees only the keys first <= j < end. In a packed
            batch too, j counts along the time axis of `k`.
        key_mask: [batch, keys] booleans: which keys are real.
        block_mask: the blocks that may attend. For a packed batch it must cover the longest sequence.
        dropout: the probability of dropping a weight, drawn from PyTorch's generator for the device.
        softcap: replace each scaled score s by `softcap * tanh(s / softcap)`.
        alibi_slopes: [H] or [sequences, H]. After the softcap, subtract slope times distance from each score.
        sinks: [H]. One more score in every row, which takes weight and has no value.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose batch size is 1.
        cu_seqlens_k: the keys' boundaries, where they differ from the queries'.
        return_lse: also return the log-sum-exp of each row's scores, [batch, H, queries] in float32.
        return_probs: for inspection, also return the weights before dropout and the booleans that say which were
            kept, each [sequences, H, queries, keys] and padded to the longest sequence. They have no gradient.
        deterministic: make gradients repeat, and a sequence's results independent of its batch, bit for bit.
        backend: "hopper", "triton" or "eager", to force one.

    Returns:
        The output [batch, queries, H, DV]; or a tuple of it and whichever of lse, weights and kept were asked for.
    """
    q, k, v = checks.checked_qkv(q, k, v, MAX_HEAD_SIZE, MAX_HEAD_SIZE)
    check_keys(q, k, v)
    if key_ranges is not None or key_mask is not None:
        checks.check_integers("key_ranges", key_ranges, q.device, "[batch, queries, 2]", (*q.shape[:2], 2))
        checks.check_booleans("key_mask", key_mask, q.device, "[batch, keys]", k.shape[:2])
    cu_seqlens_k = _checked_packing(q, k, cu_seqlens, cu_seqlens_k)
    count = sequences.count(q.shape[0], cu_seqlens)
    alibi_slopes, scale, softcap = checked_scores(q, count, alibi_slopes, sinks, scale, softcap)
    dropout, stream = dropout if isinstance(dropout, Stream) else (dropout, 0)
    dropout = checked_dropout(dropout)
    left, right = checked_window(window)
    blocks = None if block_mask is None else _checked_blocks(block_mask, q, k.shape[1], count, cu_seqlens is not None)
    backend = backends.requested(backend)

    problem = Problem(
        q, k, v,
        alibi_slopes,
        sinks,
        key_ranges, key_mask, blocks,
        new_seed(q.device, stream) if dropout > 0 else None,
        cu_seqlens, cu_seqlens_k,
        scale,
        left, 0 if causal else right,
        *((0, 0) if block_mask is None else block_mask.block_shape),
        dropout,
        softcap,
        checks.deterministic(deterministic),
        backend,
    )  # fmt: skip
    out, lse = OPERATOR(problem)
    extras = ((lse,) if return_lse else ()) + (probabilities(problem) if return_probs else ())
    return (out, *extras) if extras else out


def check_keys(q: Tensor, k: Tensor, v: Tensor) -> None:
    (batch, _, heads, size), (key_batch, keys, key_heads, key_size), (*of_values, value_size) = (
        q.shape,
        k.shape,
        v.shape,
    )
    if key_batch != batch or key_size != size or of_values != [batch, keys, key_heads]:
        checks.check_shape("k", k, "[batch, keys, key heads, D]", (batch, keys, key_heads, size))
        checks.check_shape("v", v, "[batch, keys, key heads, DV]", (batch, keys, key_heads, value_size))
    if heads % key_heads != 0:
        raise ValueError(f"q must have a multiple of the {key_heads} heads of k and v, got {heads}")


def checked_scores(
    q: Tensor, count: int, slopes: Tensor | None, sinks: Tensor | None, scale: float | None, softcap: float | None
) -> tuple[Tensor | None, float | None, float | None]:
    """The slopes with two axes, the scale and the softcap."""
    if slopes is not None:
        heads, meaning = q.shape[2], "[heads] or [sequences, heads]"
        checks.check_optional("alibi_slopes", slopes, q.device, meaning, (heads,), (count, heads))
        slopes = slopes.reshape(-1, heads)
    if sinks is not None:
        checks.check_optional("sinks", sinks, q.device, "[heads]", (q.shape[2],))
    if softcap is not None and checks.check_number("softcap", softcap, q) != 0:
        if softcap < 0 or (softcap < checks.SMALLEST and q.dtype != torch.float64):
            raise ValueError(f"softcap must be at least {checks.SMALLEST}, or 0 or None for no cap, got {softcap}")
    scale = None if scale is None else checks.check_number("scale", scale, q)
    return slopes, scale, float(softcap) if softcap else None


def _checked_packing(q: Tensor, k: Tensor, cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None) -> Tensor | None:
    """The keys' boundaries."""
    if cu_seqlens is None:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k needs the queries' boundaries too, got cu_seqlens=None")
        return None
    checks.check_cu_seqlens("cu_seqlens", cu_seqlens, q.device, q.shape[0])
    if cu_seqlens_k is None:
        if k.shape[1] != q.shape[1]:
            raise ValueError(f"cu_seqlens_k is needed for {q.shape[1]} queries and {k.shape[1]} keys, got None")
        return cu_seqlens
    checks.check_cu_seqlens("cu_seqlens_k", cu_seqlens_k, q.device, q.shape[0])
    checks.check_shape("cu_seqlens_k", cu_seqlens_k, "like cu_seqlens", cu_seqlens.shape)
    return cu_seqlens_k


def checked_dropout(dropout: float) -> float:
    if not 0 <= checks.check_number("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return float(dropout)


def checked_window(window: Any) -> tuple[int, int]:
    if window is None:
        return UNLIMITED, UNLIMITED
    sides = (window - 1, window - 1) if checks.is_integer(window) and window > 0 else window
    if isinstance(sides, (tuple, list)) and len(sides) == 2:
        left, right = (-1 if side is None else side for side in sides)
        if checks.is_integer(left) and checks.is_integer(right) and left >= -1 and right >= -1:
            return _side(left), _side(right)
    raise ValueError(f"window must be a positive integer, or (left, right) of integers >= -1 or None, got {window!r}")


def _side(keys: int) -> int:
    return UNLIMITED if keys < 0 else min(checks.checked_integer("window", keys + 0, 0, None), UNLIMITED)


def _checked_blocks(block_mask: BlockMask, q: Tensor, keys: int, count: int, packed: bool) -> Tensor:
    """The mask's tensor, with four axes."""
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a seqmix.BlockMask, got {type(block_mask).__name__}")
    blocks, (rows, columns) = block_mask.blocks, block_mask.block_shape
    checks.check_tensor("block_mask", blocks, q.device)
    blocks = blocks[(None,) * (4 - blocks.dim())]
    shape, needed = blocks.shape, (count, q.shape[2], (q.shape[1] + rows - 1) // rows, (keys + columns - 1) // columns)
    shared_or_own = (shape[0] == 1 or shape[0] == count) and (shape[1] == 1 or shape[1] == needed[1])
    if not shared_or_own or not (packed or shape[2:] == needed[2:]):
        raise ValueError(
            f"block_mask must have shape [sequences, heads, query blocks, key blocks] = {list(needed)}, "
            f"whose first two sizes may be 1 or absent, got {list(block_mask.blocks.shape)}"
        )
    return blocks
