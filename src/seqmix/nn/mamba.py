"""The layers of Mamba and Mamba-2."""

import torch
from torch import Tensor, nn

import seqmix
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.nn import projection
from seqmix.nn.cache import Cache, checked_count, new_cache
from seqmix.nn.chunked import ChunkedMixer
from seqmix.nn.parts import Layout, Mixer, ShortConvolution, carried, checked_size, initial_steps, uniform_like
from seqmix.ops.selective.problem import MAX_STATE_SIZE
from seqmix.runtime import checks
from seqmix.runtime.precision import wide


class Mamba(Mixer):
    """A short convolution and a selective scan, whose dt, B and C are projections of the convolution's output.

    Args:
        width: of the model.
        channels: of the scan, `2 * width` by default.
        state_size: of each channel.
        dt_rank: of dt's projection, a sixteenth of `width` by default.
        conv_width: from 2 to 8.
    """

    def __init__(
        self, width: int, *, channels: int | None = None, state_size: int = 16, dt_rank: int | None = None,
        conv_width: int = 4,
    ) -> None:  # fmt: skip
        super().__init__()
        self.width = width = checked_size("width", width)
        channels = checked_size("channels", 2 * width if channels is None else channels)
        state_size = checked_size("state_size", state_size, MAX_STATE_SIZE)
        dt_rank = checked_size("dt_rank", -(-width // 16) if dt_rank is None else dt_rank)
        self.splits = dt_rank, state_size, state_size  # dt, B and C
        self.inputs = nn.Linear(width, 2 * channels, bias=False)  # x and z
        self.conv = ShortConvolution(channels, conv_width, "silu", bias=True)
        self.selection = nn.Linear(channels, sum(self.splits), bias=False)
        self.dt = nn.Linear(dt_rank, channels, bias=False)
        self.dt_bias, self.D = (nn.Parameter(torch.empty(channels)) for _ in range(2))
        self.A_log = nn.Parameter(torch.empty(channels, state_size))
        self.out = nn.Linear(channels, width, bias=False)
        self.cache_shapes = {"conv": self.conv.state_shape, "state": (channels, state_size)}
        self._reset_own_parameters()

    def new_cache(self, sequences: int, capacity: int | None = None) -> Cache:
        """An empty cache. Its size does not depend on `capacity`."""
        state = self.D.new_zeros(checked_count(sequences), *self.cache_shapes["state"], dtype=wide(self.D))
        return new_cache(conv=self.conv.new_state(sequences), state=state)

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        """Each channel's rates start at 1, 2, 3 and so on."""
        self.dt_bias.copy_(initial_steps(self.dt_bias))
        self.A_log.copy_(torch.ones_like(self.A_log, dtype=wide(self.A_log)).cumsum(1).log())
        nn.init.ones_(self.D)

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        if projection.is_joinable([self.inputs]):
            x, z = projection.project(x, [self.inputs], [self.cache_shapes["state"][0]] * 2)
        else:
            x, z = self.inputs(x).chunk(2, -1)
        x = self.conv(x, layout, cache)
        dt, B, C = self.selection(x).split(self.splits, -1)
        tokens = x, self.dt(dt), -self.A_log.to(wide(self.A_log)).exp(), B, C, self.D, z
        return self.out(
            carried("selective_scan", cache, "state", layout, *tokens, dt_bias=self.dt_bias, dt_softplus=True)
        )


class Mamba2(ChunkedMixer):
    """Linear attention whose one dt per token and head sets both the decay and the strength of the write.

    Args:
        width: of the model.
        heads, head_size: of the values, Mamba's x.
        state_size, groups: the size and the heads of q and k, Mamba's C and B. The norm has as many groups.
        conv_width: from 2 to 8.
        eps: of the output's norm.
    """

    def __init__(
        self, width: int, heads: int, *, head_size: int = 64, state_size: int = 128, groups: int = 1,
        conv_width: int = 4, eps: float = 1e-5,
    ) -> None:  # fmt: skip
        super().__init__()
        width, heads, groups = (
            checked_size("width", width),
            checked_size("heads", heads),
            checked_size("groups", groups),
        )
        head_size = checked_size("head_size", head_size, MAX_VALUE_SIZE)
        state_size = checked_size("state_size", state_size, MAX_KEY_SIZE)
        if checks.check_number("eps", eps) < 0:
            raise ValueError(f"eps must be at least 0, got {eps}")
        if heads % groups != 0:
            raise ValueError(f"heads must be a multiple of groups, {groups}, got {heads}")
        self.width, self.groups, self.eps, inner = width, groups, eps, heads * head_size
        self.state_shape = heads, state_size, head_size
        self.splits = inner, inner, groups * state_size, groups * state_size, heads  # z, x, B, C and dt
        self.inputs = nn.Linear(width, sum(self.splits), bias=False)
        self.conv = ShortConvolution(sum(self.splits[1:4]), conv_width, "silu", bias=True)
        self.A_log, self.dt_bias, self.D = (nn.Parameter(torch.empty(heads)) for _ in range(3))
        self.norm_weight = nn.Parameter(torch.empty(inner))
        self.out = nn.Linear(inner, width, bias=False)
        self.cache_shapes = {"conv": self.conv.state_shape, "state": self.state_shape}
        self._reset_own_parameters()

    @property
    def key_heads(self) -> int:
        return self.groups

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        """Rates start uniform from 1 to 16."""
        self.dt_bias.copy_(initial_steps(self.dt_bias))
        self.A_log.copy_(uniform_like(self.A_log, 1, 16).log())
        nn.init.ones_(self.D)
        nn.init.ones_(self.norm_weight)

    def _mix(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        if self.conv.takes_parts(layout, cache) and projection.is_joinable([self.inputs]):
            gate, *parts, dt = projection.project(x, [self.inputs], self.splits)
            parts = self.conv.of_parts(parts, layout)
        else:
            gate, joined, dt = self.inputs(x).split([self.splits[0], sum(self.splits[1:4]), self.splits[4]], -1)
            parts = self.conv(joined, layout, cache).split(self.splits[1:4], -1)
        _, state_size, head_size = self.state_shape
        v, k, q = (part.unflatten(-1, (-1, size)) for part, size in zip(parts, (head_size, state_size, state_size)))
        rates = -self.A_log.to(torch.promote_types(self.A_log.dtype, torch.float32)).exp()
        step = {"beta": dt, "A": rates, "dt_bias": self.dt_bias, "dt_softplus": True}
        out = carried("linear_attention", cache, "state", layout, q, k, v, **step, D=self.D, scale=1.0).flatten(2)
        size = out.shape[-1] // self.groups
        return self.out(
            seqmix.gated_rms_norm(out, gate, self.norm_weight, eps=self.eps, group_size=size, norm_before_gate=False)
        )
