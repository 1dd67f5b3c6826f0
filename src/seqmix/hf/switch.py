"""Putting a model's parts on seqmix, together with the masks and the packing that they need."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from seqmix.hf import methods, mixers, notices, packing, routes
from seqmix.hf.methods import Around
from seqmix.hf.mixers import Part


def off(model: nn.Module) -> None:
    for module in model.modules():
        methods.restore(module)


def on(model: nn.Module, parts: list[Part]) -> None:
    from transformers import GenerationMixin, PreTrainedModel, masking_utils

    jobs = {module: mixers.jobs_of(module) for module in model.modules()}
    for part in parts:
        for module, name, around in part.replacements:
            methods.replace(module, name, around and Around(around))
    number, mixing = next(notices.numbers), {part.module for part in parts}
    for module in jobs:
        below = set(module.modules())
        own = [part for part in parts if part.module in below]
        if own:
            vars(module)[notices.NUMBER] = number
        if not own or module in mixing:
            continue
        # Masks change only for attention that is switched.
        attends = any(part.replacements and part.job == routes.ATTENTION for part in own)
        masking = [name for name, found in jobs[module].items() if found == {routes.MASK} and attends]
        for name in masking:
            if name != "forward":
                methods.replace(module, name)
        if attends and isinstance(module, GenerationMixin) and not hasattr(module, "create_masks_for_generate"):
            methods.replace(module, "create_masks_for_generate", default=masking_utils.create_masks_for_generate)
        for name in ("reset_kernels", "set_use_kernels"):
            if isinstance(module, PreTrainedModel) and methods.function_of(module, name):
                methods.replace(module, name, Around(methods.keeping, only_observes=True))
        if (masking or isinstance(module, PreTrainedModel)) and (forward := methods.function_of(module, "forward")):
            nested = {
                x for inner in below - mixing - {module} if isinstance(inner, PreTrainedModel) for x in inner.modules()
            }
            direct = [part for part in own if part.module not in nested]
            around = partial(packing.around_model, _describe(forward, direct, attends))
            methods.replace(module, "forward", Around(around, only_observes=True))


def _describe(forward: Any, parts: list[Part], attends: bool) -> packing.Model:
    """`parts` are those that the model runs itself, and not through a model inside it."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    keywords: tuple[str, ...] = ()
    recurrent = [part for part in parts if part.job not in (routes.ATTENTION, routes.INDEXER, "norm")]
    if any(part.replacements for part in recurrent) and any(x.kind == x.VAR_KEYWORD for x in parameters):
        # transformers' own recurrent code raises on `seq_idx`.
        keywords = (packing.KEYWORD,) if any(part.left for part in recurrent) else (packing.KEYWORD, "seq_idx")
    leaking = ", ".join(sorted({type(part.module).__name__ for part in parts if part.leaks}))
    warning = leaking and f"the input is packed, and sequences may leak into each other in {leaking}, which seqmix left"
    runs_attention = any(part.replacements and part.job == routes.ATTENTION for part in parts)
    return packing.Model(tuple(x.name for x in parameters), keywords, warning, attends, runs_attention)
