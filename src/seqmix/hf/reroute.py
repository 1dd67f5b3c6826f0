"""Copies of transformers' functions that call seqmix's.

A layer calls globals of its modelling module, which every model of its kind shares. A copy of its `forward` runs the
same bytecode, but reads some globals under other names, which stand beside the originals. So the model's own code
still decides what happens, other models see no change, and `torch.compile` traces an ordinary function.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

PREFIX = "_seqmix_"
_SHARED_HELPERS = ("transformers.masking_utils", "transformers.models.")


class Read(NamedTuple):
    """A global for which a copy has a stand-in. The copy is stale once the module has another value there."""

    module: Any
    name: str
    value: Any


class Rerouted(NamedTuple):
    """What stands in for a value, and the jobs that it gives to seqmix."""

    value: Any
    jobs: frozenset[str] = frozenset()
    reads: tuple[Read, ...] = ()


def _joined(value: Any, parts: list[Rerouted]) -> Rerouted:
    reads = {(id(read.module), read.name): read for part in parts for read in part.reads}
    return Rerouted(value, frozenset[str]().union(*(part.jobs for part in parts)), tuple(reads.values()))


class Rerouter:
    """`route(name, value, code, home)` says what stands in for a global that `code` reads, or gives None to keep it.

    A copy also reads the layer's `methods` with PREFIX before their names. So only copies reach what is put there.
    """

    def __init__(
        self, route: Callable[[str, Any, CodeType, dict[str, Any]], Rerouted | None], methods: tuple[str, ...]
    ) -> None:
        self.route, self.methods = route, methods
        self.known: dict[FunctionType, Rerouted] = {}

    def __call__(self, value: Any) -> Rerouted:
        """A function's copy, or a table of copies. What reaches no route comes back as it is."""
        if isinstance(value, FunctionType):
            if value not in self.known:
                self.known[value] = Rerouted(value)  # for a function that calls itself
                self.known[value] = self._function(value)
            return self.known[value]
        if type(value) is functools.partial and (inner := self(value.func)).value is not value.func:
            return inner._replace(value=functools.partial(inner.value, *value.args, **value.keywords))
        if type(value) is dict and all(callable(x) or type(x) is dict for x in value.values()):
            entries = {key: self(x) for key, x in value.items()}
            if any(entries[key].value is not x for key, x in value.items()):
                return _joined({key: entry.value for key, entry in entries.items()}, list(entries.values()))
        return Rerouted(value)

    def _function(self, function: FunctionType) -> Rerouted:
        parts: list[Rerouted] = []
        code = self._code(function.__code__, function.__globals__, parts)
        cells = function.__closure__ or ()
        own_cells = tuple(self._cell(cell, parts) for cell in cells)
        if code is function.__code__ and all(own is cell for own, cell in zip(own_cells, cells)):
            return Rerouted(function)
        copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, own_cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return _joined(functools.update_wrapper(copy, function), parts)

    def _cell(self, cell: CellType, parts: list[Rerouted]) -> CellType:
        """A decorator keeps the function that it wraps in a cell."""
        if cell == CellType() or not isinstance(cell.cell_contents, FunctionType):
            return cell
        inner = self(cell.cell_contents)
        parts.append(inner)
        return cell if inner.value is cell.cell_contents else CellType(inner.value)

    def _code(self, code: CodeType, home: dict[str, Any], parts: list[Rerouted]) -> CodeType:
        is_stock = home.get("__name__", "").startswith("transformers.models.")
        renamed = {name: PREFIX + name for name in self.methods if is_stock and name in code.co_names}
        for name in code.co_names:
            if name not in home:
                continue
            value = _unwrapped(home[name])
            found = self.route(name, value, code, home) or (self(value) if _is_helper(value, home) else Rerouted(value))
            if found.value is not value and _is_only_global(name, code):
                if getattr(module := sys.modules.get(home.get("__name__", "")), "__dict__", None) is home:
                    found = found._replace(reads=(Read(module, name, home[name]), *found.reads))
                # Models that were switched before and after a patch need stand-ins of their own.
                renamed[name] = f"{PREFIX}{name}_{abs(hash(tuple(id(read.value) for read in found.reads))):x}"
                home[renamed[name]] = found.value
                parts.append(found)
        constants = tuple(self._code(x, home, parts) if isinstance(x, CodeType) else x for x in code.co_consts)
        if not renamed and all(own is x for own, x in zip(constants, code.co_consts)):
            return code
        return code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names), co_consts=constants)


def _unwrapped(value: Any) -> Any:
    """Where the package `kernels` is installed, transformers turns some functions into modules that call them."""
    forward = vars(type(value)).get("forward")
    if isinstance(forward, FunctionType) and forward.__module__.startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func", value)
    return value


def _is_helper(value: Any, home: dict[str, Any]) -> bool:
    """Whether to look inside a global: libraries that a model merely uses are not followed."""
    if not isinstance(value, FunctionType):
        return type(value) is dict
    module, package = value.__module__ or "", home.get("__package__") or home.get("__name__") or ""
    return module.startswith(_SHARED_HELPERS) or (package != "transformers" and module.startswith(package))


def _is_only_global(name: str, code: CodeType) -> bool:
    """Bytecode has one table for the names of globals and of attributes."""
    uses = {op.opname for op in dis.get_instructions(code) if op.opcode in dis.hasname and op.argval == name}
    return uses == {"LOAD_GLOBAL"}
