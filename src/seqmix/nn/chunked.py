"""The caches of the layers on the delta rule and on linear attention."""

import torch
from torch import Tensor

import seqmix
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.parts import Mixer, ShortConvolution
from seqmix.runtime.precision import wide


class ChunkedMixer(Mixer):
    conv: ShortConvolution
    norm_weight: Tensor
    state_shape: tuple[int, int, int]
    channel_gates = False
    steps_exactly = True

    @property
    def key_heads(self) -> int:
        raise NotImplementedError

    def new_cache(
        self, sequences: int, capacity: int | None = None, *, deferred: bool = False, drafts: int = 0
    ) -> Cache:
        """An empty cache. Its size does not depend on `capacity`.

        If it is `deferred`, it decodes large batches faster, and has room for so many `drafts` in `serve`. A
        deterministic layer's always is. Make it under the autocast, if any, under which it will be used.
        """
        count, like, (heads, keys, values) = checked_count(sequences), self.norm_weight, self.state_shape
        if not (deferred or self.deterministic):
            if drafts:
                raise ValueError(f"drafts needs deferred=True, got drafts={drafts} without it")
            return new_cache(
                conv=self.conv.new_state(count), state=like.new_zeros(count, *self.state_shape, dtype=wide(like))
            )
        size, (reach, channels) = self._pending_bytes(drafts), self.conv.state_shape
        return new_cache(
            conv=self.conv.weight.new_zeros(count, reach + drafts, channels),
            state=like.new_zeros(count, heads, values, keys, dtype=wide(like)).mT,
            pending=like.new_zeros(count, size, dtype=torch.uint8),
        )

    def _pending_bytes(self, drafts: int) -> int:
        kind, dtype = self.norm_weight.device.type, self.norm_weight.dtype
        if kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
        return seqmix.pending_bytes(
            self.key_heads, *self.state_shape, dtype=dtype, channel_gates=self.channel_gates, drafts=drafts,
            deterministic=self.deterministic,
        )  # fmt: skip

    def _check_cache(self, x: Tensor, count: int | None, cache: Cache) -> None:
        super()._check_cache(x, count, cache)
        if "pending" in cache and count is not None and torch.is_grad_enabled():
            raise ValueError("cache is deferred, which needs torch.no_grad(), got a call with gradients enabled")

    def _shapes_of(self, cache: Cache) -> dict[str, tuple[int, ...]]:
        """This runs before the convolution writes its part, so it checks all that the recurrence would refuse."""
        if not isinstance(cache, dict) or not (self.deterministic or "pending" in cache):
            return self.cache_shapes
        reach, channels = self.conv.state_shape
        window = cache.get("conv")
        drafts = max(window.shape[1] - reach, 0) if isinstance(window, Tensor) and window.dim() == 3 else 0
        return {
            "conv": (reach + drafts, channels),
            "state": self.state_shape,
            "pending": (self._pending_bytes(drafts),),
        }
