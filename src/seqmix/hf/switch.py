"""Putting a model's parts on seqmix, together with the masks and the packing that they need."""

import dis
import inspect
from functools import partial
from typing import Any

from torch import nn

from seqmix.hf import methods, mixers, notices, origins, packing, padding, routes, splitting, states
from seqmix.hf.methods import Around
from seqmix.hf.mixers import Part
from seqmix.hf.split import IS_SPLIT, Ranks


def off(model: nn.Module) -> None:
    for module in model.modules():
        methods.restore(module)
        vars(module).pop(IS_SPLIT, None)
        vars(module).pop(states.IS_EXACT, None)


def defer(parts: list[Part], exact: bool) -> None:
    """Make the parts keep deferred states, once they are on. If `exact`, refuse a model with one that cannot be."""
    mixing = [part for part in parts if part.job != "norm"]
    able = {routes.DELTA_RULE, routes.LINEAR}
    for part in mixing if exact else ():
        is_known = part.job in (routes.ATTENTION, routes.CONVOLUTION) or (part.job in able and _mixer_of(part))
        if part.left or not is_known:
            why = part.left or "seqmix has no deterministic step for its kind"
            raise ValueError(f"deterministic=True cannot serve {part.name}, as {why}")
    for part in mixing:
        if part.job == routes.ATTENTION and exact:
            vars(part.module)[states.IS_EXACT] = True
        if part.job in able and (around := _mixer_of(part)):
            changed = partial(padding.around_mixer, around.args[0], partial(states.around, exact, around.args[1]))
            part.replacements = [(x, name, changed if own is around else own) for x, name, own in part.replacements]


def _mixer_of(part: Part) -> Any:
    """Its `padding.around_mixer`, if it has one."""
    return next((x for _, _, x in part.replacements if getattr(x, "func", None) is padding.around_mixer), None)


def on(model: nn.Module, parts: list[Part], ranks: Ranks | None = None) -> None:
    from transformers import GenerationMixin, PreTrainedModel, masking_utils

    jobs = {module: mixers.jobs_of(module) for module in model.modules()}
    unsplit = None if ranks is None else Around(methods.plainly, is_needed=True)
    for part in parts:
        for module, name, around in part.replacements:
            methods.replace(module, name, Around(around, is_needed=ranks is not None) if around else unsplit)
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
            own_ranks = ranks if splitting.takes_tokens(module) else None
            around = partial(packing.around_model, _describe(forward, direct, attends, own_ranks))
            methods.replace(module, "forward", Around(around, only_observes=True))
        elif (forward := methods.function_of(module, "forward")) and _needs_carrier(forward, own):
            around = partial(packing.around_block, tuple(inspect.signature(forward).parameters)[1:])
            methods.replace(module, "forward", Around(around))


def _needs_carrier(forward: Any, parts: list[Part]) -> bool:
    """Whether it runs only Mamba-1's layers, and takes keywords that it never reads."""
    if not parts or any(part.job != routes.SELECTIVE or part.left for part in parts) or not origins.is_stock(forward):
        return False
    loaded = [str(op.argval) for op in dis.get_instructions(inspect.unwrap(forward)) if "LOAD" in op.opname]
    takes = {"attention_mask", "kwargs"} <= inspect.signature(forward).parameters.keys()
    return takes and not any("kwargs" in name for name in loaded)


def _describe(forward: Any, parts: list[Part], attends: bool, ranks: Ranks | None) -> packing.Model:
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
    return packing.Model(
        parameters=tuple(x.name for x in parameters), keywords=keywords, warning=warning, attends=attends,
        runs_attention=runs_attention, needs_carrier=_needs_carrier(forward, parts),
        ranks=ranks, shifts_labels="loss_function" in inspect.unwrap(forward).__code__.co_names,
    )  # fmt: skip
