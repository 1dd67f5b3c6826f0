"""`seqmix.attention`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention.block_mask import BlockMask
from seqmix.ops.attention.dropout import NO_DROPOUT, Dropout, Stream, checked_dropout, new_seed
from seqmix.ops.attention.eager import probabilities
from seqmix.ops.attention.masks import NO_MASK, Mask, Window, WindowSize
from seqmix.ops.attention.ops import OPERATOR
from seqmix.ops.attention.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE, Problem
from seqmix.runtime import backends, checks, private, sequences
from seqmix.softmax.scores import Scores

_PLAIN_SCORES = Scores()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: WindowSize = None,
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
    q, k, v = checked_qkv(q, k, v)
    mask, scores = NO_MASK, _PLAIN_SCORES  # building a group costs the host half a microsecond
    if key_ranges is not None or key_mask is not None or block_mask is not None:
        mask = Mask(key_ranges=key_ranges, key_mask=key_mask)
        mask.check(q, k)
    cu_seqlens_k = checks.checked_packing(q, k, cu_seqlens, cu_seqlens_k)
    if scale is not None or softcap is not None or alibi_slopes is not None or sinks is not None:
        scores = Scores(scale=scale, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks)
        scores.check(q, sequences.count(q.shape[0], cu_seqlens))
    dropout, stream = dropout if isinstance(dropout, Stream) else (dropout, 0)
    dropout = checked_dropout(dropout)
    if block_mask is not None:
        mask.set_blocks(block_mask, q, k.shape[1], sequences.count(q.shape[0], cu_seqlens), cu_seqlens is not None)
    problem = Problem(
        q=q, k=k, v=v, scores=scores, window=Window.checked(window, causal), mask=mask, cu_seqlens=cu_seqlens,
        cu_seqlens_k=cu_seqlens_k, deterministic=checks.deterministic(deterministic),
        backend=backends.requested(backend),
        dropout=Dropout(seed=new_seed(q.device, stream), probability=dropout) if dropout > 0 else NO_DROPOUT,
    )  # fmt: skip
    out, lse = OPERATOR(problem)
    extras = ((lse,) if return_lse else ()) + (probabilities(problem) if return_probs else ())
    return (out, *extras) if extras else out


def checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """After autocast, under which values that are the keys' first channels stay so."""
    given_k, given_v = k, v
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    if k is not given_k and not torch.compiler.is_compiling() and private.is_first_channels(given_v, given_k):
        v = k[..., : v.shape[3]]
    batch, _, heads, size = q.shape
    key_batch, keys, key_heads, key_size = k.shape
    value_batch, values, value_heads, value_size = v.shape
    if key_batch != batch or key_size != size or value_batch != batch or values != keys or value_heads != key_heads:
        checks.check_shape("k", k, "[batch, keys, key heads, D]", (batch, keys, key_heads, size))
        checks.check_shape("v", v, "[batch, keys, key heads, DV]", (batch, keys, key_heads, value_size))
    if heads % key_heads != 0:
        raise ValueError(f"q must have a multiple of the {key_heads} heads of k and v, got {heads}")
    return q, k, v
