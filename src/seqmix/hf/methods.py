"""Replacing the methods of one module, so that copies and pickles keep the replacement and `restore` finds it."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from seqmix.hf import notices
from seqmix.hf.routes import reroute

Function = Callable[..., Any]
_REPLICATE = "_replicate_for_data_parallel"


class Method(functools.partial[Any]):
    """The rerouted copy of `function`, bound to `module` unless that is None.

    With `around`, the call is `around(copy, module, ...)`. `shadowed` is the module's own attribute before, if any.
    """

    function: Function
    module: nn.Module | None
    around: Function | None
    shadowed: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind, (self.function, self.module, self.around, self.shadowed)


def _bind(function: Function, module: nn.Module | None, around: Function | None, shadowed: Any) -> Method:
    copy, owner = reroute(function).value, () if module is None else (module,)
    method = Method(copy, *owner) if around is None else Method(around, copy, *owner)
    method.function, method.module, method.around, method.shadowed = function, module, around, shadowed
    # transformers reads a model's signature to learn which inputs it takes.
    method.__signature__ = inspect.signature(functools.partial(function, *owner))  # type: ignore[attr-defined]
    method.__name__ = function.__name__  # type: ignore[attr-defined]
    return method


def _slot(module: nn.Module, name: str) -> str:
    """accelerate's hooks take over `forward`, and call what they found there."""
    return "_old_forward" if name == "forward" and "_old_forward" in vars(module) else name


def function_of(module: nn.Module, name: str) -> Function | None:
    """The function that `module.name(...)` runs, or None if something opaque has taken its place."""
    method = getattr(module, _slot(module, name), None)
    if isinstance(method, MethodType):
        return method.__func__ if method.__self__ is module else None
    return method if inspect.isfunction(method) and name != "forward" else None


def replace(module: nn.Module, name: str, around: Function | None = None, default: Function | None = None) -> None:
    """`default` is the plain function to take where the module has no such method."""
    slot, function = _slot(module, name), function_of(module, name) or default
    assert function is not None, name
    owner = module if isinstance(getattr(module, slot, None), MethodType) else None
    vars(module)[slot] = _bind(function, owner, around, vars(module).get(slot))
    vars(module)[_REPLICATE] = _bind(_replicate, module, None, None)


def restore(module: nn.Module) -> None:
    attributes = vars(module)
    attributes.pop(notices.NUMBER, None)
    for slot, method in list(attributes.items()):
        if not isinstance(method, Method):
            continue
        if method.shadowed is not None:
            attributes[slot] = method.shadowed
        elif slot == "_old_forward":
            attributes[slot] = MethodType(method.function, module)
        else:
            del attributes[slot]


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, whose methods would still be bound to the original."""
    replica = getattr(type(module), _REPLICATE)(module)
    for slot, method in vars(module).items():
        if isinstance(method, Method) and method.module is module:
            vars(replica)[slot] = _bind(method.function, replica, method.around, None)
    return replica


def keeping(function: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a method that resets its layers' `forward`, as transformers' handling of hub kernels does, and undo that."""
    before = [(x, slot, own) for x in model.modules() for slot, own in vars(x).items() if isinstance(own, Method)]
    result = function(model, *args, **kwargs)
    for module, slot, method in before:
        if slot not in vars(module) or getattr(vars(module)[slot], "__func__", None) is method.function:
            vars(module)[slot] = method
    return result
