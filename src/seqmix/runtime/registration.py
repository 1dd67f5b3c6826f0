"""What operators and decoding steps share: a schema from a problem's fields, and the choice of a back end."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from seqmix.runtime import backends, transforms
from seqmix.runtime.backends import Route
from seqmix.runtime.plans.executor import Executor, Planned
from seqmix.runtime.plans.plan import Plan

LIBRARY = torch.library.Library("seqmix", "FRAGMENT")
OPERATORS: dict[Any, "Registered"] = {}  # by PyTorch's op
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "int",
    bool: "bool",
    str: "str",
}


class Registered:
    """`problem` is a NamedTuple class. `modules` has each back end's module, fastest first."""

    def __init__(self, name: str, problem: Any, modules: dict[str, str]) -> None:
        self.name, self.problem, self.modules = name, problem, modules
        self.types = {field: _SCHEMA_TYPES[hint] for field, hint in get_type_hints(problem).items()}
        self.tensors = sum(kind.startswith("Tensor") for kind in self.types.values())
        self.executor = self.new_executor(self.plan_forward)

    def plan_forward(self, *fields: Any) -> Planned:
        raise NotImplementedError

    def schema(self, mutates: Sequence[str] = ()) -> str:
        return ", ".join(
            f"{kind.replace('Tensor', f'Tensor(a{i}!)')} {field}" if field in mutates else f"{kind} {field}"
            for i, (field, kind) in enumerate(self.types.items())
        )

    def new_executor(self, planner: Callable[..., Planned], *more_tensors: str) -> Executor:
        fields = self.problem._fields
        numbers = [field for field, kind in self.types.items() if kind.startswith(("int", "float"))]
        return Executor([*fields, *more_tensors], [*fields[: self.tensors], *more_tensors], numbers, planner)

    def route(self, problem: Any) -> Route:
        problem.check_extent()
        return backends.choose(self.modules, problem)

    def backend(self, name: str) -> Any:
        return backends.load(self.modules[name])

    @staticmethod
    def check_values(problem: Any) -> None:
        """Of a call on the CPU, where reading indices stalls nothing."""
        problem.check_values()

    @staticmethod
    def check_indices(plan: Plan, problem: Any, results: dict[str, Any], checks_slots: bool = False) -> Any:
        """A `CheckedIndices`. Its module needs Triton, and so loads at first use."""
        return backends.load("seqmix.runtime.triton.indices").CheckedIndices(plan, problem, results, checks_slots)

    def warn_if_slow(self, route: Route, problem: Any) -> None:
        if route.forward == "eager" and problem[0].is_cuda and not problem.backend:
            reason = route.refusals["forward"]["triton"]
            backends.warn_once(
                f"seqmix.{self.name}", f"running the slow eager back end on a GPU, as triton cannot serve: {reason}"
            )

    def refuse_tangents(self, problem: Any) -> None:
        for name, x in zip(problem._fields, problem[: self.tensors]):
            transforms.refuse_tangent(name, x)


def define(name: str, schema: str, run: Any, fake: Any, batched: Any) -> Any:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqmix::{name}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"seqmix::{name}", batched, lib=LIBRARY)
    return getattr(torch.ops.seqmix, name).default


def present(problem: Any, *names: str) -> list[str]:
    return [name for name in names if getattr(problem, name) is not None]
