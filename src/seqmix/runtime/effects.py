"""Operators that compiled code keeps even if their results are unused, runs in order, and never runs twice."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def _save_all(*call: Any, **keywords: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


_SAVING = functools.partial(create_selective_checkpoint_contexts, _save_all)


class Effect:
    """`op` is the `torch.library.custom_op`, on which to register a fake and a gradient."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.op = torch.library.custom_op(f"seqmix::{function.__name__.lstrip('_')}", function, mutates_args=())
        self.op.register_effect(torch.library.EffectType.ORDERED)
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self.op(*arguments)
        # A compiled checkpoint around this call would try to repeat the effect, and fail. The innermost policy decides.
        return checkpoint(lambda: self.op(*arguments), use_reentrant=False, context_fn=_SAVING)
