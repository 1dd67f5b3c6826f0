"""Which of transformers' globals a switched layer reads from seqmix instead."""

import inspect
from functools import partial
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F

from seqmix.hf import attention, latent, linear, masks, origins, packing, recurrent, rules, selective
from seqmix.hf.deferred import Namespace
from seqmix.hf.indexed import counts, entries, helpers, picks, scores
from seqmix.hf.reroute import Rerouted, Rerouter

ATTENTION, MASK, CONVOLUTION, DELTA_RULE = "attention", "mask", "convolution", "delta rule"
LINEAR, SELECTIVE, INDEXER = "linear attention", "selective scan", "indexer"

# Each takes transformers' own function as its first argument.
_FUNCTIONS: dict[str, Any] = {
    "causal_conv1d_fn": (recurrent.convolve, CONVOLUTION),
    "causal_conv1d_update": (recurrent.convolve_step, CONVOLUTION),
    "torch_chunk_gated_delta_rule": (recurrent.delta_rule, DELTA_RULE),
    "chunk_kimi_delta_attention": (recurrent.delta_rule, DELTA_RULE),
    "torch_recurrent_gated_delta_rule": (recurrent.delta_rule_step, DELTA_RULE),
    "recurrent_kimi_delta_attention": (recurrent.delta_rule_step, DELTA_RULE),
    "mamba2_split_conv1d_scan_combined": (linear.split_scan, LINEAR),
    "mamba2_chunk_scan": (linear.chunk_scan, LINEAR),
    "mamba2_selective_state_update": (linear.state_update, LINEAR),
    "mamba_inner_fn": (selective.whole_layer, SELECTIVE),
    "mamba_selective_scan": (selective.scan, SELECTIVE),
    "mamba_selective_state_update": (selective.state_update, SELECTIVE),
}
_MASK_FUNCTIONS: dict[str, Any] = {
    "find_packed_sequence_indices": packing.find_sequences,
    "create_recurrent_attention_mask": masks.recurrent_mask,
    **rules.FACTORIES,
}


# The functions of indexed models, by their names and parameters. Several families use one name for different things.
_INDEXED: dict[str, Any] = {
    "prepare_indexer_keys keys attention_mask kwargs": helpers.prepare_keys,
    "prepare_compression_groups states attention_mask group_size tail kwargs": helpers.prepare_groups,
    "prepare_compression_groups states attention_mask group_size overlap_groups tail kwargs": helpers.prepare_groups,
    "compress_kv kv gate position_bias attention_mask tail overlap_groups kwargs": helpers.compress,
    "select_indexer_tokens scores attention_mask budget kwargs": helpers.select_tokens,
    "select_compression_indices scores attention_mask budget group_size include_tail kwargs": helpers.select_groups,
    "select_compression_indices scores attention_mask budget group_size kwargs": helpers.select_entries,
    "build_selection_mask topk_indices kv_length": entries.build_selection,
    "build_attention_mask_from_topk config topk_indices query_states kv_length": picks.build_mask,
}
_TORCH = Namespace(torch, matmul=scores.matmul, zeros_like=entries.zeros_like, cat=entries.cat)
_FUNCTIONAL = Namespace(F, relu=scores.relu)


def is_indexed(home: dict[str, Any]) -> bool:
    """Whether a modelling module picks its keys with the helpers that seqmix knows."""
    return home.get("__name__", "").startswith("transformers.models.") and "select_topk_indices" in home


def _route_indexed(name: str, value: Any, code: CodeType) -> Rerouted | None:
    if (value is torch or value is F) and {"matmul", "relu"} <= set(code.co_names):
        return Rerouted(_TORCH if value is torch else _FUNCTIONAL, frozenset([INDEXER]))
    if value is torch and {"compressor", "zeros_like"} <= set(code.co_names):
        return Rerouted(_TORCH)
    ours = origins.is_stock(value) and _INDEXED.get(" ".join([name, *inspect.signature(value).parameters]))
    if not ours:
        return None
    inner = reroute(value) if ours is helpers.compress else Rerouted(value)
    return Rerouted(partial(ours, inner.value), frozenset([INDEXER]), inner.reads)


def _with_counts(table: dict[str, Any], stock: Any) -> dict[str, Any]:
    """`generate` finds its masks' functions in a table."""
    return {
        name: _with_counts(x, stock) if isinstance(x, dict) else partial(counts.create, x) if x is stock else x
        for name, x in table.items()
    }


def _route(name: str, value: Any, code: CodeType, home: dict[str, Any]) -> Rerouted | None:
    from transformers import AttentionInterface, masking_utils

    if is_indexed(home) and (found := _route_indexed(name, value, code)):
        return found
    if origins.is_stock(compression := getattr(masking_utils, "create_compression_mask", None)):
        if value is compression and is_indexed(home):
            return Rerouted(partial(counts.create, masking_utils.create_compression_mask), frozenset([MASK]))
        if value is masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING:
            return reroute(value)._replace(value=_with_counts(reroute(value).value, compression))
    if isinstance(value, AttentionInterface):
        return Rerouted(attention.Registry(value), frozenset([ATTENTION]))
    if value is masking_utils.ALL_MASK_ATTENTION_FUNCTIONS:
        return Rerouted(masks.Registry(value), frozenset([MASK]))
    if name == "eager_attention_forward":
        return Rerouted(partial(attention.attend, value, "eager"))
    if name in _FUNCTIONS and origins.is_stock(value) and value.__module__.startswith("transformers.models."):
        ours, job = _FUNCTIONS[name]
        return Rerouted(partial(ours, value), frozenset([job]))
    if value is getattr(masking_utils, name, object()) and origins.is_stock(value):
        if name in _MASK_FUNCTIONS:
            return Rerouted(partial(_MASK_FUNCTIONS[name], value))
        if name in rules.WINDOWS:
            return Rerouted(rules.Window(getattr(masking_utils, name), *rules.WINDOWS[name]))
        if name == "_preprocess_mask_arguments":
            return reroute(value)._replace(value=partial(masks.preprocess, reroute(value).value), jobs=frozenset())
    return None


reroute = Rerouter(_route, (latent.METHOD,))
