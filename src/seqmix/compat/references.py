"""The packages' `*_ref` functions: the same calls in float64, and so in PyTorch, with the results rounded back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqmix.compat import causal_conv1d, mamba_ssm, residual_norms
from seqmix.runtime.precision import widest


def _exact(function: Callable[..., Any], lead: Tensor, *args: Any, later: Any = None, **kwargs: Any) -> Any:
    """The first result gets the dtype of `lead`. So do the others, unless `later` is theirs."""

    def widened(x: Any) -> Any:
        return widest(x) if isinstance(x, Tensor) and x.is_floating_point() else x

    found = function(widest(lead), *map(widened, args), **{name: widened(x) for name, x in kwargs.items()})
    if isinstance(found, Tensor):
        return found.to(lead.dtype)
    return found[0].to(lead.dtype), *(x.to(later or lead.dtype) for x in found[1:])


def selective_scan_ref(u: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _exact(mamba_ssm.selective_scan_fn, u, *args, later=torch.promote_types(u.dtype, torch.float32), **kwargs)


def mamba_inner_ref(xz: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _exact(mamba_ssm.mamba_inner_fn, xz, *args, **kwargs)


def selective_state_update_ref(state: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _exact(lambda *given, **more: mamba_ssm.selective_state_update(state, *given, **more), x, *args, **kwargs)


def gated_rms_norm_ref(x: Tensor, *args: Any, upcast: bool = True, **kwargs: Any) -> Tensor:
    return _exact(mamba_ssm.rmsnorm_fn, x, *args, **kwargs)


def causal_conv1d_ref(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, initial_states: Tensor | None = None,
    return_final_states: bool = False, final_states_out: Tensor | None = None, activation: str | None = None,
) -> Any:  # fmt: skip
    options = weight, bias, None, initial_states, return_final_states, None, activation
    found = _exact(causal_conv1d.causal_conv1d_fn, x, *options)
    return (
        (found[0], final_states_out.copy_(found[1])) if return_final_states and final_states_out is not None else found
    )


def causal_conv1d_update_ref(x: Tensor, conv_state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def update(wide_x: Tensor, *given: Any, **more: Any) -> Tensor:
        return causal_conv1d.causal_conv1d_update(wide_x, conv_state, *given, **more)

    return _exact(update, x, *args, **kwargs)


def layer_norm_ref(
    x: Tensor, *args: Any, dropout_mask: Tensor | None = None, dropout_mask1: Tensor | None = None,
    upcast: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    """Given masks take the place of its own dropout."""
    if dropout_mask is not None:
        kept = 1 - kwargs.pop("dropout_p", 0.0)
        x = x * dropout_mask / kept
        if dropout_mask1 is not None:
            kwargs["x1"] = kwargs["x1"] * dropout_mask1 / kept
    return _exact(residual_norms.layer_norm_fn, x, *args, **kwargs)


def rms_norm_ref(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return layer_norm_ref(x, *args, **kwargs, is_rms_norm=True)
