"""Operators that compiled code keeps even if their results are unused, and never runs twice."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from seqmix.runtime import private
from seqmix.runtime.registration import LIBRARY


def _save_all(*call: Any, **keywords: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


_SAVING = functools.partial(create_selective_checkpoint_contexts, _save_all)
_LAST_TOKEN = "_seqmix_last_token"


class Effect:
    """`op` is the `torch.library.custom_op`, on which to register a fake and a gradient."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.op = torch.library.custom_op(f"seqmix::{function.__name__.lstrip('_')}", function, mutates_args=())
        self.op.register_effect(torch.library.EffectType.ORDERED)
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any) -> Any:
        return _once(self.op, arguments)


class Collective:
    """An effect that also keeps its place among all others of this class. `function` returns one tensor.

    Inductor may reorder effects, and ranks compile different graphs, so their orders could differ. Here the order is a
    data dependency. While a graph is recorded, each call takes a token that the call before it returned.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        name, schema = function.__name__, torch.library.infer_schema(function, mutates_args=())
        chained_schema = f"(Tensor? after, {schema[1:].rpartition(' -> ')[0]} -> (Tensor, Tensor)"
        self._chained = torch.library.custom_op(
            f"seqmix::{name}_after", _with_token(function), mutates_args=(), schema=chained_schema
        )
        self._chained.register_effect(torch.library.EffectType.ORDERED)
        # Dynamo records this op whole. AOTAutograd, which sees both directions in the order of their calls, runs it.
        LIBRARY.define(f"{name}_in_order{schema}")
        LIBRARY.impl(f"{name}_in_order", self._in_order, "CompositeImplicitAutograd")
        self.op, self.__doc__ = getattr(torch.ops.seqmix, f"{name}_in_order").default, function.__doc__

    def __call__(self, *arguments: Any) -> Tensor:
        return _once(self.op, arguments)

    def register_fake(self, fake: Callable[..., Tensor]) -> None:
        self._chained.register_fake(_with_token(fake))

    def register_gradient(self, gradient: Callable[..., Tensor]) -> None:
        """Only the first argument has one. `gradient` takes that of the result, and the other arguments."""

        def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
            ctx.options = inputs[2:]

        def backward(ctx: Any, d_result: Tensor, d_token: Any) -> tuple[Tensor | None, ...]:
            return None, gradient(d_result, *ctx.options), *[None] * len(ctx.options)

        self._chained.register_autograd(backward, setup_context=keep)

    def _in_order(self, *arguments: Any) -> Tensor:
        trace = private.current_trace()
        result, token = self._chained(getattr(trace, _LAST_TOKEN, None), *arguments)
        # A checkpoint that is recomputed hands back the forward's token, which is no longer the last.
        if trace is not None and not (torch.is_grad_enabled() and private.backward_pass() >= 0):
            setattr(trace, _LAST_TOKEN, token)
        return result


def _with_token(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def chained(after: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
        result = function(*arguments)
        return result, result.new_empty(1, dtype=torch.int32)  # which nothing reads

    return chained


def _once(op: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return op(*arguments)
    # A compiled checkpoint around this call would try to repeat the effect, and fail. The innermost policy decides.
    return checkpoint(lambda: op(*arguments), use_reentrant=False, context_fn=_SAVING)
