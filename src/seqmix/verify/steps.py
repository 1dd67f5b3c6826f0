"""The decoding steps as cases, and their errors against the definition on the whole sequence."""

from typing import Any

import torch

from seqmix.verify import compare, oracle
from seqmix.verify.cases import Case


def as_step(case: Case) -> Case:
    """A dense case as a step. Attention's keys but the new ones are cached; the others go on from their state."""
    dropped = ("initial_state", "return_state", "cu_seqlens", "cu_seqlens_k")
    arguments: dict[str, Any] = {name: x for name, x in case.arguments.items() if name not in dropped}
    if case.operator == "attention":
        cached = case["k"].shape[1] - case["q"].shape[1]
        for name in "kv":
            arguments[name], arguments[f"{name}_cache"] = case[name][:, cached:], case[name].clone()
            arguments[f"{name}_cache"][:, cached:] = torch.nan
        arguments["lengths"] = torch.full(case["q"].shape[:1], cached, device=case["q"].device)
    else:
        arguments["state"] = case["initial_state"].clone()
    return Case(f"{case.operator}_step", arguments)


def errors(case: Case) -> dict[str, compare.Error]:
    """Of the step's output, and of the state that it leaves."""
    exact = case.arguments | {name: x.double() for name, x in case.floats.items()}
    return errors_from(
        case, getattr(oracle, case.operator)(**{name: x for name, x in exact.items() if name != "backend"})
    )


def errors_from(case: Case, want: Any) -> dict[str, compare.Error]:
    """`want` is what the case's operator should give."""
    step = as_step(case)
    if case.operator == "attention":
        return {"out": compare.error(step(), want), "state": compare.error(step["k_cache"], case["k"])}
    return {"out": compare.error(step(), want[0]), "state": compare.error(step["state"], want[1])}
