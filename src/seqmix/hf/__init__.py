"""Switching a transformers model's token mixers to seqmix."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from seqmix.hf import by_name, mixers, routes, splitting, switch, verification
from seqmix.hf.split import Ranks

__all__ = ["Report", "disable", "enable"]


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


def enable(
    model: nn.Module,
    *,
    verify: bool | None = None,
    group: Any = None,
    deferred: bool = False,
    deterministic: bool = False,
) -> Report:
    """Run a model's attention, recurrences, convolutions and gated norms on seqmix. Other models are unaffected.

    Its parameters, state dict and config stay as they are. Calling this twice is the same as once.

    Args:
        model: a transformers model, or a PEFT model around one.
        verify: first compare its plain, padded and packed logits on a few tokens with those it had before, and leave
            to transformers every kind of layer with which they differ. By default this is done only on a transformers
            that is newer than seqmix has been tested with.
        group: a process group, across which the model's tokens are then split. Each rank passes its own run of them,
            rank 0 the first, with their `position_ids`.
        deferred: keep the states of the delta rule and of Mamba-2 deferred in the cache, for large batches.
        deterministic: make the mixers give the same bits in `generate` as in a forward over all the tokens.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    if deterministic and group is not None:
        raise ValueError("deterministic=True cannot go with a group, whose ranks split time, got both")
    disable(model)
    routes.reroute.known.clear()  # other libraries patch transformers' functions
    parts = mixers.find(model)
    if verify:
        verification.settle(model, parts)
    elif verify is None:
        verification.settle_if_untested(model, parts)
    if group is not None:
        splitting.guard(splitting.check(model, parts, group))
    if deferred or deterministic:
        switch.defer(parts, bool(deterministic))
    switch.on(model, parts, None if group is None else Ranks(group))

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


by_name.accept_in_transformers()
