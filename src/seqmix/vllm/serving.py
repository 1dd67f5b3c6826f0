"""What the plugin's layers share. Each keeps vLLM's weights, projections and custom op, and replaces that op's body."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context

import seqmix
from seqmix.chunked.pending import widened
from seqmix.vllm import log, modes, pages
from seqmix.vllm.batches import NULL_BLOCK, Part, padding_parts
from seqmix.vllm.pages import Pools

_Layer: Any = object  # a mixin, whose attributes are those of vLLM's class


class _Left:
    """Stands where `Served` stood in a layer that stays vLLM's. An instance can take only a class of its layout."""


class Served(_Layer):
    """A subclass names this first, and then vLLM's layer, to which an instance returns if it cannot be served."""

    translate: ClassVar[Callable[[Any], list[Part]]]
    clears_first_tokens: ClassVar[bool] = False
    channel_gates: ClassVar[bool] = False
    pending_bytes = 0
    _pools: tuple[Any, Pools] | None = None  # vLLM's cache, and our views of it

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        config, stock = get_current_vllm_config(), type(self).__bases__[1]
        if reason := modes.refusal(config, self):
            self._say(config, f"leaves {stock.__name__} on vLLM's kernels: {reason}", log.warning)
            self.__class__ = type(stock)(stock.__name__, (_Left, stock), {"__module__": stock.__module__})
            return
        self.plain_shapes, dtypes = tuple(map(tuple, self.get_state_shape())), self.get_state_dtype()
        self._config, self._exact = config, modes.is_exact()
        if (reason := modes.why_plain(config, self.plain_shapes, dtypes)) is None:
            heads, values, keys = self.plain_shapes[1]
            self.pending_bytes = seqmix.pending_bytes(
                self.key_heads, heads, keys, values, dtype=config.model_config.dtype, channel_gates=self.channel_gates,
                drafts=modes.drafts(config), deterministic=self._exact,
            )  # fmt: skip
            pages.reserve(config)
        states = (
            f"plain states, as {reason}" if reason else "deterministic states" if self._exact else "deferred states"
        )
        self._say(config, f"serves {stock.__name__} on {states}", log.info)
        self.take_over()

    def take_over(self) -> None:
        """Turn off the paths of vLLM's layer that do not come through the method which the subclass replaces."""

    def mix(self, part: Part, pools: Pools, out: Tensor, *inputs: Tensor) -> None:
        """The convolution and the recurrence, for one part. `out` and the inputs have a row for each token."""
        raise NotImplementedError

    @staticmethod
    def _say(config: Any, message: str, write: Callable[..., None]) -> None:
        """Once for each engine. vLLM hashes `additional_config`, so stock's compiled graphs are kept apart."""
        said = config.additional_config.setdefault("seqmix", []) if isinstance(config.additional_config, dict) else []
        if message not in said:
            said.append(message)
            write("seqmix %s", message)

    def get_state_shape(self) -> Any:
        shapes = super().get_state_shape()
        if not self.pending_bytes:
            return shapes
        return shapes[0], widened(shapes[1], self.get_state_dtype()[1], self.pending_bytes)

    def get_attn_backend(self) -> Any:
        return pages.backend_of(self.stock_backend(), self.clears_first_tokens)

    def stock_backend(self) -> Any:
        return self.mamba_type.get_class()

    def get_cache_checkpoint_alignment(self) -> int:
        return 1

    def run(self, out: Tensor, *inputs: Tensor) -> None:
        context = get_forward_context()
        metadata = context.attn_metadata.get(self.prefix) if isinstance(context.attn_metadata, dict) else None
        if metadata is None:  # a pass that only measures memory, or compiles
            self._warm_up(out, inputs)
            out.zero_()
            return
        translated = vars(context).setdefault("seqmix_parts", {})  # once for all the layers of a cache group
        if id(metadata) not in translated:
            translated[id(metadata)] = metadata, type(self).translate(metadata)
        if self._pools is None or self._pools[0] is not self.kv_cache:
            self._pools = self.kv_cache, Pools.of(self.kv_cache, self.plain_shapes[1], self.pending_bytes)
        end = 0
        for part in translated[id(metadata)][1]:
            self.mix(part, self._pools[1], out, *inputs)
            end = max(end, part.rows.stop) if isinstance(part.rows, slice) else end + len(part.rows)
        if end < len(out):
            out[end:] = 0

    def _warm_up(self, out: Tensor, inputs: Sequence[Tensor]) -> None:
        """At the first and longest such pass. vLLM's pages do not exist yet."""
        config, shapes = self._config, self.get_state_shape()
        warmed = vars(config.compilation_config).setdefault("seqmix_warmed", set())
        if not out.is_cuda or (type(self), shapes) in warmed or torch.cuda.is_current_stream_capturing():
            return
        warmed.add((type(self), shapes))
        cache = [out.new_zeros(2, *shape, dtype=dtype) for shape, dtype in zip(shapes, self.get_state_dtype())]
        pools = Pools.of(cache, self.plain_shapes[1], self.pending_bytes)
        options = modes.drafts(config), config.cache_config.enable_prefix_caching, out.device

        def call(lengths: list[int]) -> None:
            for first in range(1 + (sum(lengths) < len(out))):  # a row's offset may change a pointer's alignment
                for part in padding_parts(lengths, first, *options):
                    self.mix(part, pools, out, *inputs)

        seqmix.warm_up(call, len(out), config.scheduler_config.max_num_seqs)

    def convolve(self, part: Part, x: Tensor, conv: Any, window: Tensor) -> Tensor:
        state = window if part.has_drafts else window[:, : self.conv_width - 1]
        return seqmix.causal_conv_step(
            part.of(x), conv.weight[:, 0], conv.bias, activation="silu", state=state, padding_slot=NULL_BLOCK,
            **part.in_one_slot().places,
        )  # fmt: skip

    def recur(
        self, step: Callable[..., Tensor], part: Part, pools: Pools, out: Tensor, *inputs: Tensor, **options: Any
    ) -> None:
        options |= pools.recurrent | (part.in_one_slot() if self.pending_bytes else part).places
        options |= {"padding_slot": NULL_BLOCK, "deterministic": self._exact}
        if isinstance(part.rows, slice):
            step(*inputs, out=part.of(out), **options)
        else:
            out[part.rows] = step(*inputs, **options)[0]
