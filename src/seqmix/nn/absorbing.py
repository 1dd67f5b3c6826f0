"""Latent attention's absorbed form, in which the up-projection goes to the queries and the output instead of the cache.

A head's keys and values are `W_K c` and `W_V c`. So `q . W_K c = (W_K^T q) . c`, and a weighted sum of values is `W_V`
times that of the latents. This holds only if the up-projection is linear, and the same for every token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqmix.runtime import private

# Packages whose layers named ...Linear are quantised linear maps.
_QUANTIZERS = ("bitsandbytes.", "transformers.integrations.")
_LORA = "peft.tuners.lora."


class UpProjection(NamedTuple):
    keys: Tensor  # [heads, a key's channels without the rotary ones, latent]
    values: Tensor  # [heads, a value's channels, latent]

    def queries(self, q: Tensor) -> Tensor:
        """From [batch, time, heads, key + rotary] to [batch, time, heads, latent + rotary]."""
        size = self.keys.shape[1]
        return torch.cat([_by_head(q[..., :size], self.keys), q[..., size:]], -1)

    def outputs(self, out: Tensor) -> Tensor:
        return _by_head(out, self.values.mT)


def _by_head(x: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("bthi,hio->btho", x, weights.to(x.dtype)).to(x.dtype)


def up_projection(module: Any, like: Tensor, key_size: int, value_size: int) -> UpProjection | None:
    """The matrices of a module that takes latents `like` this, or None unless it is known to be linear.

    An adapter or a quantised layer shows its matrix when it is given the identity.
    """
    if not _is_linear(module):
        return None
    size = like.shape[-1]
    if _is_plain(module):
        weight = module.weight
    else:
        weight = module(torch.eye(size, dtype=like.dtype, device=like.device)[None])[0].T
    return UpProjection(*weight.unflatten(0, (-1, key_size + value_size)).split([key_size, value_size], 1))


def _is_plain(module: Any) -> bool:
    return (
        type(module).forward is nn.Linear.forward
        and "forward" not in module.__dict__
        and type(module.weight) in (Tensor, nn.Parameter)
    )


def _is_linear(module: Any) -> bool:
    kind = type(module)
    # accelerate's wrapper only moves tensors between devices.
    if private.has_hooks(module, but_for_accelerate=True) or getattr(module, "bias", None) is not None:
        return False
    if kind.__module__.startswith(_LORA):
        return _is_linear(module.base_layer) and _adapters_are_linear(module)
    is_quantized = kind.__module__.startswith(_QUANTIZERS) and "Linear" in kind.__name__
    return kind.forward is nn.Linear.forward or is_quantized


def _adapters_are_linear(layer: Any) -> bool:
    """Of a PEFT LoRA layer. Its variants other than DoRA route by the token."""
    if any(type(variant).__name__ != "DoraLinearVariant" for variant in getattr(layer, "lora_variant", {}).values()):
        return False
    if any(x.training and getattr(x, "p", 0) > 0 for x in layer.lora_dropout.values()):
        return False
    return all(_is_linear(x) for x in (*layer.lora_A.values(), *layer.lora_B.values()))
