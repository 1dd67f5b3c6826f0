"""Replacing the methods of one module, so that copies and pickles keep the replacement and `restore` finds it."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from seqmix.hf import notices
from seqmix.hf.routes import reroute

Function = Callable[..., Any]
_REPLICATE = "_replicate_for_data_parallel"
_FORWARD = "_seqmix_forward"  # for when accelerate takes the function of `forward`, and binds it to the module


class Method:
    """The rerouted copy of `function`, for `module` unless that is None.

    With `around`, the call is `around(copy, module, ...)`. `shadowed` is the module's own attribute before, if any.

    A module holds `bound`, a true method of this object. Copies and pickles of that keep the replacement, which they
    would not if it were bound to the module. And `torch.compile` knows it by its code, so like layers share a graph.
    """

    def __init__(self, function: Function, module: nn.Module | None, around: Function | None, shadowed: Any) -> None:
        self.function, self.module, self.around, self.shadowed = function, module, around, shadowed
        self.copy = reroute(function).value
        call = FunctionType(_call.__code__, globals(), function.__name__)  # the compiler could not follow a closure
        if module is not None:  # transformers reads a model's signature to learn which inputs it takes
            vars(call)["__signature__"] = inspect.signature(function)
        self.bound = vars(self)[call.__name__] = MethodType(call, self)  # a method is unpickled by its name

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.function, self.module, self.around, self.shadowed)


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = self if isinstance(self, Method) else getattr(self, _FORWARD).__self__
    args = args if own.module is None else (own.module, *args)
    return own.copy(*args, **kwargs) if own.around is None else own.around(own.copy, *args, **kwargs)


def replacements_of(module: nn.Module) -> dict[str, Method]:
    owners = {slot: x.__self__ for slot, x in vars(module).items() if isinstance(x, MethodType)}
    return {slot: owner for slot, owner in owners.items() if isinstance(owner, Method)}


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
    vars(module)[slot] = Method(function, owner, around, vars(module).get(slot)).bound
    if name == "forward":
        vars(module)[_FORWARD] = vars(module)[slot]
    vars(module)[_REPLICATE] = Method(_replicate, module, None, None).bound


def restore(module: nn.Module) -> None:
    attributes = vars(module)
    for name in (notices.NUMBER, _FORWARD):
        attributes.pop(name, None)
    for slot, method in replacements_of(module).items():
        if method.shadowed is not None:
            attributes[slot] = method.shadowed
        elif slot == "_old_forward":
            attributes[slot] = MethodType(method.function, module)
        else:
            del attributes[slot]


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, whose methods would still be bound to the original."""
    replica = getattr(type(module), _REPLICATE)(module)
    for slot, method in replacements_of(module).items():
        if method.module is module:
            vars(replica)[slot] = Method(method.function, replica, method.around, None).bound
    return replica


def keeping(function: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a method that resets its layers' `forward`, as transformers' handling of hub kernels does, and undo that."""
    before = [(module, *entry) for module in model.modules() for entry in replacements_of(module).items()]
    result = function(model, *args, **kwargs)
    for module, slot, method in before:
        if slot not in vars(module) or getattr(vars(module)[slot], "__func__", None) is method.function:
            vars(module)[slot] = method.bound
    return result
