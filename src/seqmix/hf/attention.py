"""seqmix as one of transformers' attention implementations."""

from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.hf.packing import KEYWORD, end_to_end

NAME = "seqmix"
_MOST_STEPPED = 8


def switch(model: Any) -> str | None:
    """Returns why the model's attention cannot be switched, or None once it is."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if not (model._supports_flash_attn or model._supports_attention_backend):
        return "the model needs masks other than causal, window and padding ones"
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _key_mask)
    before = model.config._attn_implementation
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        return "the model does not use transformers' AttentionInterface"
    model._seqmix_attention_before = before
    return None


def restore(model: Any) -> None:
    if (before := model.__dict__.pop("_seqmix_attention_before", None)) is not None:
        model.set_attn_implementation(before)


def _key_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: int = 0, kv_offset: int = 0,
    attention_mask: Tensor | None = None, device: Any = None, **unused: Any,
) -> Tensor | None:  # fmt: skip
    """Which keys are real, [batch, keys], or None for all. It leaves out the unfilled end of a static cache."""
    if unused.get("use_vmap") or _has_overlay(unused.get("mask_function")):
        raise ValueError(
            "model must use only causal, window and padding masks with seqmix, got a call that needs another: "
            "undo the switch with seqmix.hf.disable(model)"
        )
    filled = int(q_offset + q_length - kv_offset) if unused.get("allow_is_bidirectional_skip") is None else kv_length
    if attention_mask is None:
        return None if filled >= kv_length else torch.ones(batch_size, filled, dtype=torch.bool, device=device)
    mask = attention_mask[:, kv_offset : kv_offset + min(filled, kv_length)].bool()
    return None if mask.shape[1] == kv_length and mask.all() else mask


def _has_overlay(part: Any) -> bool:
    """Whether one of the closures that make up a mask's function adds pairs to it, or cuts it into chunks."""
    if isinstance(part, (tuple, list)):
        return any(map(_has_overlay, part))
    if not isinstance(part, FunctionType):
        return False
    inner = [cell.cell_contents for cell in part.__closure__ or ()]
    return part.__qualname__.startswith(("or_masks", "chunked_overlay")) or _has_overlay(inner)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float = 0.0,
    scaling: float | None = None, is_causal: bool | None = None, **more: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    options: dict[str, Any] = {
        "causal": getattr(module, "is_causal", True) if is_causal is None else is_causal,
        "scale": scaling,
        "window": more.get("sliding_window"),
        "softcap": more.get("softcap"),
        "sinks": more.get("s_aux"),
    }
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"attention_mask must have shape [batch, keys] for seqmix, got {list(attention_mask.shape)}")
    if attention_mask is not None:
        k, v = k[:, : attention_mask.shape[1]], v[:, : attention_mask.shape[1]]
    if (bounds := more.get(KEYWORD)) is not None:
        key_bounds = more.get("cu_seq_lens_k")
        out = seqmix.attention(
            *map(end_to_end, (q, k, v)), cu_seqlens=bounds, cu_seqlens_k=key_bounds, dropout=dropout, **options
        )
        return out.view(*q.shape[:3], -1), None
    if attention_mask is not None:
        return _attend_padded(q, k, v, attention_mask, options | {"dropout": dropout}), None
    if q.shape[1] <= _MOST_STEPPED and k.shape[1] and not dropout and not torch.is_grad_enabled():
        lengths = torch.full(q.shape[:1], k.shape[1], device=q.device)
        return seqmix.attention_step(q.to(k.dtype), k_cache=k, v_cache=v, lengths=lengths, **options), None
    return seqmix.attention(q, k, v, dropout=dropout, **options), None


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor, options: dict[str, Any]) -> Tensor:
    """Pack the real tokens. Without a causal mask the queries may belong to another sequence, so all count."""
    real = real_keys[:, -q.shape[1] :] if options["causal"] or options["window"] else real_keys.new_ones(q.shape[:2])
    bounds, key_bounds = (F.pad(mask.sum(1).cumsum(0), (1, 0)) for mask in (real, real_keys))
    packed = seqmix.attention(
        q[real][None], k[real_keys][None], v[real_keys][None], cu_seqlens=bounds, cu_seqlens_k=key_bounds, **options
    )
    return packed.new_zeros(*q.shape[:3], v.shape[3]).index_put_((real,), packed[0])
