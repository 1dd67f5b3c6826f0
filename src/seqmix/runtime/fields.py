"""The flat form of a problem, which PyTorch's schemas and the executor take.

A problem is a dataclass. Each of its fields is a tensor, a number, a flag or a *group*: another such dataclass. The
fields that are no groups are its *leaves*. Their names differ, and where they can, they are the public arguments'.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, get_type_hints

from torch import Tensor

P = TypeVar("P")
Flat = tuple[Any, ...]  # a problem's leaves, with its lead first, and then the other tensors

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "int",
    bool: "bool",
    str: "str",
}


class Layout(Generic[P]):
    """The leaves of one type of problem. `flatten` and `unflatten` are generated, since every call runs the first."""

    def __init__(self, kind: type[P]) -> None:
        lead: str = kind.LEAD  # type: ignore[attr-defined]
        found = sorted(_leaves_of(kind, "p"), key=lambda leaf: (leaf[0] != lead, not leaf[2].startswith("Tensor")))
        self.types = {name: schema_type for name, _, schema_type in found}
        assert len(self.types) == len(found), f"two leaves of {kind} have one name"
        self.names = tuple(self.types)
        self.tensors = sum(x.startswith("Tensor") for x in self.types.values())
        self.flatten: Callable[[P], Flat] = eval(f"lambda p: ({', '.join(path for _, path, _ in found)},)")
        classes: dict[str, Any] = {}
        body = f"lambda {', '.join(self.names)}: {_built(kind, classes)}"
        # A closure holds the classes, as `torch.compile` would look for globals in this module.
        self.unflatten: Callable[..., P] = eval(f"lambda {', '.join(classes)}: {body}")(**classes)


def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _leaves_of(kind: Any, path: str) -> Iterator[tuple[str, str, str]]:
    """Each leaf's name, the expression that reads it, and its type in a schema."""
    for name, hint in _hints(kind).items():
        if dataclasses.is_dataclass(hint):
            yield from _leaves_of(hint, f"{path}.{name}")
        else:
            yield name, f"{path}.{name}", _SCHEMA_TYPES[hint]


def _built(kind: Any, classes: dict[str, Any]) -> str:
    """The expression that builds a `kind` from variables that are named like its leaves."""
    classes[kind.__name__] = kind
    values = {name: _built(x, classes) if dataclasses.is_dataclass(x) else name for name, x in _hints(kind).items()}
    return f"{kind.__name__}({', '.join(f'{name}={value}' for name, value in values.items())})"


layout_of: Callable[[Any], Layout[Any]] = functools.cache(Layout)


def leaves(problem: object) -> dict[str, Any]:
    layout = layout_of(type(problem))
    return dict(zip(layout.names, layout.flatten(problem)))


def tensors(problem: object) -> dict[str, Tensor]:
    """The leaves that are tensors, without those that are absent."""
    found = list(leaves(problem).items())[: layout_of(type(problem)).tensors]
    return {name: x for name, x in found if x is not None}


def replace(problem: P, **changes: Any) -> P:
    """A copy with other values for some leaves."""
    return layout_of(type(problem)).unflatten(**leaves(problem) | changes)
