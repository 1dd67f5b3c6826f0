"""The definition of `beta_sigmoid`, in the dtype of its input."""

from torch import Tensor


def beta_sigmoid(x: Tensor, scale: float = 1.0) -> Tensor:
    return scale * x.sigmoid()
