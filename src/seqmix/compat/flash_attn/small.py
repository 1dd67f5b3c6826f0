"""flash-attn's activations, cross entropy and all-gather, in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.distributed.collectives import gather
from seqmix.runtime.precision import wide


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return F.silu(x) * y


def fast_gelu_impl(input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def bias_gelu_impl(input: Tensor, bias: Tensor) -> Tensor:
    return fast_gelu_impl(input + bias).to(input.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return F.relu(x).square()


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    """Along the first axis. Its gradient is summed over the ranks."""
    group: Any = torch.distributed.group.WORLD if process_group is None else process_group
    return gather(input_, group.size(), group.group_name).flatten(0, 1)


def cross_entropy_loss(
    logits: Tensor, labels: Tensor, precomputed_lse: Tensor | None = None, label_smoothing: float = 0.0,
    logit_scale: float = 1.0, lse_square_scale: float = 0.0, ignore_index: int = -100, inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each row's loss, and the part of it that is the z-loss. `precomputed_lse` and `inplace_backward` are hints."""
    if process_group is not None and process_group.size() > 1:
        raise ValueError(f"process_group must not split the vocabulary, got one of {process_group.size()} ranks")
    logits = logits.to(wide(logits)) if logit_scale == 1 else logits.to(wide(logits)) * logit_scale
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    losses = F.cross_entropy(logits, labels.long(), reduction="none", **options)
    if not lse_square_scale:
        return losses, torch.zeros_like(losses)
    z_losses = (lse_square_scale * logits.logsumexp(-1).square()).masked_fill(labels == ignore_index, 0)
    return losses + z_losses, z_losses.detach()


class CrossEntropyLoss(nn.Module):
    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, logit_scale: float = 1.0,
        lse_square_scale: float = 0.0, inplace_backward: bool = False, process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale = logit_scale, lse_square_scale
        self.process_group, self.return_z_loss = process_group, return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        options = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        found = cross_entropy_loss(input, target, None, *options, False, self.process_group)
        count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
        loss, z_loss = (x if self.reduction == "none" else x.sum() / count for x in found)
        return (loss, z_loss) if self.return_z_loss else loss
