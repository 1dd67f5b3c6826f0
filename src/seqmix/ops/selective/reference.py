"""The definition of the selective scan, in the dtype of its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def selective_scan(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor | None = None, *, A: Tensor, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the output and the final state of a dense batch."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt, threshold=50) if dt_softplus else dt
    B, C = (y[:, :, None] if y.dim() == 3 else y for y in (B, C))
    state, outputs = x.new_zeros(len(x), *A.shape) if initial_state is None else initial_state, [x[:, :0]]
    for t, (x_t, dt_t, B_t, C_t) in enumerate(zip(*(y.unbind(1) for y in (x, dt, B, C)))):
        B_t, C_t = (y.repeat_interleave(len(A) // y.shape[1], 1) for y in (B_t, C_t))
        if seq_idx is not None and t > 0:
            state = state.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None], 0)
        state = (dt_t[..., None] * A).exp() * state + (dt_t * x_t)[..., None] * B_t
        outputs.append((state * C_t).sum(2)[:, None])
    out = torch.cat(outputs, 1) if D is None else torch.cat(outputs, 1) + D * x
    return out if z is None else out * F.silu(z), state
