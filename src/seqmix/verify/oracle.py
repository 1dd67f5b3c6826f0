"""The operators' definitions behind the public functions' signatures, packed batches included."""

import functools
import operator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention import reference as attention_reference
from seqmix.ops.beta import reference as beta_reference
from seqmix.ops.conv import reference as conv_reference
from seqmix.ops.delta import reference as delta_reference
from seqmix.ops.linear import reference as linear_reference
from seqmix.ops.norm import reference as norm_reference
from seqmix.ops.scan import reference as scan_reference

beta_sigmoid = beta_reference.beta_sigmoid
gated_rms_norm = norm_reference.gated_rms_norm


def _spans(cu_seqlens: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(cu_seqlens.tolist())]


def _joined(parts: list[Tensor], spans: list[slice], total: int, dim: int) -> Tensor:
    """The sequences' results side by side, with zeros for the tokens outside them."""
    shape = parts[0].shape
    before, after = (
        parts[0].new_zeros(*shape[:dim], n, *shape[dim + 1 :]) for n in (spans[0].start, total - spans[-1].stop)
    )
    return torch.cat([before, *parts, after], dim)


def _recurrence(
    definition: Any, tensors: list[Any], time: int, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if cu_seqlens is None:
        return definition(*tensors, initial_state=initial_state, **options)
    spans, results = _spans(cu_seqlens), []
    for i, span in enumerate(spans):
        own = [None if x is None else x.narrow(time, span.start, span.stop - span.start) for x in tensors]
        results.append(
            definition(*own, initial_state=None if initial_state is None else initial_state[i : i + 1], **options)
        )
    outputs, states = zip(*results)
    return _joined(list(outputs), spans, tensors[0].shape[time], time), torch.cat(states)


def scan(
    gates: Tensor, inputs: Tensor, *, dim: int = 1, initial_state: Tensor | None = None, return_state: bool = False,
    cu_seqlens: Tensor | None = None, deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    tensors, options = [gates.expand_as(inputs), inputs], {"dim": dim, **options}
    results = _recurrence(scan_reference.scan, tensors, dim % inputs.dim(), initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def causal_conv(
    x: Tensor, *, initial_state: Tensor | None = None, return_state: bool = False, cu_seqlens: Tensor | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    results = _recurrence(conv_reference.causal_conv, [x], 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None = None, *,
    initial_state: Tensor | None = None, return_state: bool = False, cu_seqlens: Tensor | None = None,
    recompute: bool = False, deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    results = _recurrence(delta_reference.delta_rule, [q, k, v, beta, log_decay], 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None = None, *, beta: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, cu_seqlens: Tensor | None = None,
    recompute: bool = False, deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    if log_decay is not None and log_decay.dim() == 1:
        log_decay = log_decay.expand(v.shape[:3])
    tensors = [q, k, v, log_decay, beta]
    results = _recurrence(linear_reference.linear_attention, tensors, 1, initial_state, cu_seqlens, options)
    return results if return_state else results[0]


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: Any = None, block_mask: Any = None, kept: Tensor | None = None,
    alibi_slopes: Tensor | None = None, cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None, key_mask: Tensor | None = None, return_lse: bool = False,
    deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """`kept` is the dropout mask, as `return_probs` gives it."""
    if window is not None:
        sides = (window - 1, window - 1) if isinstance(window, int) else window
        options["window"] = tuple(None if side == -1 else side for side in sides)

    def run(sequences: slice, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        def own(x: Tensor | None, rank: int) -> Tensor | None:
            return x if x is None or x.dim() < rank or x.shape[0] == 1 else x[sequences]

        queries, keys = rows.stop - rows.start, columns.stop - columns.start
        masks = [] if block_mask is None else [own(block_mask.to_dense(queries, keys), 4)]
        if key_ranges is not None:
            key = torch.arange(columns.start, columns.stop, device=q.device)
            masks.append((key >= key_ranges[:, None, rows, :1]) & (key < key_ranges[:, None, rows, 1:]))
        if key_mask is not None:
            masks.append(key_mask[:, None, None, columns])
        return attention_reference.attention(
            q[:, rows], k[:, columns], v[:, columns],
            mask=functools.reduce(operator.and_, masks) if masks else None,
            kept=None if kept is None else kept[sequences, :, :queries, :keys],
            alibi_slopes=own(alibi_slopes, 2), **options,
        )  # fmt: skip

    if cu_seqlens is None:
        out, lse = run(slice(None), slice(0, q.shape[1]), slice(0, k.shape[1]))
    else:
        spans, key_spans = _spans(cu_seqlens), _spans(cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)
        outs, sums = zip(*(run(slice(i, i + 1), *pair) for i, pair in enumerate(zip(spans, key_spans))))
        out, lse = _joined(list(outs), spans, q.shape[1], 1), _joined(list(sums), spans, q.shape[1], 2)
    return (out, lse) if return_lse else out
