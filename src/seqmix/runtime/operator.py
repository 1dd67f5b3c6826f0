"""An operator with a gradient. docs/architecture.md says what its problem and its back ends must have."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.runtime import backends, private, sequences, transforms
from seqmix.runtime.backends import Route
from seqmix.runtime.plans.executor import Executor, Planned
from seqmix.runtime.plans.plan import Plan, saved_bytes
from seqmix.runtime.registration import LIBRARY, OPERATORS, Registered, define

_SAVED_ALIGNMENT = 16


class Operator(Registered):
    """The ops `seqmix::<name>` and `seqmix::<name>_backward`, and the quicker way round them.

    A forward gives the `results`, and then what its back end saves. The backward gets `kept`, which is the saved
    tensors after the results if it `keeps_results`, and `grads`, with None for a result that the loss does not use.
    """

    def __init__(
        self, name: str, problem: Any, modules: dict[str, str], *, results: tuple[str, ...], keeps_results: bool
    ) -> None:
        super().__init__(name, problem, modules)
        self.result_names, self.results = results, len(results)
        self.first_kept = 0 if keeps_results else self.results
        self._backward_executors: dict[tuple[str, int], Executor] = {}
        schema = f"({self.schema()}) -> Tensor[]"
        self.op = define(name, schema, self._forward, self._fake_forward, transforms.looped(lambda *x: self.op(*x)))
        schema, name = f"(Tensor[] kept, Tensor?[] grads, {self.schema()}) -> Tensor[]", f"{name}_backward"
        batched = transforms.looped(lambda *x: self.backward_op(*x))
        self.backward_op = define(name, schema, self._backward, self._fake_backward, batched)
        torch.library.register_autograd(self.op, self._op_gradients, setup_context=self.keep, lib=LIBRARY)
        self._apply, self._transformable = private.unchecked_apply(self._function()), transforms.function(self)
        OPERATORS[self.op] = self

    def __call__(self, problem: Any) -> Sequence[Tensor]:
        """Run the operator. The results come first."""
        if private.in_forward_mode() and (torch.compiler.is_compiling() or not private.in_transform()):
            self.refuse_tangents(problem)  # under `torch.func`, `_transformable` does
        if torch.compiler.is_compiling():
            return self.op(*problem)[: self.results]
        tensors = problem[: self.tensors]
        if private.is_watched(tensors):
            return (self._transformable.apply if private.in_transform() else self.op)(*problem)[: self.results]
        if torch.is_grad_enabled():
            for x in tensors:
                if x is not None and x.requires_grad:
                    return self._apply(problem, *tensors)
        return self._run(problem)[0][: self.results]

    # ---- Planning, on stand-ins

    def plan_forward(self, *fields: Any) -> Planned:
        problem = self.problem(*fields)
        route = self.route(problem)
        backend = self.backend(route.forward)
        if route.forward == "eager":
            return Planned(route, functools.partial(self._eager_forward, route))
        plan, results = Plan(problem[0].device), dict(zip(self.result_names, problem.new_results()))
        indices = self.check_indices(plan, problem, results) if problem.packings else None
        backend.forward(plan, problem if indices is None else indices.problem, *results.values())
        if indices is not None and getattr(problem, "return_state", False):
            indices.finish({"state": results["state"]})
        self._name_results(plan, results)
        return Planned(route, plan)

    def plan_backward(self, route: Route, *arguments: Any) -> Planned:
        problem, kept, grads = self._split(arguments)
        plan, saved = Plan(problem[0].device), None
        if len(kept) > self.results - self.first_kept:
            *kept, saved = kept
            if saved.stride()[0] != 1 or saved.data_ptr() % _SAVED_ALIGNMENT:
                saved = plan.copy(saved)
        indices = self.check_indices(plan, problem, {}) if problem.packings else None
        found = self.backend(route.backward).backward(
            plan, problem if indices is None else indices.problem, kept, grads
        )
        if indices is not None:
            indices.finish(found)
        if (None if saved is None else saved.shape[0]) != plan.saved_bytes:
            raise RuntimeError(
                f"what {self.name} saved for its backward does not come from the {route.backward} back end"
            )
        dtypes = {name: getattr(problem, name).dtype for name in problem.differentiable}
        cast = {f"d_{n}": found[n] if found[n].dtype == x else plan.copy(found[n], x) for n, x in dtypes.items()}
        self._name_results(plan, cast)
        return Planned(route, plan, saved)

    def backward_executor(self, route: Route, kept: int) -> Executor:
        if (route.backward, kept) not in self._backward_executors:
            more = [*(f"kept_{i}" for i in range(kept)), *(f"d_{name}" for name in self.result_names)]
            executor = self.new_executor(functools.partial(self.plan_backward, route), *more)
            self._backward_executors[route.backward, kept] = executor
        return self._backward_executors[route.backward, kept]

    def _split(self, arguments: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        fields = len(self.problem._fields)
        kept, grads = arguments[fields : -self.results], arguments[-self.results :]
        return self.problem(*arguments[:fields]), list(kept), list(grads)

    @staticmethod
    def _name_results(plan: Plan, results: dict[str, Any]) -> None:
        for name, x in results.items():
            plan.results[name], x.memory.name = x, name

    # ---- Running

    def _run(self, problem: Any) -> tuple[list[Tensor], Route]:
        if problem[0].is_cuda:
            return self.executor(problem)
        self.check_values(problem)
        route = self.route(problem)
        return (self._eager_forward(route, *problem), route) if route.forward == "eager" else self.executor(problem)

    def _eager_forward(self, route: Route, *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        self.warn_if_slow(route, problem)
        problem, valid = sequences.with_canonical_boundaries(problem)
        results = [x.detach() for x in self.backend("eager").forward(problem)]  # autograd forbids changing a view
        return results if valid else [x.fill_(torch.nan) for x in results]

    def _run_backward(self, route: Route, problem: Any, kept: Sequence[Tensor], grads: Sequence[Any]) -> list[Tensor]:
        if grads[0] is None:
            grads = [problem.new_results()[0].zero_(), *grads[1:]]
        if route.backward != "eager":
            return self.backward_executor(route, len(kept))((*problem, *kept, *grads))[0]
        problem, valid = sequences.with_canonical_boundaries(problem)
        found = self.backend("eager").backward(problem, list(kept), list(grads))
        results = [found[name].to(getattr(problem, name).dtype) for name in problem.differentiable]
        return results if valid else [x.fill_(torch.nan) for x in results]

    # ---- Round the dispatcher

    def _function(self) -> Any:
        def forward(ctx: Any, problem: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
            outputs, ctx.route = self._run(problem)
            self._save(ctx, problem, outputs)
            return tuple(outputs[: self.results])

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            _refuse_higher_derivatives(grads)
            saved = ctx.saved_tensors
            problem, kept = self.problem(*saved[: self.tensors], *ctx.options), saved[self.tensors :]
            if torch.compiler.is_compiling() or private.is_watched(saved + grads):
                values = self.backward_op([problem[0].new_empty(0) if x is None else x for x in kept], grads, *problem)
            else:
                values = self._run_backward(ctx.route, problem, kept, grads)
            return None, *map(dict(zip(problem.differentiable, values)).get, problem._fields[: self.tensors])

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"seqmix_{self.name}", (torch.autograd.Function,), methods)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[: self.tensors], *output[self.first_kept :])
        ctx.options = inputs[self.tensors :]
        ctx.set_materialize_grads(False)

    # ---- Through the dispatcher. An op returns only tensors, so its backward finds the route again from the sizes.

    def _forward(self, *fields: Any) -> list[Tensor]:
        problem = self._materialized(fields)
        outputs = self._run(problem)[0]
        return [problem.new_results()[i] if x is None else x for i, x in enumerate(outputs)]

    def _backward(self, kept: list[Tensor], grads: list[Tensor | None], *fields: Any) -> list[Tensor]:
        problem, given = self._materialized(fields), [x if x is None else private.materialized(x) for x in grads]
        return self._run_backward(self.route(problem), problem, kept, given)

    def _materialized(self, fields: Sequence[Any]) -> Any:
        return self.problem(*(private.materialized(x) if isinstance(x, Tensor) else x for x in fields))

    def _fake_forward(self, *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        if not getattr(problem, "save", False):
            return problem.new_results()
        name = backends.choose(self.modules, problem).forward
        if name == "eager":
            return problem.new_results() + self.backend(name).new_saved(problem)
        size = saved_bytes(self.backend(name).saved_layout(problem))
        return [*problem.new_results(), problem[0].new_empty(size, dtype=torch.uint8)]

    def _fake_backward(self, kept: list[Tensor], grads: list[Tensor | None], *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        return [problem.new_gradient(name) for name in problem.differentiable]

    def keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        self._save(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[self.results :])

    def gradients(self, ctx: Any, grads: Sequence[Tensor | None], backward_op: Any) -> tuple[Tensor | None, ...]:
        """One for each field."""
        saved = ctx.saved_tensors
        problem = self.problem(*saved[: self.tensors], *ctx.options)
        values = backward_op(saved[self.tensors :], grads[: self.results], *problem)
        return tuple(map(dict(zip(problem.differentiable, values)).get, problem._fields))

    def _op_gradients(self, ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        _refuse_higher_derivatives(grads)
        return self.gradients(ctx, grads, self.backward_op)


def _refuse_higher_derivatives(grads: Sequence[Tensor | None]) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{transforms.NO_SECOND_DERIVATIVES}: call backward without create_graph=True")
    if private.in_forward_mode():
        for x in grads:
            transforms.refuse_tangent("an output's gradient", x)
