"""What a switched attention layer calls: seqmix where that provably gives the same, and otherwise what it had."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.hf import masks, notices, origins, packing
from seqmix.hf.deferred import as_stock
from seqmix.hf.indexed.picks import PickedMask
from seqmix.hf.latent import Expansion, Latent, latent_of
from seqmix.hf.masks import Mask
from seqmix.hf.split import IS_SPLIT
from seqmix.hf.states import IS_EXACT
from seqmix.ops.attention.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.runtime.checks import FLOATS

_SERVED = frozenset("dropout scaling is_causal softcap s_aux deterministic output_attentions".split())
# Layers pass on whatever the model was given. These are in the mask already, or are meant for other parts.
_HARMLESS = frozenset(
    f"""sliding_window position_ids cache_position cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx
    {packing.KEYWORD} {packing.REAL} use_cache return_dict output_hidden_states output_router_logits logits_to_keep
    labels shift_labels num_items_in_batch token_type_ids mm_token_type_ids interpolate_pos_encoding
    position_embeddings""".split()
)


class Registry:
    """Stands in for transformers' table of attention functions."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def get_interface(self, attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(default, partial) and default.func is attend:
            default = default.args[0]
        return partial(attend, self.stock.get_interface(attn_implementation, default), attn_implementation)

    def __getitem__(self, implementation: str) -> Callable[..., Any]:
        return partial(attend, self.stock[implementation], implementation)

    def __contains__(self, implementation: str) -> bool:
        return implementation in self.stock

    def get(self, implementation: str, default: Any = None) -> Any:
        return self[implementation] if implementation in self.stock else default

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)


def attend(
    stock: Callable[..., Any], implementation: str, /,
    module: Any, query: Tensor, key: Any, value: Any, *args: Any, **more: Any,
) -> Any:  # fmt: skip
    """`query`, `key` and `value` are [batch, heads, time, dim]. The mask follows, by position or by name."""
    mask, latent = args[0] if args else more.get("attention_mask"), latent_of(key, value)
    if latent is None:
        key, value = as_stock((key, value))
    refusal = (
        _refuse_function(implementation, stock)
        or ("it passes options by position" if len(args) > 1 else None)
        or _refuse_tensors(query, key, value)
        or _refuse_keywords(implementation, module, query, _without_picks(mask, more))
        or _refuse_mask(implementation, module, query, key, mask, more)
    )
    split = mask.split if isinstance(mask, Mask) else None
    if split is None and getattr(module, IS_SPLIT, False):
        refusal = refusal or "it does not take the model's mask"
    if refusal is not None and getattr(module, IS_SPLIT, False):
        raise RuntimeError(f"{type(module).__name__} cannot be split across ranks in this call, as {refusal}")
    if refusal is not None and getattr(module, IS_EXACT, False):
        raise RuntimeError(f"{type(module).__name__} cannot be deterministic in this call, as {refusal}")
    if refusal is not None:
        message = f"{type(module).__name__} runs on transformers' attention in some calls, as {refusal}"
        notices.warn_once(notices.number_of(module), message)
        return stock(module, query, *as_stock((key, value, *args)), **masks.stock_keywords(more))

    kind, dtype = query.device.type, (value if latent is None else latent.latents).dtype
    if kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    q, scale = query.transpose(1, 2).to(dtype), more.get("scaling")
    options: Any = {"softcap": more.get("softcap"), "sinks": more.get("s_aux")}
    options["scale"] = q.shape[3] ** -0.5 if scale is None else scale
    dropout = more.get("dropout", 0.0) if module.training or implementation != "eager" else 0.0
    if isinstance(mask, PickedMask):
        options = {
            "scale": options["scale"],
            "sinks": options["sinks"],
            "deterministic": bool(more.get("deterministic")),
        }
        return _attend_to_picks(q, key, value, latent, _moved(mask.options, q) | options), None
    keys, step, masking = key.shape[2], None, None
    if mask is None:
        keys, step, masking = _without_mask(implementation, module, q, keys, more)
    else:
        step, masking = mask.step, mask.options
    steps = step is not None and not dropout and not torch.is_grad_enabled()

    exact = getattr(module, IS_EXACT, False)
    up = latent.up_projection() if latent is not None and steps and not exact else None
    if latent is not None and up is not None:
        q, (k, v) = up.queries(q), latent.rows(dtype)
    else:
        k, v = (x.transpose(1, 2).to(dtype) for x in as_stock((key, value)))
    if keys != k.shape[1]:
        k, v = k[:, :keys], v[:, :keys]
    if step is not None and steps:
        out = seqmix.attention_step(q, k_cache=k, v_cache=v, **_moved(step, q), **options, deterministic=exact)
        return out if up is None else up.outputs(out), None
    masking = _moved(mask.attention_options() if mask is not None and masking is None else masking, q)
    deterministic = exact or bool(more.get("deterministic"))
    attention = seqmix.attention if split is None else partial(split.run, "attention")
    return attention(q, k, v, dropout=dropout, deterministic=deterministic, **masking, **options), None


