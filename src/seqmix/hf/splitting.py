"""Which models can be split across ranks, and making sure at each call that their layers were."""

import inspect
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from seqmix.hf import mixers, routes
from seqmix.hf.methods import Function
from seqmix.hf.mixers import Part
from seqmix.hf.packing import KEYWORD, Carrier, Packing
from seqmix.hf.split import IS_SPLIT

_OPERATORS = {
    routes.CONVOLUTION: "causal_conv",
    routes.DELTA_RULE: "delta_rule",
    routes.LINEAR: "linear_attention",
    routes.SELECTIVE: "selective_scan",
}
_ROPES_BY_LENGTH = "dynamic", "longrope"


def takes_tokens(module: nn.Module) -> bool:
    """Whether it is a model of text. An image's encoder is not, and is never split."""
    return hasattr(type(module), "_supports_sdpa") and "input_ids" in inspect.signature(type(module).forward).parameters


def _takes_positions(module: nn.Module) -> bool:
    return takes_tokens(module) and "position_ids" in inspect.signature(type(module).forward).parameters


def _text_modules(module: nn.Module, name: str = "") -> dict[nn.Module, str]:
    if hasattr(type(module), "_supports_sdpa") and not takes_tokens(module):
        return {}
    children = (_text_modules(child, f"{name}.{own}".lstrip(".")) for own, child in module.named_children())
    return {module: name} | {x: path for found in children for x, path in found.items()}


def check(model: Any, parts: list[Part], group: Any) -> list[Part]:
    """Refuse a model that cannot be split. Returns the parts that would be."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group, got {type(group).__name__}")
    text = _text_modules(model)
    own = [part for part in parts if part.module in text and part.job != "norm"]
    reasons = [(part.name, part.module, why) for part in own if (why := _why_not_part(part, group))]
    reasons += [(name, module, why) for module, name in text.items() if (why := _why_not_module(module))]
    if not own or getattr(model.config, "is_encoder_decoder", False):
        reasons.append(("", model, "it is not a model of one run of tokens"))
    if any(part.job == routes.ATTENTION for part in own) and not any(map(_takes_positions, text)):
        reasons.append(("", model, "it takes no position_ids, and so counts positions from its own first token"))
    for name, module, why in reasons[:1]:
        place = f"{name} ({type(module).__name__})" if name else type(module).__name__
        raise ValueError(f"group must be None for this model, got one: {place} cannot be split across ranks, as {why}")
    return own


def guard(parts: list[Part]) -> None:
    for part in parts:
        if part.job == routes.ATTENTION:
            vars(part.module)[IS_SPLIT] = True
        else:
            jobs = frozenset[str]([part.job]).union(*mixers.jobs_of(part.module).values())
            needed = sorted(_OPERATORS[job] for job in jobs if job in _OPERATORS)
            part.replacements = [
                (module, name, partial(_guarded, needed, around) if name == "forward" else around)
                for module, name, around in part.replacements
            ]


def _why_not_part(part: Part, group: Any) -> str | None:
    if part.left:
        return part.left
    if part.job == routes.INDEXER:
        return "it picks among the keys of all ranks"
    if part.job != routes.ATTENTION:
        return None if part.job in _OPERATORS else "its recurrence has no such form"
    config = getattr(part.module, "config", None)
    if (heads := getattr(config, "num_attention_heads", group.size())) < group.size():
        return f"its {heads} heads are fewer than the {group.size()} ranks"
    if getattr(part.module, "attn_temperature_tuning", False):
        return "it scales its queries by their places in the call"
    return None


def _why_not_module(module: nn.Module) -> str | None:
    kinds = getattr(module, "rope_type", None)
    if any(kind in _ROPES_BY_LENGTH for kind in (kinds.values() if isinstance(kinds, dict) else [kinds])):
        return "its frequencies depend on the longest position in a call"
    return None


def _guarded(
    needed: list[str], inner: Function | None, stock: Function, module: Any, /, *args: Any, **more: Any
) -> Any:
    """A layer's own code passes the split on to its operators. One that did not would mix only this rank's tokens."""
    if isinstance(carrier := more.get("attention_mask"), Carrier):
        more |= {"attention_mask": carrier.mask} | carrier.keywords
    packing, result, served = more.get(KEYWORD), None, []
    if packing is not None and packing.split is not None:
        own = Packing(packing.starts, split=(split := packing.split.noting()))
        more |= {KEYWORD: own, "seq_idx": own}
        result, served = (
            stock(module, *args, **more) if inner is None else inner(stock, module, *args, **more),
            split.served,
        )
    if missed := [name for name in needed if name not in served]:
        raise RuntimeError(
            f"{type(module).__name__} cannot be split across ranks, as its {missed[0]} is not told of them"
        )
    return result
