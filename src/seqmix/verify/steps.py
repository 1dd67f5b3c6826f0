"""The decoding steps as cases, and their errors against the definition on the whole sequence."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqmix.chunked.pending import CHUNK, pending_bytes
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


def deferred(step: Case, deterministic: bool = False, drafts: int = 0) -> Case:
    """A step of a recurrence with empty `pending` bytes."""
    (_, _, key_heads, key_size), (_, _, heads, value_size) = step["q"].shape, step["v"].shape
    gates = step.arguments.get("log_decay")
    size = pending_bytes(
        key_heads, heads, key_size, value_size, dtype=step["q"].dtype, drafts=drafts, deterministic=deterministic,
        channel_gates=gates is not None and gates.dim() == 4,
    )  # fmt: skip
    pending = torch.zeros(len(step["state"]), size, dtype=torch.uint8, device=step["state"].device)
    return step.with_(pending=pending, deterministic=deterministic)


def at_all_fills(step: Case) -> Case:
    """A deferred step with raw gates, after tokens that change no state but leave its slots unequally full."""
    idle = {name: torch.full_like(step[name], -1e4) for name in ("beta", "log_decay") if name in step.arguments}
    slots = torch.arange(len(step["state"]), device=step["state"].device)
    for count in range(min(CHUNK, len(slots)) - 1):
        step(**idle, slots=slots.where(slots % CHUNK > count, -1))
    return step


def deferred_forms(step: Case, chip: str) -> Iterator[tuple[str, Case]]:
    """From a step of one sequence, the calls that take every kernel of deferred states. For compiling only."""
    zeros = torch.zeros(1, dtype=torch.int32)
    for deterministic in (False, True) if chip == "sm_90" else (False,):
        own = deferred(step, deterministic).with_(backend="hopper" if deterministic else "triton")
        name = "deterministic" if deterministic else "deferred"
        yield f"{name} decoding", _cut(own, 1).with_(slots=zeros, padding_slot=0)
        yield f"{name} drafts", _cut(own, 3).with_(accepted=zeros)
        yield f"{name} fold", _cut(own, 0).with_(fold=True)
        yield f"{name} prefill", with_every_index(own).with_(initial_slots=torch.zeros(2, dtype=torch.bool))


def _cut(step: Case, length: int) -> Case:
    return step.with_(**{name: x[:, :length] for name, x in step.floats.items() if x.dim() > 2 and name != "state"})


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


def errors(case: Case, is_deferred: bool = False) -> dict[str, compare.Error]:
    """Of the step's output, and of the state that it leaves."""
    exact = case.arguments | {name: x.double() for name, x in case.floats.items()}
    want = getattr(oracle, case.operator)(**{name: x for name, x in exact.items() if name != "backend"})
    return errors_from(case, deferred(as_step(case)) if is_deferred else as_step(case), want)


def errors_from(case: Case, step: Case, want: Any) -> dict[str, compare.Error]:
    """`want` is what the case's operator should give."""
    if case.operator not in ON_CACHES:
        out, state = step(), _cut(step, 0)(fold=True) if "pending" in step.arguments else step["state"]
        return {"out": compare.error(out, want[0]), "state": compare.error(state, want[1])}
    found = {"out": compare.error(step(), want)}
    return found | {"state": compare.error(step["k_cache"], case["k"])} if "k" in step.arguments else found
