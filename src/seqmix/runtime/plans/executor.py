"""Finding the plan that serves a call, and running it.

Plans are filed by a call's device, dtypes and flags. Its sizes, strides, alignments and numbers decide only through
each plan's guards, so a length that was never seen before usually finds a plan too.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import private
from seqmix.runtime.backends import Route
from seqmix.runtime.plans.buffers import Buffer
from seqmix.runtime.plans.plan import CompileError, Plan
from seqmix.runtime.plans.symbols import Scope, Symbol
from seqmix.runtime.plans.writer import Writer

_MOST_PER_KEY = 64
_log = logging.getLogger("seqmix")
_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()


class Planned(NamedTuple):
    """One direction of a call. The eager back end has no plan, but a function of the real arguments."""

    route: Route
    plan: Plan | Callable[..., list[Tensor]]
    saved: Buffer | None = None  # what a backward is given


class Program(NamedTuple):
    run: Callable[..., list[Tensor] | None]  # gives None, having done nothing, if a guard fails
    route: Route
    scope: Scope  # with the guards
    reason: str  # why no earlier plan served the call that this one was made for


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

    The `tensors` and `numbers` among them may be None. The others are flags. `plan_ahead` may give a later plan whose
    kernels are to be compiled beside a call's own.
    """

    def __init__(
        self, title: str, names: Sequence[str], tensors: Sequence[str], numbers: Sequence[str],
        planner: Callable[..., Planned], plan_ahead: Callable[[Any], Plan | None],
    ) -> None:  # fmt: skip
        self.title, self.names, self.planner, self.plan_ahead = title, names, planner, plan_ahead
        self.programs: dict[tuple[Any, ...], list[Program]] = {}
        parts = [
            f"None if {x} is None else {x}.dtype" if x in tensors else f"{x} is None" if x in numbers else x
            for x in names
        ]
        self._key = eval(f"lambda {', '.join(names)}: ({', '.join(parts)})")
        _executors.add(self)

    def __call__(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Route]:
        """The results, and the route that gave them."""
        index = arguments[0].get_device()
        if index >= 0 and index != private.current_device():
            with torch.cuda.device(index):
                return self(arguments)
        programs = self.programs.get(key := self._key_of(index, arguments), [])
        for program in programs:
            if (results := program.run(*arguments)) is not None:
                if program is not programs[0]:  # a new list, as another thread may be going through this one
                    self.programs[key] = [program, *(x for x in programs if x is not program)]
                return results, program.route
        program = self.program(arguments)
        self.programs[key] = [program, *programs[: _MOST_PER_KEY - 1]]
        results = program.run(*arguments)
        assert results is not None, "a plan's guards hold for the call that it was made for"
        return results, program.route

    def _key_of(self, device: int, arguments: Sequence[Any]) -> tuple[Any, ...]:
        flags = self._key(*arguments)  # which start with the first argument's dtype
        return device, flags[0] is torch.float32 and torch.backends.cuda.matmul.fp32_precision, flags

    def find(self, arguments: Sequence[Any]) -> Program | str:
        """The plan that would serve a call, or else the reason why none does. This runs nothing."""
        key, given = self._key_of(arguments[0].get_device(), arguments), dict(zip(self.names, arguments))
        failures = []
        for program in self.programs.get(key, ()):
            if (guard := program.scope.failed_guard(given)) is None:
                return program
            failures.append(guard)
        if failures:
            return f"the last plan needs {failures[0]}"
        if not self.programs:
            return "there is no plan yet"
        names = "the device", "TF32", *self.names
        differences = (
            [name for name, old, new in zip(names, (*other[:2], *other[2]), (*key[:2], *key[2])) if old != new]
            for other in list(self.programs)
        )
        fewest = min(differences, key=len)
        return f"the nearest plan has another dtype, presence or value of {', '.join(fewest)}"

    def program(self, arguments: Sequence[Any]) -> Program:
        reason = found if isinstance(found := self.find(arguments), str) else found.reason
        _log.debug("%s gets a new plan: %s", self.title, reason)
        try:
            return self._compiled(arguments, reason)
        except CompileError:  # the route now leaves out that back end
            return self._compiled(arguments, reason)

    def _compiled(self, arguments: Sequence[Any], reason: str) -> Program:
        scope = Scope()
        route, plan, saved = self.planner(*stand_ins(scope, self.names, arguments))
        if not isinstance(plan, Plan):
            holds = Writer(Plan(arguments[0].device), scope, None).function(self.names, self.title)
            return Program(lambda *given: None if holds(*given) is None else plan(*given), route, scope, reason)
        later = self.plan_ahead(arguments)
        compiling = [x.kernel.start_compiling() for x in plan.launches + ([] if later is None else later.launches)]
        run = Writer(plan, scope, saved).function(self.names, self.title)
        for future in filter(None, compiling):
            future.result()
        return Program(run, route, scope, reason)


def forget() -> None:
    """Drop every plan. For tests and tools that change how calls are planned."""
    for executor in _executors:
        executor.programs.clear()
