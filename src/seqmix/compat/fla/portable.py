"""What fla's models need beside their mixers, in plain PyTorch, so that they run on a CPU."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seqmix.compat.flash_attn.small import swiglu
from seqmix.runtime.precision import wide


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(swiglu(x, y), weight, bias)


def cross_entropy(self: Any, input: Tensor, target: Tensor) -> Tensor:
    for name in ("lse_square_scale", "logit_softcapping", "process_group", "return_z_loss", "use_l2warp"):
        if value := getattr(self, name, None):
            raise ValueError(f"{name} needs fla's kernel and so a GPU, got {name}={value!r} on a CPU")
    return F.cross_entropy(
        input.to(wide(input)) * self.logit_scale, target, ignore_index=self.ignore_index, reduction=self.reduction,
        label_smoothing=self.label_smoothing,
    )  # fmt: skip


def linear_cross_entropy(self: Any, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return cross_entropy(self, F.linear(x, weight, bias).flatten(0, -2), target.flatten())


LOSSES = {"FusedCrossEntropyLoss": cross_entropy, "FusedLinearCrossEntropyLoss": linear_cross_entropy}  # their forwards
