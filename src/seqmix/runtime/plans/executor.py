"""Finding the plan that serves a call, and running it.

Plans are filed by a call's device, dtypes and flags. Its sizes, strides, alignments and numbers decide only through
each plan's guards, so a length that was never seen before usually finds a plan too.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import private
from seqmix.runtime.backends import Route
from seqmix.runtime.plans.buffers import Buffer
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import Scope, Symbol
from seqmix.runtime.plans.writer import Writer

_MOST_PER_KEY = 64
_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()


class Planned(NamedTuple):
    """One direction of a call. The eager back end has no plan, but a function of the real arguments."""

    route: Route
    plan: Plan | Callable[..., list[Tensor]]
    saved: Buffer | None = None  # what a backward is given


class Program(NamedTuple):
    run: Callable[..., list[Tensor] | None]
    route: Route


def stand_ins(scope: Scope, names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """A call's arguments as plans see them: tensors become buffers, and numbers symbols."""
    found: list[Any] = []
    for name, x in zip(names, values):
        if isinstance(x, Tensor):
            found.append(Buffer.given(scope, name, x))
        else:
            found.append(Symbol(scope, name, x) if type(x) in (int, float) else x)
    return found


class Executor:
    """Runs calls whose arguments have these `names`. `planner` takes their stand-ins.

    The `tensors` and `numbers` among them may be None. The others are flags.
    """

    def __init__(
        self, names: Sequence[str], tensors: Sequence[str], numbers: Sequence[str], planner: Callable[..., Planned]
    ) -> None:
        self.names, self.planner = names, planner
        self.programs: dict[tuple[Any, ...], list[Program]] = {}
        parts = [
            f"None if {x} is None else {x}.dtype" if x in tensors else f"{x} is None" if x in numbers else x
            for x in names
        ]
        self._key = eval(f"lambda {', '.join(names)}: ({', '.join(parts)})")
        _executors.add(self)

    def __call__(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Route]:
        """The results, and the route that gave them."""
        first = arguments[0]
        index = first.get_device()
        if index >= 0 and index != private.current_device():
            with torch.cuda.device(index):
                return self(arguments)
        precision = first.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision
        key = index, precision, self._key(*arguments)
        for run, route in self.programs.get(key, ()):
            if (results := run(*arguments)) is not None:
                return results, route
        program = self.program(arguments)
        self.programs[key] = [program, *self.programs.get(key, [])[: _MOST_PER_KEY - 1]]
        results = program.run(*arguments)
        assert results is not None, "a plan's conditions hold for the call that it was made for"
        return results, program.route

    def program(self, arguments: Sequence[Any]) -> Program:
        scope = Scope()
        route, plan, saved = self.planner(*stand_ins(scope, self.names, arguments))
        if isinstance(plan, Plan):
            return Program(Writer(plan, scope, saved).function(self.names), route)
        holds = Writer(Plan(arguments[0].device), scope, None).function(self.names)
        return Program(lambda *given: None if holds(*given) is None else plan(*given), route)


def forget() -> None:
    """Drop every plan. For tests and tools that change how calls are planned."""
    for executor in _executors:
        executor.programs.clear()
