"""A decoding step: an operator that updates some arguments in place, and has no gradient."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqmix.runtime import backends, checks, private
from seqmix.runtime.backends import Route
from seqmix.runtime.plans.executor import Planned
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.registration import OPERATORS, Registered, define


class StepOperator(Registered):
    """The op `seqmix::<name>`. Its problem's `written` lists the tensors, among `mutates`, that a call changes."""

    def __init__(
        self, name: str, problem: Any, package: str, *, mutates: tuple[str, ...], results: tuple[str, ...] = ("out",)
    ) -> None:
        super().__init__(name, problem, package, ("triton", "eager"))
        self.result_names, self._mutates = results, mutates
        returns = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
        self.op = define(name, f"({self.schema(mutates)}) -> {returns}", self._step, self._fake_step, self._refuse_vmap)
        OPERATORS[self.op] = self

    def __call__(self, problem: Any) -> Any:
        if private.in_forward_mode():
            self.refuse_tangents(problem)
        if torch.compiler.is_compiling():
            with torch.no_grad():
                return self.op(*problem)
        return self._dispatch(problem) if private.is_watched(problem[: self.tensors]) else self._run(problem)

    @torch.no_grad()
    def _dispatch(self, problem: Any) -> Any:
        """The dispatcher cannot write back into a lazily negated argument of an op that returns something else."""
        negated = {name: x for name, x in problem._asdict().items() if name in self._mutates and x.is_neg()}
        resolved = {name: x.resolve_neg() for name, x in negated.items()}
        results = self.op(*problem._replace(**resolved))
        for name, x in negated.items():
            x.copy_(resolved[name])
        return results

    def plan_forward(self, *fields: Any) -> Planned:
        problem = self.problem(*fields)
        route = self.route(problem)
        if route.forward == "eager":
            return Planned(route, functools.partial(self._eager_step, route))
        plan = Plan(problem[0].device)
        plan.results = dict(zip(self.result_names, self.backend(route.forward).step(plan, problem)))
        return Planned(route, plan)

    def _run(self, problem: Any) -> Any:
        if "state" in self._mutates and private.backward_pass() >= 0:
            message = "called inside a backward pass. Under activation checkpointing, that advances the state twice"
            backends.warn_once(f"seqmix.{self.name}", message)
        route = None
        if not problem[0].is_cuda:
            problem.check_values()
            route = self.route(problem)
        if route is not None and route.forward == "eager":
            results = self._eager_step(route, *problem)
        else:
            results, _ = self.executor(problem)
        torch.autograd.graph.increment_version(problem.written)
        return results[0] if len(results) == 1 else tuple(results)

    def _eager_step(self, route: Route, *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        self.warn_if_slow(route, problem)
        with checks.writing(*problem.written):
            results = self.backend("eager").step(problem)
        return [x.clone() if x.is_inference() and not torch.is_inference_mode_enabled() else x for x in results]

    def _step(self, *fields: Any) -> Any:
        return self._run(self.problem(*fields))

    def _fake_step(self, *fields: Any) -> Any:
        results = self.problem(*fields).new_results()
        return results[0] if len(results) == 1 else tuple(results)

    def _refuse_vmap(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError(f"seqmix.{self.name} works in place, and not under vmap: use its batch axis instead")
