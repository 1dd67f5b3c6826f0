"""Replacing the methods of one module, so that copies and pickles keep the replacement and `restore` finds it."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from seqmix.hf import masks, notices
from seqmix.hf.deferred import as_stock
from seqmix.hf.reroute import PREFIX
from seqmix.hf.routes import reroute

Function = Callable[..., Any]
_REPLICATE = "_replicate_for_data_parallel"
_FORWARD = "_seqmix_forward"  # for when accelerate takes the function of `forward`, and binds it to the module


class Around(NamedTuple):
    """The call is `function(method, module, ...)`, where `method` is the rerouted copy."""

    function: Function
    only_observes: bool = False  # it always calls the method, so it may go around code that seqmix does not know
    is_needed: bool = False  # tokens are split across ranks, so unknown code may not take the call


def plainly(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class Method:
    """The rerouted copy of `function`, for `module` unless that is None.

    `shadowed` is the module's own attribute before, if any.

    A module holds `bound`, a true method of this object. Copies and pickles of that keep the replacement, which they
    would not if it were bound to the module. And `torch.compile` knows it by its code, so like layers share a graph.
    """

    def __init__(
        self, function: Function, module: nn.Module | None, around: Around | None, shadowed: Any, name: str,
        is_on: bool = True,
    ) -> None:  # fmt: skip
        self.function, self.module, self.shadowed, self.name = function, module, shadowed, name
        self.of_class = module is not None and shadowed is None and function is getattr(type(module), name, None)
        self.switch(around, is_on)
        call = _renamed(_call, function)
        if module is not None:  # transformers reads a model's signature to learn which inputs it takes
            vars(call)["__signature__"] = inspect.signature(function)
        if name == "forward" and shadowed is not None and hasattr(function, "__wrapped__"):
            # To take its wrapper off, accelerate follows `__wrapped__` to the end, and binds that to the module.
            vars(call)["__wrapped__"] = unwrapped = _renamed(_call_unwrapped, function)
            vars(unwrapped)["__signature__"] = inspect.signature(function)
        self.bound = vars(self)[call.__name__] = MethodType(call, self)  # a method is unpickled by its name

    def switch(self, around: Around | None, is_on: bool) -> None:
        """Other code may hold on to this method, so it changes in place."""
        self.around, self.is_on = around, is_on
        self.copy, _, self.reads = reroute(self.function)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        current = getattr(type(self.module), self.name) if self.of_class else self.function
        if not self.is_on:
            return current(*args, **kwargs)
        if current is not self.function or not all([getattr(x, name) is value for x, name, value in self.reads]):  # noqa: C419
            return self.run_unknown(current, *args, **kwargs)
        return self.copy(*args, **kwargs) if self.around is None else self.around.function(self.copy, *args, **kwargs)

    def run_unknown(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Other code has been hooked in since the switch, and gets the call."""
        if self.around is not None and self.around.only_observes:
            return self.around.function(function, *args, **kwargs)
        if self.around is not None and self.around.is_needed:
            raise RuntimeError(
                f"{type(self.module).__name__} was patched after enable, and cannot be split across ranks"
            )
        if self.module is not None:
            message = f"{type(self.module).__name__} was patched after enable, and now runs without seqmix"
            notices.warn_once(notices.number_of(self.module), f"{message}, so packed sequences may leak")
        return function(*as_stock(args), **masks.stock_keywords(kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.function, self.module, self.around, self.shadowed, self.name, self.is_on)


def _renamed(template: Function, like: Function) -> FunctionType:
    return FunctionType(template.__code__, globals(), like.__name__)  # the compiler could not follow a closure


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = self if isinstance(self, Method) else getattr(self, _FORWARD).__self__
    return own.run(*args, **kwargs) if own.module is None else own.run(own.module, *args, **kwargs)


def _call_unwrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    own, function = getattr(self, _FORWARD).__self__, type(self).forward
    return own.run_unknown(function, self, *args, **kwargs) if own.is_on else function(self, *args, **kwargs)


def _buried(module: nn.Module, name: str) -> Method | None:
    """The module's replacement of `forward`, if another library has since wrapped it or bound it anew."""
    held, outer = vars(module).get(_FORWARD), vars(module).get(_slot(module, name))
    if name != "forward" or held is None or outer is held or outer is None:
        return None
    ours = _call.__code__, _call_unwrapped.__code__
    inner = inspect.unwrap(outer, stop=lambda x: getattr(x, "__code__", None) in ours)
    return held.__self__ if getattr(inner, "__code__", None) in ours else None


def replacements_of(module: nn.Module) -> dict[str, Method]:
    owners = {slot: x.__self__ for slot, x in vars(module).items() if isinstance(x, MethodType)}
    return {slot: owner for slot, owner in owners.items() if isinstance(owner, Method)}


def _slot(module: nn.Module, name: str) -> str:
    """accelerate's hooks take over `forward`, and call what they found there."""
    return "_old_forward" if name == "forward" and "_old_forward" in vars(module) else name


def function_of(module: nn.Module, name: str) -> Function | None:
    """The function that `module.name(...)` runs, or None if something opaque has taken its place."""
    if (buried := _buried(module, name)) is not None:
        return buried.function
    method = getattr(module, _slot(module, name), None)
    if isinstance(method, MethodType):
        return method.__func__ if method.__self__ is module else None
    return method if inspect.isfunction(method) and name != "forward" else None


def replace(module: nn.Module, name: str, around: Around | None = None, default: Function | None = None) -> None:
    """`default` is the plain function to take where the module has no such method."""
    if name.startswith(PREFIX):  # a name that only rerouted copies read
        vars(module)[name] = Method(getattr(type(module), name.removeprefix(PREFIX)), module, around, None, name).bound
        return
    slot, function = _slot(module, name), function_of(module, name) or default
    assert function is not None, name
    if (buried := _buried(module, name)) is not None:
        buried.switch(around, is_on=True)
    else:
        owner = module if isinstance(getattr(module, slot, None), MethodType) else None
        vars(module)[slot] = Method(function, owner, around, vars(module).get(slot), name).bound
        if name == "forward":
            vars(module)[_FORWARD] = vars(module)[slot]
    vars(module)[_REPLICATE] = Method(_replicate, module, None, None, _REPLICATE).bound


def restore(module: nn.Module) -> None:
    attributes = vars(module)
    attributes.pop(notices.NUMBER, None)
    if _buried(module, "forward") is None and (held := attributes.pop(_FORWARD, None)) is not None:
        held.__self__.switch(None, is_on=False)
    for slot, method in replacements_of(module).items():
        method.switch(None, is_on=False)
        if slot in (_FORWARD, "_original_forward"):  # which the wrapper around a buried method still needs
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
    for slot, method in replacements_of(module).items():
        if method.module is module:
            vars(replica)[slot] = Method(method.function, replica, method.around, None, method.name, method.is_on).bound
    return replica


def keeping(function: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a method that resets its layers' `forward`, as transformers' handling of hub kernels does, and undo that."""
    before = [(module, *entry) for module in model.modules() for entry in replacements_of(module).items()]
    result = function(model, *args, **kwargs)
    for module, slot, method in before:
        if slot not in vars(module) or getattr(vars(module)[slot], "__func__", None) is method.function:
            vars(module)[slot] = method.bound
    return result