def _attend_to_picks(q: Tensor, key: Any, value: Any, latent: Latent | None, options: dict[str, Any]) -> Tensor:
    picks = options["indices"].shape[3] * options.get("block", 1)
    if latent is not None and latent.absorbs_faster(q, picks) and (up := latent.up_projection()) is not None:
        return up.outputs(seqmix.sparse_attention(up.queries(q), *latent.rows(q.dtype), **options))
    k = as_stock(key).transpose(1, 2).to(q.dtype)
    return seqmix.sparse_attention(q, k, k if value is key else as_stock(value).transpose(1, 2).to(q.dtype), **options)


def _without_picks(mask: Any, more: dict[str, Any]) -> dict[str, Any]:
    """Layers also pass their picks as a keyword, for kernels that take no mask."""
    return more | {"indices": None, "block_indices": None} if isinstance(mask, PickedMask) else more


def _moved(options: dict[str, Any], q: Tensor) -> dict[str, Any]:
    return {name: x.to(q.device) if isinstance(x, Tensor) else x for name, x in options.items()}


def _without_mask(implementation: str, module: Any, q: Tensor, keys: int, more: dict[str, Any]) -> Any:
    """How many keys count, and the options of a step and of attention, by what an implementation makes of no mask."""
    causal = _is_causal(implementation, module, more)
    if implementation.startswith("flash") and more.get("cu_seq_lens_q") is not None:
        return (
            keys,
            None,
            {"causal": causal, "cu_seqlens": more["cu_seq_lens_q"], "cu_seqlens_k": more["cu_seq_lens_k"]},
        )
    if causal and implementation == "sdpa" and q.shape[1] > 1:  # which aligns the first query with the first key
        keys = q.shape[1]
    step = None
    if q.shape[1] <= masks.MOST_STEPPED and not torch.is_grad_enabled():
        step = {"causal": causal, "lengths": torch.full(q.shape[:1], keys, device=q.device)}
    return keys, step, {"causal": causal}


def _refuse_function(implementation: str, stock: Callable[..., Any]) -> str | None:
    if implementation not in origins.IMPLEMENTATIONS:
        return f"seqmix does not know what {implementation!r} computes"
    return (
        None if origins.is_stock_attention(implementation, stock) else f"other code has taken over {implementation!r}"
    )


def _refuse_tensors(q: Tensor, k: Any, v: Any) -> str | None:
    if any(type(x) not in (Tensor, Expansion) for x in (q, k, v)):
        return "its tensors are of a subclass, which may have an attention of its own"
    is_float = isinstance(v, Expansion) or v.dtype in FLOATS
    if not is_float or any(len(x.shape) != 4 or any(n == 0 for n in x.shape) for x in (q, k, v)):
        return "its tensors are not floats of shape [batch, heads, time, dim]"
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
        return "its tensors are broadcast"
    too_wide = q.shape[3] > MAX_KEY_SIZE or v.shape[3] > MAX_VALUE_SIZE
    return f"its keys are wider than {MAX_KEY_SIZE}, or its values than {MAX_VALUE_SIZE}" if too_wide else None


def _refuse_keywords(implementation: str, module: Any, q: Tensor, more: dict[str, Any]) -> str | None:
    for name, x in more.items():
        if x is not None and name != "attention_mask" and name not in _SERVED and name not in _HARMLESS:
            return f"it passes {name}"
        if isinstance(x, Tensor) and name in _SERVED and (name != "s_aux" or x.shape != q.shape[1:2]):
            return f"it passes {name} as a tensor of shape {list(x.shape)}"
    if not 0 <= (more.get("dropout") or 0) < 1:
        return "it drops every weight"
    weights = more.get("output_attentions")
    if weights is None:
        weights = getattr(getattr(module, "config", None), "output_attentions", False)
    return masks.WEIGHTS_WANTED if weights and implementation == "eager" else None


def _refuse_mask(implementation: str, module: Any, q: Tensor, k: Tensor, mask: Any, more: dict[str, Any]) -> str | None:
    if isinstance(mask, Mask):
        fits = mask.shape[0] == q.shape[0] and mask.shape[2] == q.shape[2] and mask.shape[3] == k.shape[2]
        return mask.refusal if fits else "its mask was made for other queries or keys"
    if isinstance(mask, PickedMask):
        batch, queries, groups, _ = mask.options["indices"].shape
        if (batch, queries, mask.keys) != (q.shape[0], q.shape[2], k.shape[2]) or q.shape[1] % groups:
            return "its mask was made for other queries or keys"
        drops = more.get("dropout") and (module.training or implementation != "eager")
        return "it has picked keys, and dropout or a softcap" if drops or more.get("softcap") else None
    if mask is not None:
        return "it brings a mask of its own"
    if implementation.startswith("flash"):  # which takes from keywords what others take from the mask
        packed = more.get("cu_seq_lens_q") is not None
        if more.get("sliding_window") is not None or (
            q.shape[0] != 1 if packed else more.get("position_ids") is not None
        ):
            return "it has a window or positions, and no mask"
    if implementation == "sdpa" and q.shape[2] > k.shape[2] and _is_causal(implementation, module, more):
        return "it is causal with more queries than keys"
    return None


def _is_causal(implementation: str, module: Any, more: dict[str, Any]) -> bool:
    """For a call with no mask."""
    causal = getattr(module, "is_causal", True) if more.get("is_causal") is None else more["is_causal"]
    return bool(causal) and implementation not in ("eager", "flex_attention")
