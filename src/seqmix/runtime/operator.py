"""Registering an operator with PyTorch.

An operator is described by its problem: a NamedTuple of checked arguments, tensors first, with a `backend` field and

    differentiable    the names of the tensors given that have gradients
    new_results()     the results, allocated and not filled
    new_gradient(n)   likewise the gradient of field n, with the strides that every back end gives it
    check_values()    the checks that read tensors' values, and so cannot be traced

A back end is a module with

    unsupported(problem)                a reason, or None
    new_saved(problem)                  optional: what it keeps for the backward, allocated and not filled
    forward(problem)                    the results, then what it keeps
    backward(problem, kept, grads)      a dict from field name to gradient

In `backward`, `kept` starts with the results if the operator keeps them, and `grads` has one entry per result: None
for a result that the loss does not use, except the first.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from seqmix.runtime import backends, replay

_LIBRARY = torch.library.Library("seqmix", "DEF")
_REPLAYS = torch.version.hip is None and not backends.interpreting()
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "int",
    bool: "bool",
    str: "str",
}


def _schema(problem: Any, mutates: tuple[str, ...] = ()) -> str:
    hints = get_type_hints(problem)
    return ", ".join(
        f"Tensor(a{i}!) {field}" if field in mutates else f"{_SCHEMA_TYPES[hints[field]]} {field}"
        for i, field in enumerate(problem._fields)
    )


def _define(name: str, schema: str, run: Any, fake: Any) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqmix::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.seqmix, name).default


def _is_watched(tensors: Sequence[Any]) -> bool:
    """Whether anything would notice a call that skips PyTorch's dispatcher, which costs the host 40 us or more."""
    for x in tensors:
        if x is not None and (type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta):
            return True
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    )


def _replayed(function: Callable[[Any], Any], problem: Any, tensors: int) -> Any:
    """`function(problem)`, through `replay` where kernels are launched in the way that it knows."""
    x = problem[0]
    if not x.is_cuda or not _REPLAYS or (index := x.get_device()) != torch._C._cuda_getDevice():
        return function(problem)
    precision = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision
    return replay.run(function, problem, tensors, (index, precision))


class Operator:
    """The ops `seqmix::<name>` and `seqmix::<name>_backward`, with their fakes and their gradient."""

    def __init__(
        self, name: str, problem: Any, package: str, names: tuple[str, ...], *, results: int, keeps_results: bool
    ) -> None:
        self.problem, self.package, self.backends = problem, package, names
        self.results, self.first_kept = results, 0 if keeps_results else results
        fields = _schema(problem)
        self.tensors = fields.count("Tensor")
        self.op = _define(name, f"({fields}) -> Tensor[]", self._forward, self._fake_forward)
        schema = f"(Tensor[] kept, Tensor?[] grads, {fields}) -> Tensor[]"
        self.backward_op = _define(f"{name}_backward", schema, self._backward, self._fake_backward)
        torch.library.register_autograd(self.op, self._gradients, setup_context=self._keep, lib=_LIBRARY)
        # `Function.apply` itself only adds checks for functorch, which `_is_watched` has made.
        self.apply = super(torch.autograd.Function, self._classic_function(name)).apply  # type: ignore[misc]

    def __call__(self, problem: Any) -> Sequence[Tensor]:
        """Run the operator. The results come first."""
        tensors = problem[: self.tensors]
        if torch.compiler.is_compiling() or _is_watched(tensors):
            return self.op(*problem)
        if torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors]):  # noqa: C419
            return self.apply(problem, *tensors)
        return self._run(problem)

    def _classic_function(self, name: str) -> Any:
        def forward(ctx: Any, problem: Any, *tensors: Tensor | None) -> tuple[Tensor, ...]:
            outputs = self._run(problem)
            self._save(ctx, problem, outputs)
            return tuple(outputs[: self.results])

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *self._gradients(ctx, grads)[: self.tensors]

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"seqmix_{name}", (torch.autograd.Function,), methods)

    def _run(self, problem: Any) -> list[Tensor]:
        return _replayed(self._run_anew, problem, self.tensors)

    def _run_anew(self, problem: Any) -> list[Tensor]:
        problem.check_values()
        return backends.choose(self.package, self.backends, problem).forward(problem)

    def _forward(self, *fields: Any) -> list[Tensor]:
        return self._run(self.problem(*fields))

    def _fake_forward(self, *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        backend = backends.choose(self.package, self.backends, problem)
        return problem.new_results() + (backend.new_saved(problem) if hasattr(backend, "new_saved") else [])

    def _backward(self, kept: list[Tensor], grads: list[Tensor | None], *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        if grads[0] is None:
            grads = [problem.new_results()[0].zero_(), *grads[1:]]
        found = backends.choose(self.package, self.backends, problem).backward(problem, kept, grads)
        return [found[name].to(getattr(problem, name).dtype) for name in problem.differentiable]

    def _fake_backward(self, kept: list[Tensor], grads: list[Tensor | None], *fields: Any) -> list[Tensor]:
        problem = self.problem(*fields)
        return [problem.new_gradient(name) for name in problem.differentiable]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[: self.tensors], *output[self.first_kept :])
        ctx.options = inputs[self.tensors :]
        ctx.set_materialize_grads(False)

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        self._save(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[self.results :])

    def _gradients(self, ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("seqmix has no second derivatives: call backward without create_graph=True")
        saved = ctx.saved_tensors
        problem = self.problem(*saved[: self.tensors], *ctx.options)
        values = self.backward_op(saved[self.tensors :], grads[: self.results], *problem)
        found = dict(zip(problem.differentiable, values))
        return tuple(found.get(field) for field in problem._fields)


class InPlaceOperator:
    """The op `seqmix::<name>` for decoding, which updates some arguments and has no gradient.

    Its problem has `new_result()` and `check_values()`, and its back ends have `step(problem)`.
    """

    def __init__(
        self, name: str, problem: Any, package: str, *, mutates: tuple[str, ...], returns: str = "Tensor"
    ) -> None:
        self.package, self.tensors = package, _schema(problem).count("Tensor")
        schema = f"({_schema(problem, mutates)}) -> {returns}"
        self.op = _define(
            name, schema, lambda *fields: self._run(problem(*fields)), lambda *fields: problem(*fields).new_result()
        )

    def __call__(self, problem: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched(problem[: self.tensors]):
            with torch.no_grad():
                return self.op(*problem)
        return self._run(problem)

    def _run(self, problem: Any) -> Any:
        return _replayed(self._run_anew, problem, self.tensors)

    def _run_anew(self, problem: Any) -> Any:
        with torch.no_grad():
            problem.check_values()
            return backends.choose(self.package, ("triton", "eager"), problem).step(problem)


def present(problem: Any, *names: str) -> list[str]:
    return [name for name in names if getattr(problem, name) is not None]
