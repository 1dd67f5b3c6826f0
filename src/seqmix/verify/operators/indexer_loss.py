"""The indexer's loss, for checks, tests and the benchmark."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.indexer import reference
from seqmix.ops.select.reference import scores
from seqmix.ops.sparse.reference import mask_of
from seqmix.verify import picking
from seqmix.verify.cases import Case, Maker
from seqmix.verify.operators import select_keys
from seqmix.verify.random_cases import Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import Workload


def case(
    make: Maker, batch: int = 1, length: int = 70, heads: tuple[int, int] = (4, 1), size: int = 64, *,
    index_heads: int = 4, index_size: int = 32, groups: int = 1, count: int = 12, block: int = 1, stride: int = 1,
    pool: int = 1, deterministic: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """Any `lse` of the right size serves, since the target is normalised anew."""
    index = select_keys.case(make, batch, (length, length // stride), index_heads, index_size, stride=stride, **options)
    given = {name: index[name] for name in ("cu_seqlens", "key_ranges", "stride")}
    runs = picking.runs(index["q"], length // stride, given["cu_seqlens"], None, given["key_ranges"], stride)
    candidates = -(-picking.visible_keys(index["q"], list(runs)) // pool)
    return Case("indexer_loss", {
        "index_q": index["q"] * index_size**-0.5, "index_k": index["k"], "weights": index["weights"],
        "indices": picking.random_picks(make, candidates, groups, count),
        "q": make.normal(batch, length, heads[0], size),
        "k": make.normal(batch, length // stride if block == pool else length, heads[1], size),
        "lse": make.normal(batch, heads[0], length, wide=True) + 3, "block": block, "pool": pool,
        "relu": options.get("relu", True), "reduction": "none", "deterministic": deterministic, **given,
    })  # fmt: skip


def definition(
    index_q: Tensor, index_k: Tensor, weights: Tensor | None, indices: Tensor, *, q: Tensor, k: Tensor, lse: Tensor,
    scale: float | None = None, block: int = 1, relu: bool = True, stride: int = 1, pool: int = 1,
    cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None, key_ranges: Tensor | None = None,
    reduction: str = "mean", deterministic: bool = False,
) -> Tensor:  # fmt: skip
    out, groups, ratio, tokens = index_q.new_zeros(indices.shape[:3]), indices.shape[2], block // pool, 0
    for run in picking.runs(q, index_k.shape[1], cu_seqlens, cu_seqlens_k, key_ranges, stride):
        at, keys = (run.row, run.queries), index_k[run.row, run.keys]
        own = scores(index_q[at], keys, None if weights is None else weights[at], run.visible, groups=groups, relu=relu)
        rows = k[run.row, run.keys] if ratio == 1 else k[at][: len(keys) * ratio]
        products = torch.einsum("thd,shd->ths", q[at], rows.repeat_interleave(q.shape[2] // k.shape[2], 1))
        attention = (products * (q.shape[3] ** -0.5 if scale is None else scale) - lse.mT[at][..., None]).exp()
        targets = attention.unflatten(1, (groups, -1)).sum(2).unflatten(2, (len(keys), ratio)).sum(3)
        out[at] = reference.divergence(own, targets, mask_of(indices[at], len(keys), pool, run.visible).transpose(0, 1))
        tokens += len(run.visible)
    return out if reduction == "none" else out.sum() / max(tokens, 1) / groups


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("indexer_loss", case(make, 1, 40, bounds=[0, 9, 40]))


def _random(draw: Draw) -> Case:
    recipe, (batch, length, bounds) = draw.recipe, draw.batch(draw.longest // 2)
    stride, pool, block = recipe.choice([(1, 1, 1), (1, 1, 1), (4, 1, 4), (4, 1, 1), (1, 24, 24), (2, 3, 6)])
    heads, key_heads, groups = recipe.choice([(4, 1, 1), (4, 2, 2), (6, 2, 1), (72, 1, 1)])
    return case(
        draw.make, batch, length, (heads, key_heads), recipe.choice([24, 64, 192]), groups=groups, block=block,
        pool=pool, index_heads=groups * recipe.choice([1, 12, 64]), index_size=recipe.choice([16, 40, 128]),
        stride=stride, count=draw.own.choice([2, 5, 70 // pool]), bounds=bounds, relu=draw.chance(0.7),
        weighted=draw.chance(0.7), ranges=bounds is None and stride == 1 and draw.chance(0.3),
        deterministic=draw.chance(0.25),
    )  # fmt: skip


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    yield "latent", case(Maker(torch.bfloat16), 1, 8, (128, 1), 576, index_heads=64, index_size=128)
    options: dict[str, Any] = {"index_size": 256, "stride": 4, "block": 4, "bounds": [0, 8], "deterministic": True}
    yield "blocks in float32", case(Maker(torch.float32), 1, 8, (16, 2), 256, **options)


def _build(make: Maker, shrink: int) -> Case:
    length, heads = max(8192 // shrink, 128), max(64 // shrink, 1)
    return case(make, 1, length, (2 * heads, 1), 576, index_heads=heads, index_size=128, count=2048 // shrink)


def _flops(made: Case) -> float:
    channels = sum(made[name].shape[2] * made[name].shape[3] for name in ("q", "index_q"))
    return 2.0 * (made["indices"] >= 0).sum().item() * channels


ENTRY = Entry(
    case, definition, _checks, _random, _compiled, (Workload("indexer-loss-8k", torch.bfloat16, _build),), flops=_flops,
    constants=("q", "k", "lse"),
)  # fmt: skip
