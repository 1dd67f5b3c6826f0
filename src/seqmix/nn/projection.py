"""All of a layer's input projections as one product, whose backward takes each part's gradient where it lies.

Separate projections would each give a gradient of the input to be added up, and one whose output is split would need
the parts' gradients joined. Both are passes over memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.runtime import private

_ROW_ALIGNMENT = 64  # channels, so that kernels read each part in place
_NARROW = 512  # channels. Narrower parts are joined after all, since each product passes over the input's gradient.


def is_joinable(modules: Sequence[nn.Module]) -> bool:
    """Whether to `project` with these: in training, if nothing such as an adapter or a hook would be passed over."""
    if (
        not torch.is_grad_enabled()
        or private.in_forward_mode()
        or (not torch.compiler.is_compiling() and private.in_transform())
    ):
        return False
    return all(_is_plain(module) for module in modules)


def _is_plain(module: Any) -> bool:
    if private.has_hooks(module):
        return False
    if type(module) is nn.Sequential:
        return len(module) > 0 and _is_plain(module[0])
    return type(module) is nn.Linear and module.bias is None and type(module.weight) in (Tensor, nn.Parameter)


def project(x: Tensor, modules: Sequence[Any], splits: Sequence[int]) -> list[Tensor]:
    """The parts of the first module's output, which has the sizes `splits`, and then each other module's output."""
    weights: list[Any] = [(module[0] if type(module) is nn.Sequential else module).weight for module in modules]
    if torch.is_autocast_enabled(kind := x.device.type) and x.dtype != torch.float64:
        x, *weights = (y.to(torch.get_autocast_dtype(kind)) for y in (x, *weights))
    parts = list(_Projection.apply(x, (*splits, *(len(weight) for weight in weights[1:])), *weights))
    for i, module in enumerate(modules[1:], len(splits)):
        for later in list(module)[1:] if type(module) is nn.Sequential else ():
            parts[i] = later(parts[i])
    return parts


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, ...], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.sizes, padding = sizes, -sum(sizes) % _ROW_ALIGNMENT
        ctx.save_for_backward(x, *weights)
        padded = [*weights, x.new_zeros(padding, x.shape[-1])] if padding else weights
        return F.linear(x, torch.cat(padded) if len(padded) > 1 else padded[0]).split([*sizes, padding], -1)[:-1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, first, *others = ctx.saved_tensors
        own = len(ctx.sizes) - len(others)
        weights, rows = [*first.split(ctx.sizes[:own]), *others], x.flatten(0, -2)
        narrow = [i for i, size in enumerate(ctx.sizes) if size < _NARROW]
        groups = [[i] for i in range(len(weights)) if i not in narrow] + [narrow] * bool(narrow)
        d_x = None
        d_weights: dict[int, Tensor] = {}
        with torch.autocast(x.device.type, enabled=False):
            for group in groups:
                d_y = _joined([grads[i] for i in group], -1).flatten(0, -2)
                if ctx.needs_input_grad[0]:
                    weight = _joined([weights[i] for i in group], 0)
                    d_x = d_y @ weight if d_x is None else d_x.addmm_(d_y, weight)
                if any(ctx.needs_input_grad[2:]):
                    d_weights.update(zip(group, (d_y.T @ rows).split([ctx.sizes[i] for i in group])))
        found = [d_weights[i] for i in sorted(d_weights)]
        by_weight = [_joined(found[:own], 0), *found[own:]] if found else [None] * (1 + len(others))
        return None if d_x is None else d_x.view(x.shape), None, *by_weight


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def convolve_parts(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None, **options: Any) -> list[Tensor]:
    """`seqmix.causal_conv` of the parts side by side, without joining them or their gradients."""
    sizes = [x.shape[-1] for x in parts]
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    return [seqmix.causal_conv(*own, **options) for own in zip(parts, weight.split(sizes), biases)]
