"""Sparse attention and its step, for checks, tests and the benchmark."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attention import reference as dense
from seqmix.ops.sparse import reference
from seqmix.verify import picking, steps
from seqmix.verify.cases import Case, Maker
from seqmix.verify.operators import attention
from seqmix.verify.random_cases import SIZES, Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import Workload


def case(
    make: Maker, batch: int = 1, lengths: tuple[int, int] = (70, 70), heads: tuple[int, int] = (4, 1),
    sizes: tuple[int, int] = (64, 64), *, groups: int = 1, count: int = 24, block: int = 1, causal: bool = True,
    ranges: bool = False, messy: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """`messy` indices are in any order, with repeats and gaps, and also name keys that their query does not see."""
    made = Case("sparse_attention", attention.case(make, batch, lengths, heads, sizes, **options).arguments)
    made = made.with_(
        block=block, causal=causal, key_ranges=picking.sequence_ranges(make, batch, *lengths) if ranges else None
    )
    runs = list(_runs(**made.arguments))
    if messy:
        runs = [run._replace(visible=run.visible * 0 + run.keys.stop - run.keys.start) for run in runs]
    indices = picking.random_picks(make, -(-picking.visible_keys(made["q"], runs) // block), groups, count, block > 1)
    if messy:
        order = torch.randint(count, indices.shape, generator=make.generator, device=make.device)
        indices = indices.gather(3, order).long().masked_fill(make.normal(*indices.shape) > 1, -1)
    return made.with_(indices=indices)


def _runs(
    q: Tensor, k: Tensor, cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None, causal: bool = True, **others: Any,
) -> Iterator[picking.Run]:  # fmt: skip
    return picking.runs(q, k.shape[1], cu_seqlens, cu_seqlens_k, key_ranges, causal=causal)


def definition(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, block: int = 1, scale: float | None = None,
    sinks: Tensor | None = None, return_lse: bool = False, **others: Any,
) -> Any:  # fmt: skip
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_zeros(q.shape[:3])
    for run in _runs(q, k, **others):
        at, keys = (slice(run.row, run.row + 1), run.queries), (slice(run.row, run.row + 1), run.keys)
        mask = reference.mask_of(indices[at][0], run.keys.stop - run.keys.start, block, run.visible)
        mask = mask.repeat_interleave(q.shape[2] // indices.shape[2], 0)
        out[at], own_lse = dense.attention(q[at], k[keys], v[keys], mask=mask, scale=scale, sinks=sinks)
        lse[at] = own_lse.mT
    return (out, lse.mT) if return_lse else out


def _checks(make: Maker) -> Iterator[Check]:
    latent = case(make, 1, (24, 200), (16, 1), (576, 512), count=100, latent=True, sinks=True, return_lse=True)
    yield Check("sparse_attention, latent", latent, True)
    yield Check("sparse_attention", case(make, 1, (140, 140), (4, 2), count=4, block=16, messy=True), True)
    yield Check("sparse_attention_step", case(make, 2, (1, 600), (8, 2), count=300), True)


def _random(draw: Draw) -> Case:
    recipe, own, (batch, queries, bounds) = draw.recipe, draw.own, draw.batch(draw.longest // 2)
    sizes, latent = (
        [recipe.choice([n for n in SIZES if n % 8 == 0 or not draw.on_hopper]) for _ in "kv"],
        draw.chance(0.4),
    )
    keys, bounds_k = queries, None
    if own.random() < 0.5:
        keys = draw.length(draw.longest)
        bounds_k = bounds and draw.boundaries(keys, len(bounds) - 1)
    heads, key_heads, groups = recipe.choice([(1, 1, 1), (12, 1, 1), (4, 2, 2), (4, 4, 1), (6, 2, 3), (72, 1, 1)])
    options: dict[str, Any] = {
        "block": recipe.choice([1, 1, 4, 24, 128]), "count": own.choice([1, 5, 70]), "causal": own.random() < 0.7,
        "ranges": bounds is None and draw.chance(0.3), "messy": draw.chance(), "sinks": draw.chance(0.3),
        "return_lse": draw.chance(), "deterministic": draw.chance(0.25), "latent": latent and sizes[1] <= sizes[0],
    }  # fmt: skip
    options["count"] = min(options["count"], 512 // options["block"])
    lengths = queries, keys
    return case(
        draw.make,
        batch,
        lengths,
        (heads, key_heads),
        (sizes[0], sizes[1]),
        groups=groups,
        bounds=bounds,
        bounds_k=bounds_k,
        **options,
    )


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half, numbers = Maker(torch.bfloat16), torch.zeros(2, 4, dtype=torch.int32)
    yield (
        "latent",
        case(half, 1, (8, 64), (64, 1), (576, 512), latent=True, sinks=True, bounds=[0, 8], bounds_k=[0, 64]),
    )
    size = 576 if chip in ("sm_80", "sm_90", "sm_100") else 128
    yield (
        "float32",
        case(Maker(torch.float32), 1, (8, 64), (4, 2), (size, min(size, 512)), deterministic=True, ranges=True),
    )
    step = steps.as_step(case(half, 2, (1, 64), (16, 2), (128, 128), block=128)).with_(pages=numbers)
    yield "step, 8 bits", step.with_(**{x: step[x].to(torch.float8_e4m3fn) for x in ("k_cache", "v_cache")})
    for size, block in ((128, 128), (256, 64)):
        block //= 1 if chip in ("sm_80", "sm_90", "sm_100") else 2
        yield f"by block, {size}", case(half, 1, (512, 512), (8, 1), (size, size), count=2, block=block, sinks=True)
    if chip == "sm_90":
        yield "masked", case(half, 1, (256, 256), (4, 2), block=4, count=64, ranges=True, backend="hopper")


def _workload(
    name: str, lengths: tuple[int, int], heads: tuple[int, int], sizes: tuple[int, int], count: int, batch: int = 1,
    **options: Any,
) -> Workload:  # fmt: skip
    def build(make: Maker, shrink: int) -> Case:
        queries, keys = (max(n // shrink, min(n, 128)) for n in lengths)
        fewer = max(heads[0] // shrink, heads[1]), heads[1]
        return case(
            make, max(batch // shrink, 1), (queries, keys), fewer, sizes, count=max(count // shrink, 1), **options
        )

    return Workload(name, torch.bfloat16, build, (lambda made: steps.on_pages(made, 64)) if lengths[0] == 1 else None)


def _window_and_picks(make: Maker, shrink: int) -> Case:
    """DeepSeek V4's layer. The keys are the tokens, and then an entry for every four, from which a query picks."""
    tokens, count = 8192 // shrink, 512 // shrink
    made = attention.case(make, 1, (tokens, tokens * 5 // 4), (64, 1), (512, 512), latent=True, sinks=True)
    at = torch.arange(tokens, dtype=torch.int32, device=make.device)
    window = at[:, None] + torch.arange(-127, 1, dtype=torch.int32, device=make.device)
    picks = picking.random_picks(make, (at[None] + 1) // 4, 1, count)[0, :, 0]
    both = torch.cat([window.clamp(min=-1), picks.where(picks < 0, picks + tokens)], 1)
    indices = both.gather(1, (both < 0).int().argsort(dim=1, stable=True))[None, :, None]
    return Case("sparse_attention", made.arguments | {"indices": indices, "block": 1, "causal": False})


def _flops(made: Case) -> float:
    """Of the forward's two GEMMs, with a query's own block counted whole."""
    (_, _, heads, size), indices = made["q"].shape, made["indices"]
    return 2.0 * (indices >= 0).sum().item() * made["block"] * heads / indices.shape[2] * (size + made["v"].shape[3])


_WORKLOADS = (
    _workload("dsa-v32", (8192, 8192), (128, 1), (576, 512), 2048, latent=True),
    _workload("dsa-v32-late", (4096, 65536), (128, 1), (576, 512), 2048, latent=True),
    _workload("dsa-glm", (8192, 8192), (64, 1), (576, 512), 2048, latent=True),
    Workload("dsa-v4", torch.bfloat16, _window_and_picks),
    _workload("msa-8k", (8192, 8192), (64, 4), (128, 128), 16, groups=4, block=128),
    _workload("msa-32k", (32768, 32768), (64, 4), (128, 128), 16, groups=4, block=128),
    _workload("qwen4-8k", (8192, 8192), (16, 2), (256, 256), 512, block=4),
    _workload("dsa-decode", (1, 32768), (128, 1), (576, 512), 2048, batch=64, latent=True),
)
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS, flops=_flops, on_hopper=True, weight=2)
