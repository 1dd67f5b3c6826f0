"""Running a case forward and backward, and measuring how far it is from the definition."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import seqmix
from seqmix.runtime import private
from seqmix.verify import oracle, registry
from seqmix.verify.cases import Case

# The relative L2 error allowed in any result or gradient: a few roundings in the inputs' dtype. The worst row may be
# off by ROW_FACTOR times as much.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-11}
ROW_FACTOR = 4
# These gradients are sums over all tokens whose terms cancel, which magnifies the terms' relative error.
SUMMED = ("d_A_log", "d_A", "d_D", "d_dt_bias", "d_sinks", "d_alibi_slopes")
SUMMED_FACTOR = 5
_SEED = 1234


class Error(NamedTuple):
    whole: float  # |got - want| / |want|
    row: float  # the same for the worst row, against the larger of its own norm and the typical one
    largest: float  # max |got - want|


def evaluate(
    case: Case, function: Callable[..., Any] | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The results `out` and `extra`, and the gradients `d_<argument>` of a fixed random loss of them.

    `function` stands in for the operator, and `dtype` replaces that of every floating-point argument.
    """
    entry = registry.entries().get(case.operator)
    given, leaves = with_leaves(case, dtype)
    torch.manual_seed(_SEED)
    results = (function or getattr(seqmix, case.operator))(**case.arguments | given)
    if entry is not None and entry.judged is not None:
        return {"out": entry.judged(case, results)}
    results = dict(zip(("out", "extra"), results if isinstance(results, tuple) else (results,)))
    # Passing the weights as gradients would make PyTorch import SymPy, which can take seconds.
    losses = [(x * _weights(x, seed)).sum() for seed, x in enumerate(results.values()) if x.requires_grad]
    grads = torch.autograd.grad(losses, list(leaves.values()), materialize_grads=True)
    return {name: x.detach() for name, x in results.items()} | {f"d_{name}": x for name, x in zip(leaves, grads)}


def with_leaves(case: Case, dtype: torch.dtype | None = None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The floating-point arguments anew, and those among them that take a gradient."""
    entry = registry.entries().get(case.operator)
    given = {name: x.detach().to(dtype or x.dtype) for name, x in case.floats.items()}
    leaves = {name: x.requires_grad_() for name, x in given.items() if entry is None or name not in entry.constants}
    if case.operator == "sparse_attention" and private.is_first_channels(case["v"], case["k"]):
        given["v"] = given["k"][..., : leaves.pop("v").shape[3]]
    return given, leaves


def seeded(case: Case) -> Any:
    """The call, with the dropout mask that `evaluate` draws."""
    torch.manual_seed(_SEED)
    return case()


def _weights(x: Tensor, seed: int) -> Tensor:
    """Normal numbers that every dtype holds exactly."""
    generator = torch.Generator(x.device).manual_seed(_SEED + seed)
    return (torch.randn(x.shape, generator=generator, device=x.device) * 32).round().div(32).to(x.dtype)


def expected(case: Case, dtype: torch.dtype | None = torch.float64) -> dict[str, Tensor]:
    """`evaluate` on the definition. With `dtype` None, that is plain PyTorch in the case's own dtypes."""
    if case.arguments.get("dropout"):
        case = case.with_(kept=seeded(case.with_(return_probs=True, backend="eager"))[-1])
    arguments = {name: x for name, x in case.arguments.items() if name != "backend"}
    return evaluate(Case(case.operator, arguments), getattr(oracle, case.operator), dtype)


def error(got: Tensor, want: Tensor, floor: float = 0.0) -> Error:
    """`floor` is the root mean square below which `want` counts as that large. NaN is infinitely wrong."""
    if got.shape != want.shape:
        raise ValueError(f"got has shape {list(got.shape)}, but want has {list(want.shape)}")
    if want.numel() == 0:
        return Error(0.0, 0.0, 0.0)
    got, want = got.double(), want.double()
    width = want.shape[-1] if want.dim() > 1 else want.numel()
    gaps = torch.where(got == want, 0, got - want).abs().nan_to_num(math.inf, math.inf).reshape(-1, width)
    gap_rows, rows = gaps.square().mean(1), want.nan_to_num(0, 0, 0).reshape(-1, width).square().mean(1)
    typical = max(rows.mean().item(), floor**2, 1e-200)
    worst_row = (gap_rows / rows.clamp(min=typical)).max().item()
    return Error(math.sqrt(gap_rows.mean().item() / typical), math.sqrt(worst_row), gaps.max().item())


def errors(case: Case, floor: float = 0.0) -> dict[str, Error]:
    want = expected(case)
    return {name: error(x, want[name], floor) for name, x in evaluate(case).items()}


def misses(found: dict[str, Error], dtype: torch.dtype) -> dict[str, Error]:
    """The errors that exceed the tolerance for inputs of `dtype`."""
    bounds = {name: TOLERANCES[dtype] * (SUMMED_FACTOR if name in SUMMED else 1) for name in found}
    return {
        name: e for name, e in found.items() if not (e.whole <= bounds[name] and e.row <= ROW_FACTOR * bounds[name])
    }
