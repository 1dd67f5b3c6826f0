"""An operator with no gradient. A decoding step is one that updates some arguments in place."""

import functools
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor

from seqmix.runtime import backends, checks, dtensors, fields, overlap, private, sequences, slots, transforms
from seqmix.runtime.backends import Route
from seqmix.runtime.fields import Flat
from seqmix.runtime.hopper.launch import TMA_ALIGNMENT
from seqmix.runtime.plans.executor import Planned
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.protocols import Step, StepBackend
from seqmix.runtime.registration import OPERATORS, Registered, define

S = TypeVar("S", bound=Step)


class StepOperator(Registered[S]):
    """The op `seqmix::<name>`. Its problem's `written` lists the tensors, among `mutates`, that a call changes.

    If the problem's `out` is given, it takes the first result, and the op returns an empty tensor in its place.
    """

    def __init__(
        self, name: str, problem: type[S], modules: dict[str, str], *, mutates: tuple[str, ...],
        results: tuple[str, ...] = ("out",),
    ) -> None:  # fmt: skip
        super().__init__(name, problem, modules)
        self.result_names, self._mutates = results, mutates
        returns = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
        self.op = define(name, f"({self.schema(mutates)}) -> {returns}", self._step, self._fake_step, self._batched)
        OPERATORS[self.op] = self

    def __call__(self, problem: S) -> Sequence[Tensor]:
        leaves = self.flatten(problem)
        if private.in_forward_mode():
            self.refuse_tangents(leaves)
        if not torch.compiler.is_compiling() and not private.is_watched(leaves[: self.tensors]):
            results: Sequence[Tensor] = self._run(problem, leaves)
        elif dtensors.any_in(leaves[: self.tensors]):
            results = self.on_shards(problem, self.result_names, self._mutates)
        elif torch.compiler.is_compiling():
            with torch.no_grad():
                results = _listed(self.op(*leaves))
        else:
            results = self._dispatch(leaves)
        return results if problem.out is None else [problem.out, *results[1:]]

    @torch.no_grad()
    def _dispatch(self, leaves: Flat) -> Sequence[Tensor]:
        """The dispatcher cannot write back into a lazily negated argument of an op that returns something else."""
        given = dict(zip(self.layout.names, leaves))
        negated = {name: x for name in self._mutates if (x := given[name]) is not None and x.is_neg()}
        resolved = {name: x.resolve_neg() for name, x in negated.items()}
        results = self.op(*(given | resolved).values())
        for name, x in negated.items():
            x.copy_(resolved[name])
        return _listed(results)

    def plan_forward(self, *leaves: Any) -> Planned:
        problem = self.unflatten(*leaves)
        route = self.route(problem)
        if route.forward == "eager":
            return Planned(route, functools.partial(self._eager_step, route))
        plan, out = Plan(problem.lead.device), problem.out
        problem, results = self._separated(problem, plan.copy), problem.new_results()
        in_place = out is not None and out.is_contiguous() and out.data_ptr() % TMA_ALIGNMENT == 0
        if out is not None and in_place:
            inputs = [x for x in fields.tensors(problem).values() if x is not out]
            if in_place := not any(overlap.may_overlap(out, x) for x in inputs):
                results[0] = out.as_strided(results[0].shape, results[0].stride())
        checks_slots = isinstance(problem, slots.PoolStep) and slots.needs_checking(problem)
        if problem.packings or checks_slots:
            problem = self.check_indices(plan, problem, dict(zip(self.result_names, results)), checks_slots).problem
        backend: StepBackend[S] = self.backend(route.forward)
        backend.step(plan, problem, *results)
        if out is not None:
            if not in_place:
                plan.call(Tensor.copy_, out, results[0])
            results[0] = out.new_empty(0)
        plan.set_results(dict(zip(self.result_names, results)))
        return Planned(route, plan)

    def _separated(self, problem: S, copy: Callable[[Any], Any]) -> S:
        """The problem with copies of the inputs that lie in a state or cache which it writes."""
        if problem.out is not None and overlap.may_overlap_itself(problem.out):
            raise ValueError(f"out must give each element its own memory, got strides {problem.out.stride()}")
        inputs = {name: x for name, x in fields.tensors(problem).items() if name not in self._mutates}
        copies: dict[str, Tensor] = {}
        for name, pool in zip(self._mutates, problem.written):
            if overlap.may_overlap_itself(pool):
                raise ValueError(f"{name} must give each element its own memory, got strides {pool.stride()}")
            if problem.out is not None and overlap.may_overlap(problem.out, pool):
                raise ValueError(f"out must not share memory with {name}, which is written too, got one that does")
            copies |= {leaf: x for leaf, x in inputs.items() if overlap.may_overlap(pool, x)}
        return fields.replace(problem, **{leaf: copy(x) for leaf, x in copies.items()})

    def _run(self, problem: S, leaves: Flat) -> list[Tensor]:
        """An empty result may come as None."""
        if "state" in self._mutates and private.backward_pass() >= 0:
            message = "called inside a backward pass. Under activation checkpointing, that advances the state twice"
            backends.warn_once(f"seqmix.{self.name}", message)
        route = None
        if not leaves[0].is_cuda:
            self.check_values(problem)
            route = self.route(problem)
        if route is not None and route.forward == "eager":
            results = self._eager_step(route, *leaves)
        else:
            results, _ = self.executor(leaves)
        torch.autograd.graph.increment_version(
            problem.written if problem.out is None else [*problem.written, problem.out]
        )
        return results

    def _eager_step(self, route: Route, *leaves: Any) -> list[Tensor]:
        self.warn_if_slow(route, problem := self.unflatten(*leaves))
        problem, valid = sequences.with_canonical_boundaries(self._separated(problem, Tensor.clone))
        results = problem.new_results()
        with checks.writing(*problem.written):
            self.backend("eager").step(problem, *results)
            results = results if valid else sequences.spoiled(results)
        if problem.out is not None:
            with checks.writing(problem.out):
                problem.out.copy_(results[0])
            results[0] = results[0].new_empty(0)
        return results

    def _step(self, *leaves: Any) -> Any:
        results = [leaves[0].new_empty(0) if x is None else x for x in self._run(self.unflatten(*leaves), leaves)]
        return results[0] if len(results) == 1 else tuple(results)

    def _fake_step(self, *leaves: Any) -> Any:
        problem = self.unflatten(*leaves)
        for (name, x), (other, y) in combinations(zip(self._mutates, problem.written), 2):
            # torch.compile loses the writes to such views, or misplaces them.
            if x.dtype != y.dtype and x.untyped_storage() is y.untyped_storage():
                raise TypeError(f"under torch.compile, {other} must have the dtype of {name}, as they share a tensor")
        first, *rest = problem.new_results()
        first = first if problem.out is None else first.new_empty(0)
        return (first, *rest) if rest else first

    def _batched(self, *arguments: Any) -> Any:
        if self._mutates:
            raise NotImplementedError(
                f"seqmix.{self.name} works in place, and not under vmap: use its batch axis instead"
            )
        results, axes = transforms.looped(lambda *leaves: _listed(self.op(*leaves)))(*arguments)
        return (results[0], 0) if len(results) == 1 else (results, axes)


def _listed(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results
