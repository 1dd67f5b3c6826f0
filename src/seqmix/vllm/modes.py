"""Which of vLLM's settings the plugin serves, and on which kind of state."""

from typing import Any

import torch
import vllm.envs
from vllm.platforms import current_platform

from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.ops.conv.problem import MAX_WIDTH
from seqmix.runtime import backends, checks
from seqmix.vllm.pages import Shapes, is_aligned

_LEAST_DEFERRED = 16  # sequences in a batch. With fewer, a step's latency counts for more than its bytes.
_MOST_DRAFTS, _EXACT_SIZE = 15, 128


def is_exact() -> bool:
    return bool(vllm.envs.VLLM_BATCH_INVARIANT)


def drafts(config: Any) -> int:
    return getattr(config, "num_spec_tokens_for_verification", config.num_speculative_tokens)


def refusal(config: Any, layer: Any) -> str | None:
    """Why one of vLLM's own layers must stay as it is."""
    cache, shapes, dtypes = config.cache_config, tuple(layer.get_state_shape()), layer.get_state_dtype()
    if current_platform.device_type not in ("cuda", "cpu") or current_platform.is_rocm():
        return f"it has not run on {current_platform.device_name}"
    if getattr(cache, "use_replayssm", False):
        return "ReplaySSM has states of its own"
    if getattr(cache, "mamba_cache_mode", None) == "all":
        return "it does not keep the state of every block, as mamba_cache_mode='all' asks"
    if len(shapes) != 2 or not all(dtype in checks.FLOATS for dtype in dtypes):
        return "it has no quantised states"
    if getattr(getattr(config, "mamba_config", None), "enable_stochastic_rounding", False):
        return "it does not round states stochastically"
    _, values, keys = shapes[1]
    if keys > MAX_KEY_SIZE or values > MAX_VALUE_SIZE or not 2 <= layer.conv_width <= MAX_WIDTH:
        return f"it has no kernels for heads of {keys} x {values} behind a convolution of width {layer.conv_width}"
    if layer.conv_activation not in ("silu", "swish"):
        return f"its convolution has no {layer.conv_activation}"
    return _not_exact(config, shapes, dtypes) if is_exact() else None


def _not_exact(config: Any, shapes: Shapes, dtypes: tuple[torch.dtype, ...]) -> str | None:
    dtype, (_, values, keys) = config.model_config.dtype, shapes[1]
    if reason := _not_deferred(config, shapes, dtypes):
        return f"batch invariance needs deferred states, and {reason}"
    if dtypes[1] != torch.float32 or dtypes[0] not in (dtype, torch.float32):
        return "batch invariance needs --mamba-ssm-cache-dtype float32, and a convolution's cache in the model's dtype"
    if current_platform.device_type == "cpu":
        return None
    if reason := backends.unavailable("hopper", torch.device("cuda")):
        return f"batch invariance needs the hopper back end, and {reason}"
    if dtype != torch.bfloat16 or max(keys, values) > _EXACT_SIZE or (keys | values) % 8:
        return f"batch invariance needs bfloat16, and head sizes that are multiples of 8 up to {_EXACT_SIZE}"
    return None


def _not_deferred(config: Any, shapes: Shapes, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if config.kv_transfer_config is not None and config.kv_transfer_config.kv_connector is not None:
        return "a KV connector moves plain ones"
    if drafts(config) and config.cache_config.enable_prefix_caching:
        return "with both speculation and prefix caching vLLM copies a plain state for each draft"
    if drafts(config) > _MOST_DRAFTS:
        return f"they hold at most {_MOST_DRAFTS} drafts"
    return None if is_aligned(shapes, dtypes) else "they do not fit this model's pages"


def why_plain(config: Any, shapes: Shapes, dtypes: tuple[torch.dtype, ...]) -> str | None:
    """The reason not to defer states, if there is one."""
    if not is_exact() and config.scheduler_config.max_num_seqs < _LEAST_DEFERRED:
        return f"batches stay below {_LEAST_DEFERRED} sequences"
    return _not_deferred(config, shapes, dtypes)
