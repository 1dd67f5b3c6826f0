"""An indexer's scores, as long as its code keeps to the form that `select_keys` has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.hf.deferred import Deferred, as_stock
from seqmix.ops.select import reference
from seqmix.picks.indexer import MAX_SIZE


class Scores(Deferred):
    """`factor * weights * relu(q . k)`, of [batch, queries, heads, keys] until the heads are summed."""

    def __init__(self, q: Tensor, k: Tensor) -> None:
        self.q, self.k, self.factor, self.has_relu = q, k, 1.0, False
        self.weights: Tensor | None = None
        self.is_summed = self.keeps_axis = False

    def dense(self) -> Tensor:
        x = torch.matmul(self.q, self.k.mT.unsqueeze(1)) * self.factor
        x = x.relu() if self.has_relu else x
        x = x if self.weights is None else x * self.weights[..., None]
        return x.sum(2, keepdim=self.keeps_axis) if self.is_summed else x

    def can_weigh(self, weights: Any, axis: int) -> bool:
        """By a number for each query and head, with an axis of size 1 added there."""
        shape = list(self.q.shape[:3])
        shape.insert(axis, 1)
        return type(weights) is Tensor and list(weights.shape) == shape and self.weights is None and not self.is_summed

    def relu(self) -> Any:
        return self.replaced(has_relu=True) if self.weights is None and not self.is_summed else self.dense().relu()

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int | float) and other > 0:
            return self.replaced(factor=self.factor * other)
        return self.replaced(weights=other[..., 0]) if self.can_weigh(other, 3) else self.dense() * as_stock(other)

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if isinstance(other, int | float) and other > 0 else self.dense() / as_stock(other)

    def sum(self, dim: Any = None, **others: Any) -> Any:
        is_over_heads = dim in (2, -2) and not others and not self.is_summed
        return self.replaced(is_summed=True) if is_over_heads else self.dense().sum(dim, **others)

    def squeeze(self, dim: int) -> Any:
        return self.replaced(keeps_axis=False) if self.keeps_axis and dim in (2, -2) else self.dense().squeeze(dim)


def matmul(a: Any, b: Any) -> Any:
    if isinstance(b, Scores) and b.can_weigh(a, 2):
        return b.replaced(weights=a[:, :, 0], is_summed=True, keeps_axis=True)
    if (
        type(a) is type(b) is Tensor
        and a.dim() == b.dim() == 4
        and b.shape[:2] == (len(a), 1)
        and b.shape[2] <= MAX_SIZE
    ):
        return Scores(a, b[:, 0].mT)
    return torch.matmul(as_stock(a), as_stock(b))


def relu(x: Any, inplace: bool = False) -> Any:
    return x.relu() if isinstance(x, Scores) and not inplace else F.relu(as_stock(x), inplace)


def queries_of(scores: Any) -> int:
    return scores.q.shape[1] if isinstance(scores, Scores) else scores.shape[-2]


def choose(scores: Any, ranges: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """As `select_keys` with `key_ranges`. Indexers widen 16-bit inputs for their products, and `dtype` undoes that."""
    if isinstance(scores, Scores) and scores.is_summed and not scores.keeps_axis:
        q, k = scores.q.to(dtype), scores.k.to(dtype)
        return seqmix.select_keys(q, k, scores.weights, count=count, relu=scores.has_relu, key_ranges=ranges)
    x, (first, end) = as_stock(scores), ranges.unbind(-1)
    own = x.gather(2, (first[..., None] + torch.arange(x.shape[2], device=x.device)).clamp(max=x.shape[2] - 1))
    return reference.choose(own.flatten(0, 1)[:, None], (end - first).flatten(), count=count).unflatten(0, x.shape[:2])
