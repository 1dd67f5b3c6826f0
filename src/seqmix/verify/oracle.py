"""The operators' definitions behind the public functions' signatures, packed batches included."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from seqmix.verify import registry


def __getattr__(operator: str) -> Any:
    """`oracle.attention` is that operator's definition in the registry."""
    return registry.entry(operator).definition


def spans_of(cu_seqlens: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(cu_seqlens.tolist())]


def joined(parts: list[Tensor], spans: list[slice], total: int, dim: int) -> Tensor:
    """The sequences' results side by side, with zeros for the tokens outside them."""
    shape = parts[0].shape
    before, after = (
        parts[0].new_zeros(*shape[:dim], n, *shape[dim + 1 :]) for n in (spans[0].start, total - spans[-1].stop)
    )
    return torch.cat([before, *parts, after], dim)


def by_sequence(
    definition: Any, tensors: list[Any], time: int, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A recurrence's output and final states, from its definition for a dense batch."""
    if cu_seqlens is None:
        return definition(*tensors, initial_state=initial_state, **options)
    spans, results = spans_of(cu_seqlens), []
    for i, span in enumerate(spans):
        own = [None if x is None else x.narrow(time, span.start, span.stop - span.start) for x in tensors]
        results.append(
            definition(*own, initial_state=None if initial_state is None else initial_state[i : i + 1], **options)
        )
    outputs, states = zip(*results)
    return joined(list(outputs), spans, tensors[0].shape[time], time), torch.cat(states)
