"""Switching a transformers model's token mixers to seqmix."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from seqmix.hf import attention, packing, recurrent

__all__ = ["Report", "disable", "enable"]


@dataclass
class Report:
    """The names of the parts that now run on seqmix, and for those that could not, why."""

    replaced: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(
            [f"replaced {name}" for name in self.replaced] + [f"left {n}: {why}" for n, why in self.left.items()]
        )


def enable(model: nn.Module) -> Report:
    """Run a model's attention, delta rule, convolution, gated norm and RG-LRU on seqmix. Other models are unaffected.

    Its parameters and state dict stay as they are. Calling this twice is the same as once.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    disable(model)
    report = Report()
    outcomes = {"attention": attention.switch(model)}
    outcomes |= {name: recurrent.switch(module) for name, module in model.named_modules() if recurrent.is_mixer(module)}
    for name, refusal in outcomes.items():
        if refusal is None:
            report.replaced.append(name)
        else:
            report.left[name] = refusal
    packing.watch(model)
    return report


def disable(model: nn.Module) -> None:
    """Undo `enable`."""
    attention.restore(model)
    module: Any
    for module in model.modules():
        for undo in module.__dict__.pop("_seqmix_undo", []):
            delattr(module, undo) if isinstance(undo, str) else undo.remove()
