"""The scan of complex numbers, made of real ones.

A gate is r e^(i theta). In a frame that has turned by the sum of its sequence's thetas so far, the gate is only r, and
scales the real and the imaginary part alike. Those sums are whole numbers of tiny steps, so they are exact modulo a
turn at any length, and no sequence's rounding or NaN reaches another. The frame also grows by what rounding r to
float32 took from it, which would otherwise add up over a long memory.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from seqmix.runtime import sequences
from seqmix.runtime.precision import widest

_TURN = 2**48
_MOST_ROUNDING = 2**-24  # relative, of a normal float32
# Takes real gates, inputs and an initial state, and returns every state and the last.
RealScan = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def complex_scan(
    real_scan: RealScan, gates: Tensor, inputs: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None, dim: int,
    reverse: bool, log_gates: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """All three tensors have one complex dtype, and the gates have the shape of the inputs."""
    length, dtype = inputs.shape[dim], inputs.real.dtype
    tokens, along_time = torch.arange(length, device=inputs.device), (-1, *[1] * (inputs.dim() - dim - 1))
    bounds = torch.arange(2, device=inputs.device) * length
    if cu_seqlens is not None:
        bounds = sequences.canonical(cu_seqlens).clamp(max=length)
        outside = ((tokens < bounds[0]) | (tokens >= bounds[-1])) & sequences.is_valid(cu_seqlens, length)
        gates = gates.masked_fill(outside.view(along_time), 0)
    sequence = sequences.owners(bounds, length)
    edges = bounds[sequence + reverse]  # where each token's sequence begins, in the scan's direction

    sizes, logs = _split(gates.detach(), log_gates)
    steps = (torch.view_as_real(logs) * (_TURN / math.tau)).round().long()
    sums = torch.cat([steps.sum(dim, keepdim=True) * 0, steps.cumsum(dim)], dim)
    so_far = sums.narrow(dim, int(not reverse), length) - sums.index_select(dim, edges)
    so_far = -so_far if reverse else so_far
    frames, inverse_frames = _frame(so_far, dtype), _frame(-so_far, dtype)
    last_frames = _frame(sums.index_select(dim, bounds).diff(dim=dim), dtype)
    last_frames = last_frames.squeeze(dim) if cu_seqlens is None else last_frames[0].movedim(dim - 1, 0)

    def solve(terms: Tensor) -> tuple[Tensor, Tensor]:
        terms = terms * inverse_frames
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
        opens = (tokens + reverse == edges).view(along_time)
        before = torch.where(opens, opening, before)
    factors = gates.exp() if log_gates else gates
    return solve(inputs + (factors - factors.detach()) * before)


def _split(gates: Tensor, log_gates: bool) -> tuple[Tensor, Tensor]:
    """The real scan's gates, and the complex logarithm of the factor that is left for the frame."""
    exact = widest(gates).exp() if log_gates else widest(gates)
    sizes = exact.abs().to(gates.real.dtype)
    rounding = (exact.abs() / sizes).log().nan_to_num(0).clamp(-_MOST_ROUNDING, _MOST_ROUNDING)
    return sizes, torch.complex(rounding, exact.angle())


def _frame(steps: Tensor, dtype: torch.dtype) -> Tensor:
    growth, turn = steps.unbind(-1)
    turn = (turn + _TURN // 2) % _TURN - _TURN // 2
    return torch.complex(growth.to(dtype), turn.to(dtype)).mul_(math.tau / _TURN).exp_()


def _by_token(states: Tensor, sequence: Tensor, dim: int, packed: bool) -> Tensor:
    return states[sequence].movedim(0, dim - 1)[None] if packed else states.unsqueeze(dim)
