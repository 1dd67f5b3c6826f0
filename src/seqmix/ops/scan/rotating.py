"""The scan of complex numbers, made of real ones.

A gate is r e^(i theta). In a frame that has turned by the sum of its sequence's thetas so far, the gate is only r, and
scales the real and the imaginary part alike. Those sums are whole numbers of tiny steps, so they are exact modulo a
turn at any length, and no sequence's rounding or NaN reaches another.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_TURN = 2**48
# Takes real gates, inputs and an initial state, and returns every state and the last.
RealScan = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def complex_scan(
    real_scan: RealScan, gates: Tensor, inputs: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None, dim: int,
    reverse: bool, log_gates: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """All three tensors have one complex dtype, and the gates have the shape of the inputs."""
    length, fixed = inputs.shape[dim], gates.detach()
    tokens = torch.arange(length, device=inputs.device)
    bounds = tokens.new_tensor([0, length]) if cu_seqlens is None else cu_seqlens.long().clamp(0, length)
    sequence = torch.searchsorted(bounds[1:-1], tokens, right=True)
    edges = bounds[sequence + reverse]  # where each token's sequence begins, in the scan's direction

    sizes, angles = (fixed.real, fixed.imag.remainder(math.tau)) if log_gates else (fixed.abs(), fixed.angle())
    steps = (angles * (_TURN / math.tau)).round().long()
    sums = torch.cat([steps.sum(dim, keepdim=True) * 0, steps.cumsum(dim)], dim)
    so_far = sums.narrow(dim, int(not reverse), length) - sums.index_select(dim, edges)
    frames = _turned(-so_far if reverse else so_far, sizes.dtype)
    last_frames = _turned(sums.index_select(dim, bounds).diff(dim=dim), sizes.dtype)
    last_frames = last_frames.squeeze(dim) if cu_seqlens is None else last_frames[0].movedim(dim - 1, 0)

    def solve(terms: Tensor) -> tuple[Tensor, Tensor]:
        terms = terms * frames.conj()
        real, imag = (
            real_scan(sizes, part(terms), None if initial is None else part(initial))
            for part in (torch.real, torch.imag)
        )
        return torch.complex(real[0], imag[0]) * frames, torch.complex(real[1], imag[1]) * last_frames

    if not (gates.requires_grad and torch.is_grad_enabled()) or length == 0:
        return solve(inputs)
    # The gates enter as a term of value zero, whose gradient is theirs. That serves a zero gate too, with no angle.
    with torch.no_grad():
        before = solve(inputs)[0].roll(-1 if reverse else 1, dim)
        opening = before.new_zeros(()) if initial is None else _by_token(initial, sequence, dim, cu_seqlens is not None)
        opens = (tokens + reverse == edges).view(-1, *[1] * (inputs.dim() - dim - 1))
        before = torch.where(opens, opening, before)
    factors = gates.exp() if log_gates else gates
    return solve(inputs + (factors - factors.detach()) * before)


def _turned(steps: Tensor, dtype: torch.dtype) -> Tensor:
    angles = ((steps + _TURN // 2) % _TURN - _TURN // 2).to(dtype) * (math.tau / _TURN)
    return torch.complex(angles.cos(), angles.sin())


def _by_token(states: Tensor, sequence: Tensor, dim: int, packed: bool) -> Tensor:
    return states[sequence].movedim(0, dim - 1)[None] if packed else states.unsqueeze(dim)
