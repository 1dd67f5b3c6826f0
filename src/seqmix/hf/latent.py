"""Latent attention layers, whose `expand_kv` would turn the whole cache into each head's keys and values.

In a switched layer it gives stand-ins instead, and attention expands them only if it does not take the absorbed form.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.hf import masks, origins
from seqmix.hf.deferred import Deferred
from seqmix.nn import absorbing
from seqmix.ops.attention.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.runtime import backends, private

METHOD = "expand_kv"


class Latent:
    """`latents` and `rotary_keys` are [batch, 1, keys, channels]."""

    def __init__(self, module: Any, latents: Tensor, rotary_keys: Tensor) -> None:
        self.module, self.latents, self.rotary_keys = module, latents, rotary_keys
        self.sizes = module.qk_nope_head_dim, module.v_head_dim
        self.expansion: tuple[Tensor, Tensor] | None = None

    def expanded(self) -> tuple[Tensor, Tensor]:
        if self.expansion is None:
            self.expansion = self.module.expand_kv(self.latents, self.rotary_keys)
        return self.expansion

    def up_projection(self) -> absorbing.UpProjection | None:
        size = self.latents.shape[3]
        if size > MAX_VALUE_SIZE or size + self.rotary_keys.shape[3] > MAX_KEY_SIZE:
            return None
        return absorbing.up_projection(self.module.kv_b_proj, self.latents, *self.sizes)

    def absorbs_faster(self, q: Tensor, picks: int) -> bool:
        """For queries that each pick so many keys. The expanded form pays only on Hopper's masked dense kernels."""
        (_, queries, heads, _), (_, _, keys, latent), rotary = q.shape, self.latents.shape, self.rotary_keys.shape[3]
        if queries <= masks.MOST_STEPPED or q.element_size() != 2 or not _is_hopper(q.device):
            return True
        seen, projecting = keys - queries // 2, latent * sum(self.sizes)
        expanded = heads * (seen * (sum(self.sizes) + rotary) + projecting * keys // queries)
        rows = -(-heads // 64) * 64  # of the gathering kernels' GEMMs
        return rows * min(picks, seen) * (2 * latent + rotary) + heads * projecting < expanded

    def rows(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The absorbed form's keys and values, [batch, keys, 1, channels]."""
        parts = [x.to(dtype) for x in (self.latents, self.rotary_keys) if x.shape[3]]
        rows = (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).transpose(1, 2)
        return rows, rows[..., : self.latents.shape[3]]


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    return backends.unavailable("hopper", device) is None


class Expansion(Deferred):
    """The keys if `side` is 0, and else the values."""

    def __init__(self, latent: Latent, side: int) -> None:
        self.latent, self.side = latent, side
        size = latent.sizes[side] + (0 if side else latent.rotary_keys.shape[3])
        self.shape = torch.Size([latent.latents.shape[0], latent.module.num_heads, latent.latents.shape[2], size])

    def dense(self) -> Tensor:
        return self.latent.expanded()[self.side]


def latent_of(key: Any, value: Any) -> Latent | None:
    """If these are the two sides of one that nothing has expanded."""
    if not (isinstance(key, Expansion) and isinstance(value, Expansion)):
        return None
    is_pair = key.latent is value.latent and (key.side, value.side) == (0, 1)
    return key.latent if is_pair and key.latent.expansion is None else None


def expand(defers: bool, stock: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_patched = type(module).expand_kv is not stock or METHOD in module.__dict__
    if not defers or is_patched or kwargs or len(args) != 2 or any(type(x) is not Tensor for x in args):
        return module.expand_kv(*args, **kwargs)
    latent = Latent(module, *args)
    return Expansion(latent, 0), Expansion(latent, 1)


def can_defer(module: Any, forward: Callable[..., Any]) -> bool:
    """Whether the layer caches latents and expands them in the usual way, which a tiny copy of it shows."""
    names = inspect.unwrap(forward).__code__.co_names
    caches_expanded = "update" in names and METHOD in names and names.index("update") > names.index(METHOD)
    if caches_expanded or not origins.is_stock(getattr(type(module), METHOD, None)):
        return False
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        trial, up, latents, rotary = (
            copy.copy(module),
            nn.Linear(5, 14, False),
            torch.randn(2, 1, 6, 5),
            torch.randn(2, 1, 6, 2),
        )
        vars(trial).update(
            num_heads=2, qk_nope_head_dim=3, v_head_dim=4, qk_rope_head_dim=2, qk_head_dim=5, kv_lora_rank=5
        )
        private.set_members(trial, {"kv_b_proj": up}, {})
        k, v = up(latents[:, 0]).view(2, 6, 2, 7).transpose(1, 2).split([3, 4], -1)
        wanted = torch.cat([k, rotary.expand(-1, 2, -1, -1)], -1), v
        try:
            found = type(module).expand_kv(trial, latents, rotary)
            is_usual = all(torch.allclose(got, want, atol=1e-6) for got, want in zip(found, wanted, strict=True))
        except Exception:  # it needs more than the tiny layer has
            return False
    return is_usual and all(hasattr(module, name) for name in ("num_heads", "qk_nope_head_dim", "v_head_dim"))
