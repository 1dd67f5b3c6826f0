"""An operator with a gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.runtime import backends, contexts, dtensors, fields, private, sequences, transforms
from seqmix.runtime.backends import Route
from seqmix.runtime.fields import Flat
from seqmix.runtime.plans.buffers import Arrays, Buffer
from seqmix.runtime.plans.executor import Executor, Planned, stand_ins
from seqmix.runtime.plans.plan import Plan, saved_bytes
from seqmix.runtime.plans.symbols import Scope
from seqmix.runtime.protocols import EagerBackend, Gradients, PlanningBackend
from seqmix.runtime.registration import LIBRARY, OPERATORS, P, Registered, define

_SAVED_ALIGNMENT = 16


class Operator(Registered[P]):
    """The ops `seqmix::<name>` and `seqmix::<name>_backward`, and the quicker way round them.

    A forward gives the `results`, and then what its back end saves. The backward gets `kept`, which is the saved
    tensors after the results if it `keeps_results`, and `grads`, with None for a result that the loss does not use.
    A problem with a true field `save` has its back end save intermediates.
    """

    def __init__(
        self, name: str, problem: type[P], modules: dict[str, str], *, results: tuple[str, ...], keeps_results: bool
    ) -> None:
        super().__init__(name, problem, modules)
        self.result_names, self.results = results, len(results)
        self._may_have_gradient = [name not in problem.CONSTANTS for name in self.layout.names]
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

    def __call__(self, problem: P) -> Sequence[Tensor]:
        """Run the operator. The results come first."""
        leaves = self.flatten(problem)
        if private.in_forward_mode() and (torch.compiler.is_compiling() or not private.in_transform()):
            self.refuse_tangents(leaves)  # under `torch.func`, `_transformable` does
        tensors = leaves[: self.tensors]
        if torch.compiler.is_compiling() or private.is_watched(tensors):
            if dtensors.any_in(tensors):
                return self.on_shards(problem, self.result_names)
            is_transformed = not torch.compiler.is_compiling() and private.in_transform()
            return (self._transformable.apply if is_transformed else self.op)(*leaves)[: self.results]
        if torch.is_grad_enabled():
            for x in tensors:
                if x is not None and x.requires_grad:
                    return self._apply(leaves, *tensors)
        return self._run(leaves)[0][: self.results]

    # ---- Planning, on stand-ins

    def plan_forward(self, *leaves: Any) -> Planned:
        problem = self.unflatten(*leaves)
        route = self.route(problem)
        if route.forward == "eager":
            return Planned(route, functools.partial(self._eager_forward, route))
        backend: PlanningBackend[P] = self.backend(route.forward)
        plan = Plan(problem.lead.device)
        results: Arrays = dict(zip(self.result_names, problem.new_results()))
        indices = self.check_indices(plan, problem, results) if problem.packings else None
        backend.forward(plan, problem if indices is None else indices.problem, *results.values())
        if indices is not None and getattr(problem, "return_state", False):
            indices.finish({"state": results["state"]})
        plan.set_results(results)
        return Planned(route, plan)

    def plan_backward(self, route: Route, *arguments: Any) -> Planned:
        count = len(self.layout.names)
        problem = self.unflatten(*arguments[:count])
        kept, grads = list(arguments[count : -self.results]), arguments[-self.results :]
        plan, saved = Plan(problem.lead.device), None
        if len(kept) > self.results - self.first_kept:
            *kept, saved = kept
            if saved.stride()[0] != 1 or saved.data_ptr() % _SAVED_ALIGNMENT:
                saved = plan.copy(saved)
        backend: PlanningBackend[P] = self.backend(route.backward)
        indices = self.check_indices(plan, problem, {}) if problem.packings else None
        found = backend.backward(plan, problem if indices is None else indices.problem, kept, _pair(grads))
        if indices is not None:
            indices.finish(found)
        if (None if saved is None else saved.shape[0]) != plan.saved_bytes:
            raise RuntimeError(
                f"what {self.name} saved for its backward does not come from the {route.backward} back end"
            )
        dtypes = self._gradient_dtypes(problem)
        plan.set_results({f"d_{n}": found[n] if found[n].dtype == x else plan.copy(found[n], x) for n, x in dtypes})
        return Planned(route, plan, saved)

    def plan_all(self, leaves: Flat) -> dict[str, Planned]:
        """The backward is that of a loss of all results, with contiguous gradients."""
        given = stand_ins(Scope(), self.layout.names, leaves)
        forward = self.plan_forward(*given)
        if not isinstance(plan := forward.plan, Plan):
            return {"forward": forward, "backward": forward}
        results = list(plan.results.values())
        saved: list[Buffer] = [] if plan.saved_bytes is None else [plan.new("saved", (plan.saved_bytes,), torch.uint8)]
        grads = [x if i == 0 or len(x.shape) > 1 else None for i, x in enumerate(results)]
        backward = self.plan_backward(forward.route, *given, *results[self.first_kept :], *saved, *grads)
        return {"forward": forward, "backward": backward}

    def plan_ahead(self, leaves: Flat) -> Plan | None:
        """What a forward saves serves only its own back end's backward, which must therefore be known to compile."""
        if not getattr(self.unflatten(*leaves), "save", False):
            return None
        plan = self.plan_all(leaves)["backward"].plan
        return plan if isinstance(plan, Plan) else None

    def backward_executor(self, route: Route, kept: int) -> Executor:
        if (route.backward, kept) not in self._backward_executors:
            more = [*(f"kept_{i}" for i in range(kept)), *(f"d_{name}" for name in self.result_names)]
            executor = self.new_executor(f"{self.name}_backward", functools.partial(self.plan_backward, route), *more)
            self._backward_executors[route.backward, kept] = executor
        return self._backward_executors[route.backward, kept]

    @staticmethod
    def _gradient_dtypes(problem: P) -> list[tuple[str, torch.dtype]]:
        given = fields.tensors(problem)
        return [(name, given[name].dtype) for name in problem.differentiable]

    # ---- Running

    def _run(self, leaves: Flat) -> tuple[list[Tensor], Route]:
        if leaves[0].is_cuda:
            return self.executor(leaves)
        self.check_values(problem := self.unflatten(*leaves))
        route = self.route(problem)
        return (self._eager_forward(route, *leaves), route) if route.forward == "eager" else self.executor(leaves)

    def _eager_forward(self, route: Route, *leaves: Any) -> list[Tensor]:
        backend: EagerBackend[P] = self.backend("eager")
        self.warn_if_slow(route, problem := self.unflatten(*leaves))
        problem, valid = sequences.with_canonical_boundaries(problem)
        results = [x.detach() for x in backend.forward(problem)]  # autograd forbids changing a view
        return results if valid else sequences.spoiled(results)

    def _run_backward(self, route: Route, leaves: Flat, kept: Sequence[Tensor], grads: Sequence[Any]) -> list[Tensor]:
        if grads[0] is None:
            grads = [self.unflatten(*leaves).new_results()[0].zero_(), *grads[1:]]
        if route.backward != "eager":
            return self.backward_executor(route, len(kept))((*leaves, *kept, *grads))[0]
        backend: EagerBackend[P] = self.backend("eager")
        problem, valid = sequences.with_canonical_boundaries(self.unflatten(*leaves))
        found = backend.backward(problem, kept, _pair(grads))
        results = [found[name].to(dtype) for name, dtype in self._gradient_dtypes(problem)]
        return results if valid else sequences.spoiled(results)

    # ---- Round the dispatcher

    def _function(self) -> Any:
        def forward(ctx: Any, leaves: Flat, *tensors: Tensor | None) -> tuple[Tensor, ...]:
            outputs, ctx.route = self._run(leaves)
            self._save(ctx, leaves, outputs)
            ctx.is_unordered = contexts.is_unordered(leaves[0].get_device())
            if ctx.is_unordered:
                contexts.synchronize(leaves[0].get_device())
            return tuple(outputs[: self.results])

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            _refuse_higher_derivatives(grads)
            saved = ctx.saved_tensors
            tensors, kept = saved[: self.tensors], saved[self.tensors :]
            leaves = tensors + ctx.options
            if torch.compiler.is_compiling() or private.is_watched(saved + grads):
                values = self.backward_op([leaves[0].new_empty(0) if x is None else x for x in kept], grads, *leaves)
            elif ctx.is_unordered:
                contexts.synchronize(leaves[0].get_device())
                values = self._run_backward(ctx.route, leaves, kept, grads)
                contexts.synchronize(leaves[0].get_device())
            else:
                values = self._run_backward(ctx.route, leaves, kept, grads)
            return None, *self._in_place_of(tensors, values)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"seqmix_{self.name}", (torch.autograd.Function,), methods)

    def _save(self, ctx: Any, leaves: Flat, output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*leaves[: self.tensors], *output[self.first_kept :])
        ctx.options = leaves[self.tensors :]
        ctx.set_materialize_grads(False)

    # ---- Through the dispatcher. An op returns only tensors, so its backward finds the route again from the sizes.

    def _forward(self, *leaves: Any) -> list[Tensor]:
        outputs = self._run(_materialized(leaves))[0]
        return [self.unflatten(*leaves).new_results()[i] if x is None else x for i, x in enumerate(outputs)]

    def _backward(self, kept: list[Tensor], grads: list[Tensor | None], *leaves: Any) -> list[Tensor]:
        route = self.route(self.unflatten(*leaves))
        return self._run_backward(route, _materialized(leaves), kept, _materialized(grads))

    def _fake_forward(self, *leaves: Any) -> list[Tensor]:
        problem = self.unflatten(*leaves)
        if not getattr(problem, "save", False):
            return problem.new_results()
        name = backends.choose(self.modules, problem).forward
        if name == "eager":
            return problem.new_results() + self.backend(name).new_saved(problem)
        size = saved_bytes(self.backend(name).saved_layout(problem))
        return [*problem.new_results(), problem.lead.new_empty(size, dtype=torch.uint8)]

    def _fake_backward(self, kept: list[Tensor], grads: list[Tensor | None], *leaves: Any) -> list[Tensor]:
        problem = self.unflatten(*leaves)
        return [problem.new_gradient(name) for name in problem.differentiable]

    def keep(self, ctx: Any, inputs: Flat, output: Sequence[Tensor]) -> None:
        self._save(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[self.results :])

    def gradients(self, ctx: Any, grads: Sequence[Any], backward_op: Any) -> tuple[Tensor | None, ...]:
        """One for each leaf."""
        saved = ctx.saved_tensors
        values = backward_op(saved[self.tensors :], grads[: self.results], *saved[: self.tensors], *ctx.options)
        return *self._in_place_of(saved[: self.tensors], values), *[None] * len(ctx.options)

    def _in_place_of(self, tensors: Sequence[Tensor | None], gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the differentiable tensors, with None for each other one."""
        remaining = iter(gradients)
        return [
            next(remaining) if may_have_one and x is not None and x.dtype.is_floating_point else None
            for x, may_have_one in zip(tensors, self._may_have_gradient)
        ]

    def _op_gradients(self, ctx: Any, grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
        _refuse_higher_derivatives(grads)
        return self.gradients(ctx, grads, self.backward_op)


def saves(tensors: Sequence[Tensor | None], recompute: bool) -> bool:
    """Whether a forward keeps its intermediates. They depend on the route, which an export must leave open."""
    if recompute or not torch.is_grad_enabled():
        return False
    for x in tensors:
        if x is not None and x.requires_grad:
            return not private.is_exporting()
    return False


def _pair(grads: Sequence[Any]) -> Gradients[Any]:
    return grads[0], grads[1] if len(grads) > 1 else None


def _materialized(values: Sequence[Any]) -> Flat:
    return tuple(private.materialized(x) if isinstance(x, Tensor) else x for x in values)


def _refuse_higher_derivatives(grads: Sequence[Tensor | None]) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{transforms.NO_SECOND_DERIVATIVES}: call backward without create_graph=True")
    if private.in_forward_mode():
        for x in grads:
            transforms.refuse_tangent("an output's gradient", x)
