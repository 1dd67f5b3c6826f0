"""A result that is computed only if it is read."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqmix.runtime import private


class _Lazy(Tensor):
    """Whatever is asked of it, even its shape, is asked of its value."""

    value: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_values(args), **{name: _values(x) for name, x in (kwargs or {}).items()})


def _values(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_values, x))
    return x.value() if isinstance(x, _Lazy) else x


def lazy(name: str, compute: Callable[..., Tensor], **inputs: Any) -> Tensor:
    """`compute(**inputs)`, with no gradient. Reading it raises if an input has been changed in place by then."""
    if torch.compiler.is_compiling():  # which drops what is not used
        return compute(**inputs)
    # A tensor that was made under `inference_mode` does not count its changes, so it is copied.
    tensors = {key: x for key, x in inputs.items() if isinstance(x, Tensor)}
    tensors = {key: x.clone() if x.is_inference() else x.detach() for key, x in tensors.items()}
    versions = {key: private.write_count(x) for key, x in tensors.items() if not x.is_inference()}

    @functools.cache
    def value() -> Tensor:
        if changed := [key for key, version in versions.items() if private.write_count(tensors[key]) != version]:
            raise RuntimeError(f"{name} must be read before {changed[0]} is changed in place, got a read after that")
        return compute(**inputs | tensors)

    result = torch.empty(0).as_subclass(_Lazy)
    result.value = value
    return result
