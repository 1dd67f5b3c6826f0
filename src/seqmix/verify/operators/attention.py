"""Attention and its step, for checks, tests and the benchmark."""

import functools
import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.ops.attention import reference
from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker
from seqmix.verify.oracle import joined, spans_of
from seqmix.verify.random_cases import SIZES, Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import (
    PACKED_LENGTHS,
    SFT_LENGTHS,
    Lengths,
    Workload,
    batch_of,
    sweep,
)


def case(
    make: Maker, batch: int = 1, lengths: tuple[int, int] = (70, 70), heads: tuple[int, int] = (2, 2),
    sizes: tuple[int, int] = (64, 64), *, bounds: Sequence[int] | None = None,
    bounds_k: Sequence[int] | None = None, alibi: bool = False, sinks: bool = False,
    blocks: tuple[int, int] | None = None, mask_planes: Sequence[int] = (), density: float = 0.6,
    ranges: str | None = None, holes: bool = False, latent: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """`blocks` is the block shape of a random mask whose leading sizes are `mask_planes`. `ranges` is a kind of
    `key_ranges`, and `holes` asks for a key mask. With `latent`, v is a view of k."""
    (queries, keys), (query_heads, key_heads), (key_size, value_size) = lengths, heads, sizes
    arguments: dict[str, Any] = {
        "q": make.normal(batch, queries, query_heads, key_size),
        "k": make.normal(batch, keys, key_heads, key_size),
        "v": make.normal(batch, keys, key_heads, value_size),
        "cu_seqlens": make.boundaries(bounds),
        "cu_seqlens_k": make.boundaries(bounds_k),
    }
    if latent:
        arguments["v"] = arguments["k"][..., :value_size]
    if alibi:
        arguments["alibi_slopes"] = make.normal(query_heads, wide=True).sigmoid() / 8
    if sinks:
        arguments["sinks"] = make.normal(query_heads, wide=True) + 2
    if blocks is not None:
        shape = (*mask_planes, -(-queries // blocks[0]), -(-keys // blocks[1]))
        chosen = torch.rand(shape, generator=make.generator, device=make.device) < density
        arguments["block_mask"] = seqmix.BlockMask(chosen, blocks)
    if ranges is not None:
        arguments["key_ranges"] = _key_ranges(make, batch, queries, keys, {"rows": 1, "runs": 90}[ranges])
    if holes:  # a long run and a few single keys
        first, end = _key_ranges(make, batch, 1, keys, 1).unbind(2)
        key = torch.arange(keys, device=make.device)
        arguments["key_mask"] = ((key < first) | (key >= (first + end) // 2)) & (make.normal(batch, keys) < 2.5)
    return Case("attention", arguments | options)


def _key_ranges(make: Maker, batch: int, queries: int, keys: int, run: int) -> Tensor:
    """Runs of queries share a range. Some pass the ends of the keys."""
    shape, margin = (batch, -(-queries // run), 2), keys // 8 + 1
    ranges = torch.randint(-margin, keys + margin, shape, generator=make.generator, device=make.device)
    return ranges.sort(2).values.repeat_interleave(run, 1)[:, :queries]


def definition(
    q: Tensor, k: Tensor, v: Tensor, *, window: Any = None, block_mask: Any = None, kept: Tensor | None = None,
    alibi_slopes: Tensor | None = None, cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None, key_mask: Tensor | None = None, return_lse: bool = False,
    deterministic: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """`kept` is the dropout mask, as `return_probs` gives it."""
    if window is not None:
        sides = (window - 1, window - 1) if isinstance(window, int) else window
        options["window"] = tuple(None if side == -1 else side for side in sides)

    def run(sequences: slice, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        def own(x: Tensor | None, rank: int) -> Tensor | None:
            return x if x is None or x.dim() < rank or x.shape[0] == 1 else x[sequences]

        queries, keys = rows.stop - rows.start, columns.stop - columns.start
        masks = [] if block_mask is None else [own(block_mask.to_dense(queries, keys), 4)]
        if key_ranges is not None:
            key = torch.arange(columns.start, columns.stop, device=q.device)
            masks.append((key >= key_ranges[:, None, rows, :1]) & (key < key_ranges[:, None, rows, 1:]))
        if key_mask is not None:
            masks.append(key_mask[:, None, None, columns])
        return reference.attention(
            q[:, rows], k[:, columns], v[:, columns],
            mask=functools.reduce(operator.and_, masks) if masks else None,
            kept=None if kept is None else kept[sequences, :, :queries, :keys],
            alibi_slopes=own(alibi_slopes, 2), **options,
        )  # fmt: skip

    if cu_seqlens is None:
        out, lse = run(slice(None), slice(0, q.shape[1]), slice(0, k.shape[1]))
    else:
        spans, key_spans = spans_of(cu_seqlens), spans_of(cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)
        outs, sums = zip(*(run(slice(i, i + 1), *pair) for i, pair in enumerate(zip(spans, key_spans))))
        out, lse = joined(list(outs), spans, q.shape[1], 1), joined(list(sums), spans, q.shape[1], 2)
    return (out, lse) if return_lse else out


def _checks(make: Maker) -> Iterator[Check]:
    bounds = [0, 70, 70, 133]
    yield Check("attention", case(make, 1, (133, 133), (4, 2), bounds=bounds, causal=True, return_lse=True), True)
    sparse = case(make, 1, (260, 260), blocks=(128, 128), dropout=0.1, sinks=True, softcap=20.0)
    yield Check("attention, sparse", sparse, True)
    yield Check("attention_step", case(make, 2, (1, 600), (4, 2), causal=True))
    yield Check("attention, wide heads", case(make, 1, (140, 140), (2, 1), (512, 512), causal=True), True)
    yield Check("latent attention_step", case(make, 2, (2, 600), (16, 1), (576, 512), causal=True, latent=True), True)


def _random(draw: Draw) -> Case:
    recipe, own, (batch, queries, bounds) = draw.recipe, draw.own, draw.batch(draw.longest)
    sizes = (recipe.choice(SIZES),) * 2 if draw.chance() else (recipe.choice(SIZES), recipe.choice(SIZES))
    if draw.on_hopper:
        usual = recipe.choice([(64, 64), (128, 128), (192, 128), (256, 256)])
        sizes = usual if sizes[0] % 8 or sizes[1] % 8 or sizes[0] == sizes[1] else sizes
    keys, bounds_k, count = queries, None, batch if bounds is None else len(bounds) - 1
    if own.random() < 0.5:
        keys = draw.length(draw.longest)
        bounds_k = bounds and draw.boundaries(keys, count)
    key_heads, group = recipe.choice([1, 2, 3]), recipe.choice([1, 1, 2, 4])
    options: dict[str, Any] = {
        "causal": own.random() < 0.5,
        "window": own.choice([None, None, own.randint(2, 300), (own.randint(-1, 200), own.randint(1, 200))]),
        "scale": own.choice([0.5, 1, 1.5]) * sizes[0] ** -0.5 * (-1 if draw.chance(0.1) and not draw.on_hopper else 1),
        "softcap": own.choice([0.5, 3.0, 50.0]) if draw.chance(0.25) else None,
        "dropout": own.choice([0.1, 0.5]) if draw.chance(0.25) else 0.0,
        "alibi": draw.chance(0.2) and not draw.on_hopper,
        "sinks": draw.chance(0.3),
        "return_lse": draw.chance(),
        "deterministic": draw.chance(0.3),
    }
    if draw.chance(0.3):
        shapes = [(128, 128), (256, 128)] + ([] if draw.on_hopper else [(16, 256), (64, 32), (48, 80)])
        planes = own.choice([(), (key_heads * group,), (count, 1), (count, key_heads * group)])
        options |= {"blocks": recipe.choice(shapes), "mask_planes": planes, "density": own.choice([0.3, 0.7])}
    if draw.chance(0.35):
        options |= {"ranges": recipe.choice([None, "rows", "runs", "runs"]), "holes": draw.chance()}
    heads = key_heads * group, key_heads
    return case(draw.make, batch, (queries, keys), heads, sizes, bounds=bounds, bounds_k=bounds_k, **options)


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half, full, numbers = Maker(torch.bfloat16), Maker(torch.float32), torch.zeros(1, 64, dtype=torch.int32)
    options: dict[str, Any] = {"blocks": (16, 256), "alibi": True, "sinks": True, "softcap": 2.0, "dropout": 0.1}
    options["bounds"] = [0, 1, 64]
    yield "every option", case(half, 1, (64, 64), (2, 1), (32, 32), **options)
    yield "ranges", case(half, 1, (64, 64), (2, 1), (128, 128), ranges="rows", holes=True)
    yield "ranges and blocks", case(half, 1, (64, 64), (2, 1), (32, 32), holes=True, **options)
    yield "widest in float32", case(full, 1, (64, 64), (2, 2), (256 if chip == "sm_89" else 576, 512))
    for size in (16, 32, 64, 96, 128, 160, 192, 256, 384, 512) if everything else (128, 160, 256, 512):
        yield f"{size}", case(half, 1, (64, 64), (2, 2), (size, size))
    for make, size in ((half, 128), (half, 512), (full, 512)):
        yield f"step, {size} {make.dtype}", steps.as_step(case(make, 2, (1, 600), (8, 2), (size, size)))
    yield "576", case(half, 1, (64, 64), (2, 2), (576, 512))
    widest = 576 if chip in ("sm_80", "sm_90", "sm_100") else 512  # in float32
    for make, heads, size in ((half, 128, 576), (full, 16, widest)):
        latent = case(make, 2, (1, 600), (heads, 1), (size, 512), latent=True)
        yield f"step, latent {make.dtype}", steps.as_step(latent)
    yield "step, widest", steps.as_step(case(full, 2, (1, 600), (16, 1), (widest, 512)))
    step = steps.as_step(case(half, 1, (64, 600), (8, 2), (128, 128), sinks=True))
    step = step.with_(cu_seqlens=numbers[0, :3], lengths=numbers[0, :2], pages=numbers.view(2, 32))
    yield "step, mixed", step
    yield "step, 8 bits", step.with_(**{x: step[x].to(torch.float8_e4m3fn) for x in ("k_cache", "v_cache")})
    if chip == "sm_90":
        yield "on Hopper", case(half, 1, (4096, 4096), (2, 1), sinks=True, backend="hopper", bounds=[0, 1, 4096])
    for make in (half, Maker(torch.float16), full) if everything else ():
        for size in (16, 32, 64, 128, 256):
            yield f"{size} {make.dtype}", case(make, 1, (64, 64), (2, 2), (size, size), **options)


def workload(
    name: str, batch: int, length: Lengths, heads: tuple[int, int], sizes: tuple[int, int] = (128, 128),
    density: float | None = None, causal: bool = True, **options: Any,
) -> Workload:  # fmt: skip
    def build(make: Maker, shrink: int) -> Case:
        count, tokens, bounds = batch_of(batch, length, shrink)
        made = case(make, count, (tokens, tokens), heads, sizes, bounds=bounds, causal=causal, **options)
        if density is not None:
            chosen = torch.rand(tokens // 128, tokens // 128, generator=make.generator, device=make.device) < density
            made = made.with_(block_mask=seqmix.BlockMask(chosen.fill_diagonal_(True), 128))
        return made

    return Workload(name, torch.bfloat16, build)


def _as_ranges(name: str, causal: Workload) -> Workload:
    """A workload of causal attention, with its mask spelled as `key_ranges`."""

    def build(make: Maker, shrink: int) -> Case:
        made = causal.build(make, shrink)
        (batch, length), bounds = made["q"].shape[:2], made["cu_seqlens"]
        end = torch.arange(1, length + 1, device=make.device)
        first = end - made.arguments.get("window", length)
        if bounds is not None:
            first = first.maximum(bounds[:-1].repeat_interleave(bounds.diff()))
        ranges = torch.stack([first.clamp(min=0), end], 1).expand(batch, -1, -1)
        return Case("attention", made.floats | {"key_ranges": ranges, "causal": False, "cu_seqlens": None})

    return Workload(name, causal.dtype, build)


def _cached(
    name: str, batch: int, queries: int, keys: int, heads: tuple[int, int] = (32, 8), size: int = 128,
    page_size: int | None = 16, dtype: torch.dtype | None = None, latent: int | None = None,
) -> Workload:  # fmt: skip
    """Attention to shuffled pages in `dtype`. Without a `page_size`, it appends to a contiguous cache.

    With `latent`, the values are so many of the keys' first channels.
    """

    def build(make: Maker, shrink: int) -> Case:
        lengths = max(queries // shrink, min(queries, 8)), max(keys // shrink, 256)
        made = case(
            make, max(batch // shrink, 1), lengths, heads, (size, latent or size), causal=True, latent=bool(latent)
        )
        for x in "kv" if dtype else ():
            made[x].copy_(made[x].to(dtype))
        return made

    def as_step(made: Case) -> Case:
        return steps.as_step(made) if page_size is None else steps.on_pages(made, page_size, dtype)

    return Workload(name, torch.bfloat16, build, as_step)


def _mixed(name: str, prefills: int, decodes: int, queries: int = 2048, keys: int = 8192) -> Workload:
    """One packed call on pages of 256, in which some sequences have many queries and the others one."""

    def build(make: Maker, shrink: int) -> Case:
        counts = [max(queries // shrink, 32)] * prefills + [1] * -(-decodes // shrink)
        each = max(keys // shrink, 256)
        bounds, bounds_k = [0, *accumulate(counts)], range(0, each * len(counts) + 1, each)
        lengths = bounds[-1], bounds_k[-1]
        return case(make, 1, lengths, (32, 8), (128, 128), bounds=bounds, bounds_k=bounds_k, causal=True)

    return Workload(name, torch.bfloat16, build, lambda made: steps.on_pages(made, 256))


def _flops(made: Case) -> float:
    """Of the forward's two GEMMs, for the pairs that the mask allows."""
    (batch, _, heads, size), options = made["q"].shape, made.arguments
    lengths = list(zip(_lengths(made["q"], made["cu_seqlens"]), _lengths(made["k"], _key_bounds(made))))
    if (mask := options.get("block_mask")) is not None:
        pairs = batch * mask.blocks.sum().item() * mask.block_shape[0] * mask.block_shape[1]
    elif "key_ranges" in options:
        pairs = made["key_ranges"].diff().sum().item()
    elif options["causal"]:
        pairs = sum(n * (keys - n / 2) - max(n - options.get("window", n), 0) ** 2 / 2 for n, keys in lengths)
    else:
        pairs = sum(n * keys for n, keys in lengths)
    return 2 * pairs * heads * (size + made["v"].shape[3])


def _key_bounds(made: Case) -> Tensor | None:
    return made["cu_seqlens"] if made.arguments.get("cu_seqlens_k") is None else made["cu_seqlens_k"]


def _lengths(x: Tensor, cu_seqlens: Tensor | None) -> list[int]:
    return [x.shape[1]] * len(x) if cu_seqlens is None else cu_seqlens.diff().tolist()


_TRAINING = (
    workload("attn-causal", 4, 4096, (16, 16)),
    workload("attn-full", 4, 4096, (16, 16), causal=False),
    workload("attn-long-gqa", 1, 16384, (32, 8)),
    workload("attn-d64", 4, 4096, (32, 32), (64, 64)),
    workload("attn-d256", 2, 8192, (16, 2), (256, 256)),
    workload("attn-d512", 1, 8192, (16, 2), (512, 512)),
    workload("attn-packed", 1, PACKED_LENGTHS, (16, 16)),
    workload("attn-window", 2, 8192, (16, 16), window=1024),
    workload("attn-short", 64, 512, (32, 8)),
    workload("attn-sft", 1, SFT_LENGTHS, (32, 8)),
    workload("attn-mla", 2, 4096, (32, 32), (192, 128)),
    workload("attn-narrow", 2, 8192, (64, 8), (64, 64), window=128),
    workload("attn-d96", 2, 4096, (32, 32), (96, 96)),
    workload("attn-vision", 4, 4096, (16, 16), (72, 72), causal=False),
    workload("attn-dropout", 16, 1024, (12, 12), (64, 64), dropout=0.1),
    workload("attn-sparse", 2, 8192, (16, 16), density=0.25, causal=False),
)
_NAMED = {x.name: x for x in _TRAINING}
_WORKLOADS = (
    *_TRAINING,
    # The same work as a workload above, asked for in another way.
    workload("attn-deterministic", 4, 4096, (16, 16), deterministic=True),
    *(_as_ranges(f"ranges-{mask}", _NAMED[f"attn-{mask}"]) for mask in ("causal", "window", "packed", "short", "sft")),
    _cached("attn-decode-64", 64, 1, 8192, page_size=None),
    _cached("attn-decode-long", 1, 1, 131072, page_size=None),
    _cached("paged-decode", 64, 1, 8192),
    _cached("paged-decode-fp8", 64, 1, 8192, dtype=torch.float8_e4m3fn),
    _cached("paged-decode-d256", 64, 1, 8192, (16, 2), 256),
    _cached("paged-decode-d512", 64, 1, 8192, (16, 2), 512),
    _cached("latent-128h", 128, 1, 8192, (128, 1), 576, 64, latent=512),
    _cached("latent-16h", 128, 1, 8192, (16, 1), 576, 64, latent=512),
    _cached("latent-16h-fp8", 128, 1, 8192, (16, 1), 576, 64, torch.float8_e4m3fn, latent=512),
    _cached("latent-64h-mtp", 64, 2, 8192, (64, 1), 576, 64, latent=512),
    _cached("latent-long", 8, 1, 65536, (16, 1), 576, 64, latent=512),
    _cached("paged-decode-small", 8, 1, 2048),
    _cached("paged-verify", 32, 8, 8192),
    _cached("paged-prefill", 2, 2048, 16384, page_size=256),
    _cached("paged-chunk", 6, 400, 6144),
    _mixed("mixed-batch", 2, 32),
    _mixed("mixed-prefills", 2, 0),
    _mixed("mixed-decodes", 0, 32),
    *sweep(
        "attn-size",
        (*range(32, 129, 8), *range(144, 257, 16)),
        lambda name, n: workload(name, 2, 4096, (16, 16), (n, n)),
    ),
    *sweep("attn-length", (512, 2048, 8192, 32768, 65536), lambda name, n: workload(name, 2**16 // n, n, (4, 4))),
    *sweep(
        "sparse-percent",
        (5, 10, 25, 50, 100),
        lambda name, n: workload(name, 1, 16384, (8, 8), density=n / 100, causal=False),
    ),
    Workload(
        "attn-cpu",
        torch.float32,
        lambda make, _: case(make, 1, (2048, 2048), (16, 16), (128, 128), causal=True),
        for_cpu=True,
    ),
)
ENTRY = Entry(case, definition, _checks, _random, _compiled, _WORKLOADS, flops=_flops, on_hopper=True, weight=3)
