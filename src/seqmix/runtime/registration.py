"""What operators and decoding steps share: a schema from a problem's leaves, and the choice of a back end."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from seqmix.runtime import backends, dtensors, fields, transforms
from seqmix.runtime.backends import Route
from seqmix.runtime.fields import Flat
from seqmix.runtime.plans.buffers import Arrays
from seqmix.runtime.plans.executor import Executor, Planned, stand_ins
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import Scope
from seqmix.runtime.protocols import Problem

if TYPE_CHECKING:
    from seqmix.runtime.triton.indices import CheckedIndices

P = TypeVar("P", bound=Problem)
LIBRARY = torch.library.Library("seqmix", "FRAGMENT")
OPERATORS: dict[Any, "Registered[Any]"] = {}  # by PyTorch's op


class Registered(Generic[P]):
    """`modules` has each back end's module, fastest first."""

    def __init__(self, name: str, problem: type[P], modules: dict[str, str]) -> None:
        self.name, self.modules = name, modules
        self.layout: fields.Layout[P] = fields.layout_of(problem)
        self.flatten, self.unflatten, self.tensors = self.layout.flatten, self.layout.unflatten, self.layout.tensors
        self.executor = self.new_executor(name, self.plan_forward, plan_ahead=self.plan_ahead)

    def __call__(self, problem: P) -> Sequence[torch.Tensor]:
        raise NotImplementedError

    def plan_forward(self, *leaves: Any) -> Planned:
        raise NotImplementedError

    def plan_all(self, leaves: Flat) -> dict[str, Planned]:
        """Each direction of a call, for inspection. Nothing is compiled."""
        return {"forward": self.plan_forward(*stand_ins(Scope(), self.layout.names, leaves))}

    def plan_ahead(self, leaves: Flat) -> Plan | None:
        """A later plan that this call is sure to need, and whose kernels compile beside its own."""
        return None

    def schema(self, mutates: Sequence[str] = ()) -> str:
        return ", ".join(
            f"{kind.replace('Tensor', f'Tensor(a{i}!)')} {name}" if name in mutates else f"{kind} {name}"
            for i, (name, kind) in enumerate(self.layout.types.items())
        )

    def new_executor(
        self, title: str, planner: Callable[..., Planned], *more_tensors: str,
        plan_ahead: Callable[[Flat], Plan | None] = lambda leaves: None,
    ) -> Executor:  # fmt: skip
        names = self.layout.names
        numbers = [name for name, kind in self.layout.types.items() if kind.startswith(("int", "float"))]
        tensors = [*names[: self.tensors], *more_tensors]
        return Executor(title, [*names, *more_tensors], tensors, numbers, planner, plan_ahead)

    def route(self, problem: P) -> Route:
        problem.check_extent()
        return backends.choose(self.modules, problem)

    def backend(self, name: str) -> Any:
        return backends.load(self.modules[name])

    @staticmethod
    def check_values(problem: Problem) -> None:
        problem.check_values()

    @staticmethod
    def check_indices(plan: Plan, problem: P, results: Arrays, checks_slots: bool = False) -> "CheckedIndices[P]":
        from seqmix.runtime.triton.indices import CheckedIndices  # `import seqmix` must not load Triton

        return CheckedIndices(plan, problem, results, checks_slots)

    def warn_if_slow(self, route: Route, problem: P) -> None:
        if route.forward == "eager" and problem.lead.is_cuda and not problem.backend:
            reason = route.refusals["forward"]["triton"]
            backends.warn_once(
                f"seqmix.{self.name}", f"running the slow eager back end on a GPU, as triton cannot serve: {reason}"
            )

    def on_shards(self, problem: P, results: Sequence[str], written: Sequence[str] = ()) -> list[torch.Tensor]:
        """A call with DTensors among its leaves."""
        leaves = dict(zip(self.layout.names, self.flatten(problem)))
        return dtensors.run(lambda local: self(self.unflatten(**local)), leaves, problem.shardings(), results, written)

    def refuse_tangents(self, leaves: Flat) -> None:
        for name, x in zip(self.layout.names, leaves[: self.tensors]):
            transforms.refuse_tangent(name, x)


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], batched: Callable[..., Any]
) -> Any:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqmix::{name}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"seqmix::{name}", batched, lib=LIBRARY)
    return getattr(torch.ops.seqmix, name).default
