"""The delta-rule layers: projection, short convolution, the delta rule, a norm and projection."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.nn import projection
from seqmix.nn.cache import Cache
from seqmix.nn.chunked import ChunkedMixer
from seqmix.nn.parts import Layout, ShortConvolution, carried, checked_size, initial_steps, uniform_like
from seqmix.runtime import checks


class DeltaNet(ChunkedMixer):
    """The delta rule with no decay.

    Args:
        width: of the model.
        heads, key_size: of q and k.
        value_heads, value_size: of v. By default those of q and k.
        conv_width: from 2 to 8.
        beta_scale: 1, or 2 to allow negative eigenvalues.
        eps: of the output's norm.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_size: int = 128,
        value_heads: int | None = None,
        value_size: int | None = None,
        conv_width: int = 4,
        beta_scale: float = 1.0,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        width, heads = checked_size("width", width), checked_size("heads", heads)
        key_size = checked_size("key_size", key_size, MAX_KEY_SIZE)
        value_heads = checked_size("value_heads", value_heads or heads)
        value_size = checked_size("value_size", value_size or key_size, MAX_VALUE_SIZE)
        checks.check_number("beta_scale", beta_scale)
        if eps is not None and checks.check_number("eps", eps) < 0:
            raise ValueError(f"eps must be at least 0, got {eps}")
        if value_heads % heads != 0:
            raise ValueError(f"value_heads must be a multiple of heads, {heads}, got {value_heads}")
        self.width, self.beta_scale, self.eps = width, beta_scale, eps
        self.state_shape = value_heads, key_size, value_size
        self.splits = heads * key_size, heads * key_size, value_heads * value_size
        self.qkv = nn.Linear(width, sum(self.splits), bias=False)
        self.conv = ShortConvolution(sum(self.splits), conv_width, "silu", bias=False)
        self.beta = nn.Linear(width, value_heads, bias=False)
        self.norm_weight = nn.Parameter(torch.empty(value_size))
        self.out = nn.Linear(value_heads * value_size, width, bias=False)
        self.cache_shapes = {"conv": self.conv.state_shape, "state": self.state_shape}
        self._add_gates()
        self._reset_own_parameters()

    @property
    def key_heads(self) -> int:
        return self.splits[0] // self.state_shape[1]

    def _reset_own_parameters(self) -> None:
        nn.init.ones_(self.norm_weight)

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        # The projections come first, so that if one refuses its input no state has been written.
        modules = [self.qkv, *self._other_projections()]
        if self.conv.takes_parts(layout, cache) and projection.is_joinable(modules):
            q, k, v, *others = projection.project(x, modules, self.splits)
            parts = self.conv.of_parts((q, k, v), layout)
        else:
            qkv, *others = (module(x) for module in modules)
            parts = self.conv(qkv, layout, cache).split(self.splits, -1)
            del qkv
        (beta, *gates), (_, key_size, value_size) = others, self.state_shape
        q, k, v = (part.unflatten(-1, (-1, size)) for part, size in zip(parts, (key_size, key_size, value_size)))
        options = {"normalize_qk": True, "beta_logits": True, "beta_scale": self.beta_scale, **self._decay(gates)}
        out = carried("delta_rule", cache, "state", layout, q, k, v, beta, **options)
        return self.out(self._normed(out, gates).flatten(2))

    def _add_gates(self) -> None:
        """DeltaNet has none."""

    def _other_projections(self) -> list[nn.Module]:
        """Beta's, and then those of the `gates`."""
        return [self.beta]

    def _decay(self, gates: list[Tensor]) -> dict[str, Any]:
        return {}

    def _normed(self, out: Tensor, gates: list[Tensor]) -> Tensor:
        return F.rms_norm(out, out.shape[-1:], self.norm_weight.to(out.dtype), self.eps)


class GatedDeltaNet(DeltaNet):
    """The delta rule with one decay per head, and a SiLU output gate. Takes the arguments of `DeltaNet`."""

    def _add_gates(self) -> None:
        heads, _, value_size = self.state_shape
        self.decay: nn.Module = nn.Linear(self.width, heads, bias=False)
        self.gate: nn.Module = nn.Linear(self.width, heads * value_size, bias=False)
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        """Rates start uniform from 1 to 16."""
        super()._reset_own_parameters()
        self.dt_bias.copy_(initial_steps(self.dt_bias))
        self.A_log.copy_(uniform_like(self.A_log, 1, 16).log())

    def _other_projections(self) -> list[nn.Module]:
        return [self.beta, self.decay, self.gate]

    def _decay(self, gates: list[Tensor]) -> dict[str, Any]:
        return {"log_decay": gates[0].unflatten(-1, self.dt_bias.shape), "A_log": self.A_log, "dt_bias": self.dt_bias}

    def _normed(self, out: Tensor, gates: list[Tensor], activation: str = "silu") -> Tensor:
        gate = gates[1].unflatten(-1, out.shape[-2:])
        return seqmix.gated_rms_norm(out, gate, self.norm_weight, activation=activation, eps=self.eps)


class KimiDeltaAttention(GatedDeltaNet):
    """The delta rule with one decay per key channel, and a sigmoid output gate, both from low-rank projections.

    Takes the arguments of `DeltaNet`, and:

    Args:
        gate_bias: whether the output gate's second projection has a bias.
        lower_bound: a negative number, to bound the log decays as `seqmix.delta_rule` describes.
    """

    channel_gates = True
    lower_bound: float | None = None  # for a layer that was pickled without one

    def __init__(
        self, width: int, heads: int, *, key_size: int = 128, value_heads: int | None = None,
        value_size: int | None = None, conv_width: int = 4, beta_scale: float = 1.0, eps: float = 1e-6,
        gate_bias: bool = False, lower_bound: float | None = None,
    ) -> None:  # fmt: skip
        if lower_bound is not None and checks.check_number("lower_bound", lower_bound) >= 0:
            raise ValueError(f"lower_bound must be negative, got {lower_bound}")
        self.gate_bias, self.lower_bound = gate_bias, lower_bound
        super().__init__(
            width, heads, key_size=key_size, value_heads=value_heads, value_size=value_size, conv_width=conv_width,
            beta_scale=beta_scale, eps=eps,
        )  # fmt: skip

    def _decay(self, gates: list[Tensor]) -> dict[str, Any]:
        return super()._decay(gates) | {"lower_bound": self.lower_bound}

    def _add_gates(self) -> None:
        heads, key_size, value_size = self.state_shape
        self.decay, self.gate = (
            nn.Sequential(nn.Linear(self.width, size, bias=False), nn.Linear(size, heads * size, bias=bias))
            for size, bias in ((key_size, False), (value_size, self.gate_bias))
        )
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads, key_size))

    def _normed(self, out: Tensor, gates: list[Tensor], activation: str = "sigmoid") -> Tensor:
        return super()._normed(out, gates, activation)
