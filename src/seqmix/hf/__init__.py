"""Switching a transformers model's token mixers to seqmix."""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from seqmix.hf import mixers, routes, switch, verification

__all__ = ["Report", "disable", "enable"]

_IMPLEMENTATION, _WANTED = "seqmix", "_seqmix_wanted"


@dataclass
class Report:
    """The names of the parts that now run on seqmix, and for those that could not, why.

    One entry, "attention", stands for all attention layers that `left` does not name.
    """

    replaced: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(
            [f"replaced {name}" for name in self.replaced] + [f"left {n}: {why}" for n, why in self.left.items()]
        )


def enable(model: nn.Module, *, verify: bool = False) -> Report:
    """Run a model's attention, recurrences, convolutions and gated norms on seqmix. Other models are unaffected.

    Its parameters, state dict and config stay as they are. Calling this twice is the same as once.

    Args:
        model: a transformers model, or a PEFT model around one.
        verify: first compare its plain, padded and packed logits on a few tokens with those it had before, and leave
            to transformers every kind of layer with which they differ.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    _accept_implementation_name()
    disable(model)
    routes.reroute.known.clear()  # other libraries patch transformers' functions
    parts = mixers.find(model)
    if verify:
        verification.settle(model, parts)
    switch.on(model, parts)

    report = Report()
    attention = [part for part in parts if part.job == routes.ATTENTION]
    if any(part.replacements for part in attention):
        report.replaced.append("attention")
    elif attention:
        report.left["attention"] = str(attention[0].left)
    report.replaced += [part.name for part in parts if part.replacements and part.job != routes.ATTENTION]
    report.left |= {part.name: part.left for part in parts if part.left}
    return report


def disable(model: nn.Module) -> None:
    """Undo `enable`."""
    switch.off(model)


@functools.cache
def _accept_implementation_name() -> None:
    """Make `attn_implementation="seqmix"` mean transformers' default and then `enable`: never attention alone."""
    from transformers import PreTrainedModel

    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def choose_or_enable(self: Any, requested_attention: str | None, is_init_check: bool = False) -> str:
        if requested_attention != _IMPLEMENTATION:
            return choose(self, requested_attention, is_init_check)
        if is_init_check:
            vars(self)[_WANTED] = True
        else:
            enable(self)
        return choose(self, None, is_init_check)

    @functools.wraps(finish)
    def finish_and_enable(self: Any) -> None:
        finish(self)
        if vars(self).pop(_WANTED, False):
            enable(self)

    PreTrainedModel.get_correct_attn_implementation = choose_or_enable
    PreTrainedModel.post_init = finish_and_enable
