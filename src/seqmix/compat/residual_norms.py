"""The norms that flash-attn and mamba-ssm fuse with dropout and a residual, in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.compat.norms import Norm
from seqmix.runtime.precision import wide

__all__ = ["RMSNorm", "layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, x1: Tensor | None = None,
    weight1: Tensor | None = None, bias1: Tensor | None = None, eps: float = 1e-6, dropout_p: float = 0.0,
    rowscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False, *,
    zero_centered_weight: bool = False, is_rms_norm: bool = False, return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None, residual_out: Tensor | None = None,
) -> Any:  # fmt: skip
    """The norm of `dropout(x * rowscale) + dropout(x1) + residual`.

    After it come a second norm of that sum if `weight1` is given, the sum if `prenorm`, and the two masks if asked for.
    """
    total, kept = _dropped(x.to(wide(x)) if rowscale is None else x.to(wide(x)) * rowscale[..., None], dropout_p)
    other, kept1 = (None, None) if x1 is None else _dropped(x1.to(total.dtype), dropout_p)
    for term in (other, residual):
        total = total if term is None else total + term
    unit = (F.rms_norm if is_rms_norm else F.layer_norm)(total, total.shape[-1:], eps=eps)

    def affine(weight: Tensor, bias: Tensor | None) -> Tensor:
        y = unit * (weight.to(unit.dtype) + 1 if zero_centered_weight else weight)
        return (y if bias is None else y + bias).to(out_dtype or x.dtype)

    results: list[Any] = [affine(weight, bias) if out is None else out.copy_(affine(weight, bias))]
    results += [] if weight1 is None else [affine(weight1, bias1)]
    total = total.to(residual.dtype if residual is not None else total.dtype if residual_in_fp32 else x.dtype)
    total = total if residual_out is None else residual_out.copy_(total)
    results += [total] * bool(prenorm) + [kept, kept1] * bool(return_dropout_mask)
    return tuple(results) if len(results) > 1 else results[0]


def _dropped(x: Tensor, probability: float) -> tuple[Tensor, Tensor | None]:
    return torch.native_dropout(x, probability, True) if probability else (x, None)


def rms_norm_fn(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(x, weight, bias, *args, **kwargs, is_rms_norm=True)


def layer_norm_linear_fn(
    x: Tensor, norm_weight: Tensor, norm_bias: Tensor | None, linear_weight: Tensor, linear_bias: Tensor | None,
    residual: Tensor | None = None, eps: float = 1e-6, prenorm: bool = False, residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:  # fmt: skip
    options: dict[str, Any] = {"eps": eps, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    y, total = layer_norm_fn(x, norm_weight, norm_bias, residual, prenorm=True, **options)
    y = F.linear(y, linear_weight.to(y.dtype), None if linear_bias is None else linear_bias.to(y.dtype))
    return (y, total) if prenorm else y


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm_fn(x, weight, None, eps=epsilon)


def dropout_add_layer_norm(
    x0: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, dropout_p: float, epsilon: float,
    rowscale: Tensor | None = None, layerscale: Tensor | None = None, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False, *, is_rms_norm: bool = False,
) -> Any:  # fmt: skip
    """flash-attn's older interface. `layerscale` multiplies each channel of `x0`."""
    y, total, kept, _ = layer_norm_fn(
        x0 if layerscale is None else x0 * layerscale.to(x0.dtype), weight, bias, residual, eps=epsilon,
        dropout_p=dropout_p, rowscale=rowscale, prenorm=True, residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm, return_dropout_mask=True,
    )  # fmt: skip
    results = [y, total] if prenorm else [y]
    if return_dropout_mask:
        results.append(torch.ones_like(x0, dtype=torch.uint8) if kept is None else kept.to(torch.uint8))
    return tuple(results) if len(results) > 1 else y


def dropout_add_rms_norm(*args: Any, **kwargs: Any) -> Any:
    return dropout_add_layer_norm(*args, **kwargs, is_rms_norm=True)


class RMSNorm(Norm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, *, zero_centered_weight: bool = False,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, device, dtype)
        self.drop, self.zero_centered_weight = nn.Dropout(dropout_p) if dropout_p else None, zero_centered_weight
        self.reset_parameters()

    def reset_parameters(self) -> None:
        assert self.weight is not None
        nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        assert self.weight is not None
        return rms_norm_fn(
            x, self.weight, None, residual, eps=self.eps, dropout_p=self.drop.p if self.drop and self.training else 0.0,
            prenorm=prenorm, residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip
