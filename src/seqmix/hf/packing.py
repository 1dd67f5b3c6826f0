"""Finding the boundaries of packed sequences once per call, and handing them to every layer as a keyword."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

KEYWORD = "seqmix_boundaries"


def remember(module: nn.Module, *undo: Any) -> None:
    """Note what `disable` must take off a module: hooks' handles, and the names of attributes."""
    module.__dict__.setdefault("_seqmix_undo", []).extend(undo)


def watch(model: Any) -> None:
    """Watch the innermost models, which are the ones that run the layers."""
    from transformers import PreTrainedModel

    for module in model.modules():
        if [m for m in module.modules() if isinstance(m, PreTrainedModel)] == [module]:
            parameters = inspect.signature(module.forward).parameters
            if "position_ids" in parameters and any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
                remember(module, module.register_forward_pre_hook(_add_boundaries, with_kwargs=True))


def _add_boundaries(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(inspect.signature(module.forward).parameters, args)) | kwargs
    bounds = given.get("cu_seq_lens_q")
    if bounds is None:
        tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        bounds = _from_positions(given.get("position_ids"), given.get("attention_mask"), tokens)
    return None if bounds is None else (args, kwargs | {KEYWORD: bounds})


def _from_positions(positions: Tensor | None, mask: Any, tokens: Tensor | None) -> Tensor | None:
    """Boundaries over the batch's rows laid end to end, or None if each row is one sequence."""
    if positions is None or tokens is None or positions.shape[-1] < 2:
        return None
    if positions.dim() == 3:  # text positions come before an image's three
        if positions.shape[0] != 4:
            return None
        positions = positions[0]
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()):
        return None  # padding repeats positions too
    starts = torch.ones(tokens.shape[:2], dtype=torch.bool, device=positions.device)
    starts[:, 1:] = positions.diff() <= 0
    bounds = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]
    return bounds if len(bounds) > len(starts) + 1 else None


def end_to_end(x: Tensor) -> Tensor:
    """[batch, time, ...] as one packed row."""
    return x.flatten(0, 1)[None]
