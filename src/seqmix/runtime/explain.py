"""`seqmix.explain`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from seqmix.runtime.fields import Flat
from seqmix.runtime.plans.executor import Planned
from seqmix.runtime.plans.plan import Launch, Plan
from seqmix.runtime.registration import OPERATORS, Registered


@dataclass(frozen=True)
class Direction:
    """The back end that runs, its kernels in order, and why each faster back end does not."""

    backend: str
    kernels: tuple[str, ...]
    refused: dict[str, str]


@dataclass(frozen=True)
class Explanation:
    operator: str
    forward: Direction
    backward: Direction | None  # None for a decoding step
    plan: str  # whether the forward would need a new plan, and why it does or once did

    def __str__(self) -> str:
        lines = [f"seqmix.{self.operator}"]
        for name, direction in (("forward", self.forward), ("backward", self.backward)):
            if direction is not None:
                lines.append(f"  {name}: {direction.backend}")
                lines += [f"    runs {kernel}" for kernel in direction.kernels]
                lines += [f"    not {backend}: {reason}" for backend, reason in direction.refused.items()]
        return "\n".join([*lines, f"  plan: {self.plan}"])


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The route that `function(*args, **kwargs)` would take in each direction, and why faster ones refuse it.

    `function` is one of seqmix's operators or decoding steps. The arguments are checked, but nothing is compiled, runs
    or changes.
    """
    operator, leaves = _reached(function, args, kwargs)
    found = [
        Direction(getattr(route, name), _kernels(plan), dict(route.refusals[name]))
        for name, (route, plan, _) in operator.plan_all(leaves).items()
    ]
    program = operator.executor.find(leaves)
    if not isinstance(program, str):
        plan = f"cached. It was made because {program.reason}"
    else:
        plan = "none is needed" if found[0].backend == "eager" else f"new, because {program}"
    return Explanation(operator.name, found[0], found[1] if len(found) > 1 else None, plan)


def plans_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Planned]:
    """Each direction of the call."""
    operator, leaves = _reached(function, args, kwargs)
    return operator.plan_all(leaves)


def _reached(function: Callable[..., Any], args: Flat, kwargs: dict[str, Any]) -> tuple[Registered[Any], Flat]:
    if not getattr(function, "__module__", "").startswith("seqmix.ops."):
        raise TypeError(f"function must be one of seqmix's operators, such as seqmix.attention, got {function!r}")
    try:
        with _Stopper():
            function(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    raise TypeError(f"function must reach one of seqmix's operators, got {function!r}, which did not")


def _kernels(plan: Any) -> tuple[str, ...]:
    nodes = plan.nodes if isinstance(plan, Plan) else ()
    return tuple(x.kernel.name if isinstance(x, Launch) else f"PyTorch's {x.function.__name__}" for x in nodes)


class _Reached(Exception):
    """Carries an operator and its problem's leaves."""


class _Stopper(TorchFunctionMode):
    """Ends a call where it reaches its operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in OPERATORS:
            raise _Reached(OPERATORS[func], args)
        if func is torch.randint:  # a dropout's seed, which must not advance the generator
            return torch.zeros(args[1], dtype=torch.int64, **kwargs)
        return func(*args, **kwargs or {})
