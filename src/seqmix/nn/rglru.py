"""Griffin's recurrent block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.nn.parts import Cache, Layout, Mixer, ShortConvolution, carried, check_sizes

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
        size = state_size or width
        check_sizes(width=width, heads=heads, state_size=size)
        if size % heads != 0:
            raise ValueError(f"heads must divide the state's {size} channels, got {heads}")
        self.width, self.size, block = width, size, size // heads
        self.branches = nn.Linear(width, 2 * size)
        self.conv = ShortConvolution(size, conv_width, None, bias=True)
        self.gate_weight = nn.Parameter(torch.randn(2, heads, block, block) * block**-0.5)
        self.gate_bias = nn.Parameter(torch.zeros(2, 1, 1, size))
        # The strongest decay, exp(-8 softplus(rate)), starts uniform from 0.9 to 0.999.
        self.rate = nn.Parameter((-torch.empty(size).uniform_(0.9, 0.999).log() / _SHARPNESS).expm1().log())
        self.out = nn.Linear(size, width)
        self.cache_shapes = {"conv": self.conv.state_shape, "state": (size,)}

    def new_cache(self, sequences: int, capacity: int | None = None) -> Cache:
        """An empty cache. Its size does not depend on `capacity`."""
        state = self.rate.new_zeros(sequences, self.size, dtype=torch.promote_types(self.rate.dtype, torch.float32))
        return {"conv": self.conv.new_state(sequences), "state": state}

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        conv_state, state = (None, None) if cache is None else (cache["conv"], cache["state"])
        x, side = self.branches(x).chunk(2, -1)
        x = self.conv(x, layout, conv_state)
        logits = torch.einsum("bthi,ghij->gbthj", x.unflatten(-1, self.gate_weight.shape[1:3]), self.gate_weight)
        recurrence, admitted = seqmix.beta_sigmoid(logits.flatten(3) + self.gate_bias)
        log_decay = -_SHARPNESS * recurrence * F.softplus(self.rate.to(recurrence.dtype))
        # The floor bounds the square root's slope where the decay is all but 1.
        inputs = (x * admitted * (-torch.expm1(2 * log_decay)).clamp(min=1e-6).sqrt()).to(x.dtype)
        states = carried("scan", state, log_decay, inputs, log_gates=True, **layout)
        return self.out(states * F.gelu(side, approximate="tanh"))
