"""A decoding step: an operator that updates some arguments in place, and has no gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqmix.runtime import backends, checks, overlap, private, sequences, slots
from seqmix.runtime.backends import Route
from seqmix.runtime.hopper.launch import TMA_ALIGNMENT
from seqmix.runtime.plans.executor import Planned
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.registration import OPERATORS, Registered, define


class StepOperator(Registered):
    """The op `seqmix::<name>`. Its problem's `written` lists the tensors, among `mutates`, that a call changes.

    If the problem's `out` is given, it takes the first result, and the op returns an empty tensor in its place.
    """

    def __init__(
        self, name: str, problem: Any, modules: dict[str, str], *, mutates: tuple[str, ...],
        results: tuple[str, ...] = ("out",),
    ) -> None:  # fmt: skip
        super().__init__(name, problem, modules)
        self.result_names, self._mutates = results, mutates
        returns = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
        self.op = define(name, f"({self.schema(mutates)}) -> {returns}", self._step, self._fake_step, self._refuse_vmap)
        OPERATORS[self.op] = self

    def __call__(self, problem: Any) -> Sequence[Tensor]:
        if private.in_forward_mode():
            self.refuse_tangents(problem)
        if torch.compiler.is_compiling():
            with torch.no_grad():
                results = _listed(self.op(*problem))
        else:
            results = self._dispatch(problem) if private.is_watched(problem[: self.tensors]) else self._run(problem)
        return results if problem.out is None else [problem.out, *results[1:]]

    @torch.no_grad()
    def _dispatch(self, problem: Any) -> Sequence[Tensor]:
        """The dispatcher cannot write back into a lazily negated argument of an op that returns something else."""
        mutated = {name: getattr(problem, name) for name in self._mutates}
        negated = {name: x for name, x in mutated.items() if x is not None and x.is_neg()}
        resolved = {name: x.resolve_neg() for name, x in negated.items()}
        results = self.op(*problem._replace(**resolved))
        for name, x in negated.items():
            x.copy_(resolved[name])
        return _listed(results)

    def plan_forward(self, *fields: Any) -> Planned:
        problem = self.problem(*fields)
        route = self.route(problem)
        if route.forward == "eager":
            return Planned(route, functools.partial(self._eager_step, route))
        plan, results, out = Plan(problem[0].device), problem.new_results(), problem.out
        problem = self._separated(problem, plan.copy)
        if out is not None and out.is_contiguous() and out.data_ptr() % TMA_ALIGNMENT == 0:
            inputs = [x for x in problem[: self.tensors] if x is not None and x is not out]
            if not any(overlap.may_overlap(out, x) for x in inputs):
                results[0] = out.as_strided(results[0].shape, results[0].stride())
        checks_slots = "state" in self._mutates and slots.needs_checking(problem)
        if problem.packings or checks_slots:
            problem = self.check_indices(plan, problem, dict(zip(self.result_names, results)), checks_slots).problem
        self.backend(route.forward).step(plan, problem, *results)
        if out is not None:
            if results[0].memory is not out.memory:
                plan.call(Tensor.copy_, out, results[0])
            results[0] = out.new_empty(0)
        plan.results = dict(zip(self.result_names, results))
        return Planned(route, plan)

    def _separated(self, problem: Any, copy: Callable[[Any], Any]) -> Any:
        """The problem with copies of the inputs that lie in a state or cache which it writes."""
        if problem.out is not None and overlap.may_overlap_itself(problem.out):
            raise ValueError(f"out must give each element its own memory, got strides {problem.out.stride()}")
        inputs = {name: x for name, x in zip(problem._fields, problem[: self.tensors]) if name not in self._mutates}
        copies: dict[str, Any] = {}
        for name, pool in zip(self._mutates, problem.written):
            if overlap.may_overlap_itself(pool):
                raise ValueError(f"{name} must give each element its own memory, got strides {pool.stride()}")
            if problem.out is not None and overlap.may_overlap(problem.out, pool):
                raise ValueError(f"out must not share memory with {name}, which is written too, got one that does")
            copies |= {field: x for field, x in inputs.items() if x is not None and overlap.may_overlap(pool, x)}
        return problem._replace(**{field: copy(x) for field, x in copies.items()})

    def _run(self, problem: Any) -> list[Tensor]:
        """An empty result may come as None."""
        if "state" in self._mutates and private.backward_pass() >= 0:
            message = "called inside a backward pass. Under activation checkpointing, that advances the state twice"
            backends.warn_once(f"seqmix.{self.name}", message)
        route = None
        if not problem[0].is_cuda:
            self.check_values(problem)
            route = self.route(problem)
        if route is not None and route.forward == "eager":
            results = self._eager_step(route, *problem)
        else:
            results, _ = self.executor(problem)
        torch.autograd.graph.increment_version(
            problem.written if problem.out is None else [*problem.written, problem.out]
        )
        return results

    def _eager_step(self, route: Route, *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        self.warn_if_slow(route, problem)
        problem, valid = sequences.with_canonical_boundaries(self._separated(problem, Tensor.clone))
        results = problem.new_results()
        with checks.writing(*problem.written):
            self.backend("eager").step(problem, *results)
            results = results if valid else [x.fill_(torch.nan) for x in results]
        if problem.out is not None:
            with checks.writing(problem.out):
                problem.out.copy_(results[0])
            results[0] = results[0].new_empty(0)
        return results

    def _step(self, *fields: Any) -> Any:
        results = [fields[0].new_empty(0) if x is None else x for x in self._run(self.problem(*fields))]
        return results[0] if len(results) == 1 else tuple(results)

    def _fake_step(self, *fields: Any) -> Any:
        problem = self.problem(*fields)
        first, *rest = problem.new_results()
        first = first if problem.out is None else first.new_empty(0)
        return (first, *rest) if rest else first

    def _refuse_vmap(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError(f"seqmix.{self.name} works in place, and not under vmap: use its batch axis instead")


def _listed(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results
