"""Griffin's recurrent block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.parts import Layout, Mixer, ShortConvolution, carried, checked_size, uniform_like

_SHARPNESS = 8.0


class RGLRU(Mixer):
    """A short convolution and a real-gated linear recurrent unit, multiplied by a GELU branch.

    Args:
        width: of the model.
        heads: the blocks of the gates' block-diagonal projections.
        state_size: the recurrence's channels, `width` by default.
        conv_width: from 2 to 8.
    """

    def __init__(self, width: int, heads: int, *, state_size: int | None = None, conv_width: int = 4) -> None:
        super().__init__()
        width, heads = checked_size("width", width), checked_size("heads", heads)
        size = checked_size("state_size", state_size or width)
        if size % heads != 0:
            raise ValueError(f"heads must divide the state's {size} channels, got {heads}")
        self.width, self.size, block = width, size, size // heads
        self.branches = nn.Linear(width, 2 * size)
        self.conv = ShortConvolution(size, conv_width, None, bias=True)
        self.gate_weight = nn.Parameter(torch.empty(2, heads, block, block))
        self.gate_bias = nn.Parameter(torch.empty(2, 1, 1, size))
        self.rate = nn.Parameter(torch.empty(size))
        self._reset_own_parameters()
        self.out = nn.Linear(size, width)
        self.cache_shapes = {"conv": self.conv.state_shape, "state": (size,)}

    def new_cache(self, sequences: int, capacity: int | None = None) -> Cache:
        """An empty cache. Its size does not depend on `capacity`."""
        dtype = torch.promote_types(self.rate.dtype, torch.float32)
        state = self.rate.new_zeros(checked_count(sequences), self.size, dtype=dtype)
        return new_cache(conv=self.conv.new_state(sequences), state=state)

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        self.gate_weight.normal_().mul_(self.gate_weight.shape[2] ** -0.5)
        self.gate_bias.zero_()
        # The strongest decay, exp(-8 softplus(rate)), starts uniform from 0.9 to 0.999.
        self.rate.copy_((-uniform_like(self.rate, 0.9, 0.999).log() / _SHARPNESS).expm1().log())

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        if "batch" in layout:
            raise NotImplementedError("RGLRU has no `serve`, as the scan has no step on a pool: call it with a cache")
        x, side = self.branches(x).chunk(2, -1)
        x = self.conv(x, layout, cache)
        logits = torch.einsum("bthi,ghij->gbthj", x.unflatten(-1, self.gate_weight.shape[1:3]), self.gate_weight)
        recurrence, admitted = seqmix.beta_sigmoid(logits.flatten(3) + self.gate_bias)
        log_decay = -_SHARPNESS * recurrence * F.softplus(self.rate.to(recurrence.dtype))
        # The floor bounds the square root's slope where the decay is all but 1.
        inputs = (x * admitted * (-torch.expm1(2 * log_decay)).clamp(min=1e-6).sqrt()).to(x.dtype)
        states = carried("scan", cache, "state", layout, log_decay, inputs, log_gates=True)
        return self.out(states * F.gelu(side, approximate="tanh"))
