"""A layer's states in vLLM's pages.

A deferred slot's pending bytes follow its state, inside what vLLM takes for one wider state. So vLLM allocates, copies
and frees them with it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models import ModelRegistry

from seqmix.chunked.pending import split_wide

Shapes = tuple[tuple[int, ...], ...]  # of the convolution's state, and of the recurrent one [heads, V, K]


class Pools(NamedTuple):
    window: Tensor  # [slots, width - 1 + drafts, channels]
    recurrent: dict[str, Tensor]  # `state`, and perhaps `pending`

    @classmethod
    def of(cls, cache: Sequence[Tensor], shape: tuple[int, ...], pending_bytes: int) -> "Pools":
        """`shape` is that of a plain state."""
        recurrent = split_wide(cache[1], shape, pending_bytes) if pending_bytes else {"state": cache[1].mT}
        return cls(cache[0].mT if is_conv_state_dim_first() else cache[0], recurrent)


def is_aligned(shapes: Shapes, dtypes: Sequence[torch.dtype]) -> bool:
    """Whether pending bytes would start at a multiple of 16 in every page."""
    return math.prod(shapes[0]) * dtypes[0].itemsize % 16 == 0


def reserve(config: Any) -> None:
    """vLLM sizes a hybrid's pages by asking the model's class. This makes the class answer as its layers do."""
    model, _ = ModelRegistry.resolve_model_cls(config.model_config.architecture, model_config=config.model_config)
    if "_seqmix_is_asked" in vars(model):
        return
    model._seqmix_is_asked = True

    def patch(name: str, change: Callable[[Any, Any], Any]) -> None:
        if (original := getattr(model, name, None)) is not None:
            setattr(model, name, staticmethod(lambda config: change(config, original(config))))

    patch("get_mamba_state_shape_from_config", _as_served)
    patch(
        "get_mamba_specs_from_config",
        lambda config, specs: [replace(x, shapes=_as_served(config, x.shapes)) for x in specs],
    )


def _as_served(config: Any, shapes: Shapes) -> Shapes:
    """The shapes of a layer whose plain state is the one in `shapes`."""
    for layer in config.compilation_config.static_forward_context.values():
        if len(shapes) == 2 and getattr(layer, "plain_shapes", (None, None))[1] == tuple(shapes[1]):
            return shapes[0], layer.get_state_shape()[1]
    return shapes


@functools.cache
def backend_of(stock: Any, clears_first_tokens: bool) -> Any:
    """A layer's attention back end, which with seqmix is batch invariant.

    Some versions of vLLM take a prompt of one token for a decode, on a page that still holds another's bytes. If it
    `clears_first_tokens`, the metadata's builder zeroes such pages.
    """

    class Builder(stock.get_builder_cls()):  # type: ignore[misc]
        def __init__(self, spec: Any, layer_names: list[str], *rest: Any) -> None:
            super().__init__(spec, layer_names, *rest)
            self._layers = [self.vllm_config.compilation_config.static_forward_context[name] for name in layer_names]

        def build(self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **options: Any) -> Any:
            common, m = common_attn_metadata, super().build(common_prefix_len, common_attn_metadata, *args, **options)
            if m.num_decodes and (is_first := common.seq_lens_cpu_upper_bound[: m.num_decodes] == 1).any():
                slots = m.non_spec_state_indices_tensor[: m.num_decodes][is_first].long()
                for pool in (pool for layer in self._layers for pool in layer.kv_cache):
                    pool[slots] = 0
            return m

    changes: dict[str, Any] = {"supports_batch_invariance": classmethod(lambda cls: True)}
    if clears_first_tokens:
        changes["get_builder_cls"] = staticmethod(lambda: Builder)
    return type(f"Seqmix{stock.__name__}", (stock,), changes)
