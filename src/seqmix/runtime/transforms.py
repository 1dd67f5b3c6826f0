"""The operators under `torch.func`: `vmap` and first derivatives in reverse mode work, and the rest is refused."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

NO_SECOND_DERIVATIVES = "seqmix has no second derivatives"
NO_FORWARD_MODE = "seqmix has no forward-mode derivatives"


def refuse_tangent(name: str, x: Tensor | None) -> None:
    if x is not None and forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError(f"{name} must have no tangent, as {NO_FORWARD_MODE}, got one")


def looped(function: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """A rule for `vmap`: one call for each entry."""

    def entry(x: Any, axis: Any, i: int) -> Any:
        if isinstance(x, (list, tuple)):
            return [entry(part, own, i) for part, own in zip(x, axis or [None] * len(x))]
        return x if axis is None else x.select(axis, i)

    def batched(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        if info.batch_size == 0:
            raise ValueError("vmap over a seqmix operator must have at least one entry, got 0")
        calls = [function(*entry(arguments, axes, i)) for i in range(info.batch_size)]
        kind: Any = type(calls[0])
        return kind(torch.stack(parts) for parts in zip(*calls)), kind(0 for _ in calls[0])

    return batched


def _no_tangents(ctx: Any, *tangents: Any) -> NoReturn:
    raise NotImplementedError(NO_FORWARD_MODE)


class _Last(torch.autograd.Function):
    """Calls an op whose results have no derivative. `torch.func.grad` records its backward, in case one is wanted."""

    generate_vmap_rule = True
    jvp = staticmethod(_no_tangents)

    @staticmethod
    def forward(op: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(op(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is needed."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(NO_SECOND_DERIVATIVES)


def function(operator: Any) -> Any:
    """An operator as the kind of `autograd.Function` that `torch.func` accepts."""

    def backward_op(kept: Sequence[Tensor], grads: Sequence[Tensor | None], *fields: Any) -> Any:
        def op(*flat: Any) -> Any:
            split = len(kept) + len(grads)
            return operator.backward_op(flat[: len(kept)], flat[len(kept) : split], *flat[split:])

        return _Last.apply(op, *kept, *grads, *fields)

    methods = {
        "forward": staticmethod(lambda *fields: tuple(operator.op(*fields))),
        "setup_context": staticmethod(operator.keep),
        "backward": staticmethod(lambda ctx, *grads: operator.gradients(ctx, grads, backward_op)),
        "jvp": staticmethod(_no_tangents),
        "vmap": staticmethod(looped(lambda *fields: made.apply(*fields))),
    }
    made: Any = type(f"seqmix_{operator.name}_transformable", (torch.autograd.Function,), methods)
    return made
