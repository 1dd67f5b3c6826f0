"""Which of transformers' globals a switched layer reads from seqmix instead."""

from functools import partial
from typing import Any

from seqmix.hf import attention, latent, linear, masks, origins, packing, recurrent, rules
from seqmix.hf.reroute import Rerouted, Rerouter

ATTENTION, MASK, CONVOLUTION, DELTA_RULE = "attention", "mask", "convolution", "delta rule"
LINEAR = "linear attention"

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
}
_MASK_FUNCTIONS: dict[str, Any] = {
    "find_packed_sequence_indices": packing.find_sequences,
    "create_recurrent_attention_mask": masks.recurrent_mask,
    **rules.FACTORIES,
}


def _route(name: str, value: Any) -> Rerouted | None:
    from transformers import AttentionInterface, masking_utils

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
