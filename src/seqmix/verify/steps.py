"""The decoding steps as cases, and their errors against the definition on the whole sequence."""

from typing import Any

import torch
from torch import Tensor

from seqmix.runtime import overlap, sequences
from seqmix.verify import compare, oracle
from seqmix.verify.cases import Case

_DROPPED = "initial_state", "return_state", "cu_seqlens", "cu_seqlens_k", "key_ranges"
ON_CACHES = "attention", "sparse_attention"  # the operators whose steps take a cache


def as_step(case: Case) -> Case:
    """A dense case as a step. Attention's keys but the new ones are cached; the others go on from their state."""
    arguments: dict[str, Any] = {name: x for name, x in case.arguments.items() if name not in _DROPPED}
    if case.operator in ON_CACHES:
        cached = case["k"].shape[1] - case["q"].shape[1]
        for name in "kv":
            arguments[name], arguments[f"{name}_cache"] = case[name][:, cached:], case[name].clone()
            arguments[f"{name}_cache"][:, cached:] = torch.nan
        arguments |= _latent_values(case, arguments["k_cache"])
        arguments["lengths"] = torch.full(case["q"].shape[:1], cached, device=case["q"].device)
    else:
        arguments["state"] = case["initial_state"].clone()
    return Case(f"{case.operator}_step", arguments)


def _latent_values(case: Case, k_cache: Tensor) -> dict[str, Tensor]:
    """If a case's values are a view of its keys, the same view of their cache."""
    return {"v_cache": k_cache[..., : case["v"].shape[3]]} if overlap.starts_alike(case["k"], case["v"]) else {}


def with_every_index(step: Case) -> Case:
    """A step on a pool as a packed prefill with slots and snapshots, for compiling only: all the indices are zero."""
    zeros = torch.zeros(3, 1, dtype=torch.int32)
    own = dict.fromkeys(("slots", "initial_slots"), zeros[:2, 0])
    return step.with_(cu_seqlens=zeros[:, 0], **own, snapshot_counts=zeros[:2], snapshot_slots=zeros[:2])


def on_pages(case: Case, page_size: int, dtype: torch.dtype | None = None) -> Case:
    """A case of attention as a step that appends nothing. Its sequences have equally many keys, in shuffled pages."""
    batch = sequences.count(len(case["q"]), case["cu_seqlens"])
    keys = case["k"].shape[:2].numel() // batch
    order = torch.randperm(batch * keys // page_size, generator=torch.Generator().manual_seed(0)).to(case["k"].device)

    def paged(x: Tensor) -> Tensor:
        return x.view(-1, page_size, *x.shape[2:])[order].to(dtype or x.dtype)

    caches = {"k_cache": paged(case["k"])}
    caches |= _latent_values(case, caches["k_cache"]) or {"v_cache": paged(case["v"])}
    options = {name: x for name, x in case.arguments.items() if name not in (*_DROPPED, "k", "v")}
    table = {"pages": order.argsort().int().view(batch, -1), "lengths": order.new_full((batch,), keys).int()}
    return Case(f"{case.operator}_step", options | caches | table | {"cu_seqlens": case["cu_seqlens"]})


def errors(case: Case) -> dict[str, compare.Error]:
    """Of the step's output, and of the state that it leaves."""
    exact = case.arguments | {name: x.double() for name, x in case.floats.items()}
    want = getattr(oracle, case.operator)(**{name: x for name, x in exact.items() if name != "backend"})
    return errors_from(case, as_step(case), want)


def errors_from(case: Case, step: Case, want: Any) -> dict[str, compare.Error]:
    """`want` is what the case's operator should give."""
    if case.operator not in ON_CACHES:
        return {"out": compare.error(step(), want[0]), "state": compare.error(step["state"], want[1])}
    found = {"out": compare.error(step(), want)}
    return found | {"state": compare.error(step["k_cache"], case["k"])} if "k" in step.arguments else found
