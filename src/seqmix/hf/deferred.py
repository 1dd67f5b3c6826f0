"""Stand-ins for large tensors that seqmix has no need of. Any other code that reads one gets the tensor."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Deferred:
    def dense(self) -> Any:
        """What transformers would have made."""
        raise NotImplementedError

    def replaced(self, **changes: Any) -> Any:
        new = object.__new__(type(self))
        for name, x in (self.__dict__ | changes).items():
            setattr(new, name, x)
        return new

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*as_stock(args), **{name: as_stock(x) for name, x in (kwargs or {}).items()})


class Movable(Deferred):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move to another device keeps the stand-in: accelerate makes one before every layer."""
        if len(args) != 1 or isinstance(args[0], (torch.dtype, Tensor)) or "dtype" in kwargs:
            return self.dense().to(*args, **kwargs)
        return self.replaced(
            **{name: x.to(args[0]) for name, x in vars(self).items() if isinstance(x, Tensor | Movable)}
        )


def _as_tensor(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Deferred, *others: Any) -> Any:
        return operation(*others, self.dense()) if reflected else operation(self.dense(), *as_stock(others))

    return method


for _name in "getitem invert neg eq ne lt le gt ge add sub mul truediv matmul and or".split():
    setattr(Deferred, f"__{_name}__", _as_tensor(getattr(operator, f"__{_name}__")))
for _name in "add sub mul matmul and or".split():
    setattr(Deferred, f"__r{_name}__", _as_tensor(getattr(operator, f"__{_name}__"), reflected=True))


class Namespace:
    """Stands in for a module, with some functions of its own."""

    def __init__(self, module: Any, **own: Callable[..., Any]) -> None:
        vars(self).update(own, module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def as_stock(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)([as_stock(part) for part in x])
    return x.dense() if isinstance(x, Deferred) else x
