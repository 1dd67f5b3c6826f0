"""The inputs of each kind of workload."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker

PACKED_LENGTHS = (9000, 37, 4096, 511, 1, 7000, 2049, 300, 6000, 1774, 1500, 500)
_SHORT_LENGTHS = tuple(60 + 37 * (i * 7 % 16) + i % 5 for i in range(47))
SFT_LENGTHS = (*_SHORT_LENGTHS, 16384 - sum(_SHORT_LENGTHS))
Lengths = int | tuple[int, ...]  # of each sequence in a dense batch, or those of a packed one


class Workload(NamedTuple):
    """`build(maker, shrink)` makes the inputs, with lengths divided by `shrink` and batches cut down alike."""

    name: str
    dtype: torch.dtype
    build: Callable[[Maker, int], Case]
    as_step: Callable[[Case], Case] | None = None  # if given, the case is timed as this step
    sweep: str | None = None  # the series that it belongs to,
    at: int = 0  # and its place there


def _batch(batch: int, length: Lengths, shrink: int) -> tuple[int, int, list[int] | None]:
    """(batch, length, boundaries)."""
    if isinstance(length, int):
        return max(batch // shrink, 1), max(length // shrink, min(length, 256)), None
    bounds = [0, *accumulate(-(-n // shrink) for n in length)]
    return 1, bounds[-1], bounds


def _fewer(heads: tuple[int, int], shrink: int) -> tuple[int, int]:
    key_heads = max(heads[0] // (shrink // 4 or 1), 1)
    return key_heads, key_heads * min(heads[1] // heads[0], max(256 // shrink, 2))


def _decay_parameters(make: Maker, heads: int, *channels: int) -> dict[str, Tensor]:
    """As layers start: rates from 1 to 16, and steps from 0.001 to 0.1."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=make.wide, device=make.device).uniform_(low, high, generator=make.generator)

    sizes = uniform(math.log(0.001), math.log(0.1), heads, *channels).exp()
    return {"A_log": uniform(1, 16, heads).log(), "dt_bias": sizes.expm1().log()}


def delta(
    name: str, batch: int, length: Lengths, heads: tuple[int, int], gate: str | None, draw: str = "mild",
    sizes: tuple[int, int] = (128, 128),
) -> Workload:  # fmt: skip
    """The gates are "mild", a "layer"'s log decays, its "raw" gates, or those for a "bounded" decay."""

    def build(make: Maker, shrink: int) -> Case:
        count, tokens, bounds = _batch(batch, length, shrink)
        case = make.delta_rule(count, tokens, _fewer(heads, shrink), sizes, gate=gate, bounds=bounds)
        if draw == "mild":
            return case
        raw = make.normal(*case["log_decay"].shape)
        formula = _decay_parameters(make, *raw.shape[2:])
        if draw == "layer":
            return case.with_(log_decay=-formula["A_log"].exp() * F.softplus(raw + formula["dt_bias"]))
        case = case.with_(log_decay=raw, **formula)
        return case if draw == "raw" else case.with_(A_log=0 * formula["A_log"], lower_bound=-5.0)

    return Workload(name, torch.bfloat16, build)


def attention(
    name: str, batch: int, length: Lengths, heads: tuple[int, int], sizes: tuple[int, int] = (128, 128),
    density: float | None = None, causal: bool = True, **options: Any,
) -> Workload:  # fmt: skip
    def build(make: Maker, shrink: int) -> Case:
        count, tokens, bounds = _batch(batch, length, shrink)
        case = make.attention(count, (tokens, tokens), heads, sizes, bounds=bounds, causal=causal, **options)
        if density is not None:
            chosen = torch.rand(tokens // 128, tokens // 128, generator=make.generator, device=make.device) < density
            case = case.with_(block_mask=seqmix.BlockMask(chosen.fill_diagonal_(True), 128))
        return case

    return Workload(name, torch.bfloat16, build)


def as_ranges(name: str, workload: Workload) -> Workload:
    """A workload of causal attention, with its mask spelled as `key_ranges`."""

    def build(make: Maker, shrink: int) -> Case:
        case = workload.build(make, shrink)
        (batch, length), bounds = case["q"].shape[:2], case["cu_seqlens"]
        end = torch.arange(1, length + 1, device=make.device)
        first = end - case.arguments.get("window", length)
        if bounds is not None:
            first = first.maximum(bounds[:-1].repeat_interleave(bounds.diff()))
        ranges = torch.stack([first.clamp(min=0), end], 1).expand(batch, -1, -1)
        return Case("attention", case.floats | {"key_ranges": ranges, "causal": False, "cu_seqlens": None})

    return Workload(name, workload.dtype, build)


def scan(name: str, dtype: torch.dtype, shape: tuple[int, int, int], dim: int, log_gates: bool = False) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        sizes = [max(n // shrink, 1) for n in shape]
        sizes[dim] = shape[dim] if shrink == 1 else min(shape[dim], 2**16 // shrink)
        return make.scan(sizes, dim=dim, log_gates=log_gates)

    return Workload(name, dtype, build)


def mamba(name: str, batch: int, length: int, heads: tuple[int, int]) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        count, tokens, _ = _batch(batch, length, shrink)
        case = make.linear_attention(count, tokens, _fewer(heads, shrink), (128, 64), gate="dt", skip="head", scale=1.0)
        formula = _decay_parameters(make, len(case["A"]))
        return case.with_(A=-formula["A_log"].exp(), dt_bias=formula["dt_bias"])

    return Workload(name, torch.bfloat16, build)


def linear(name: str, heads: int, gate: str) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        count, tokens, _ = _batch(8, 4096, shrink)
        return make.linear_attention(count, tokens, _fewer((heads, heads), shrink), (128, 128), gate=gate, beta=False)

    return Workload(name, torch.bfloat16, build)


def cached(
    name: str, batch: int, queries: int, keys: int, heads: tuple[int, int] = (32, 8), size: int = 128,
    page_size: int | None = 16, dtype: torch.dtype | None = None,
) -> Workload:  # fmt: skip
    """Attention to shuffled pages in `dtype`. Without a `page_size`, it appends to a contiguous cache."""

    def build(make: Maker, shrink: int) -> Case:
        lengths = max(queries // shrink, min(queries, 8)), max(keys // shrink, 256)
        case = make.attention(max(batch // shrink, 1), lengths, heads, (size, size), causal=True)
        return case.with_(**{x: case[x].to(dtype or make.dtype).to(make.dtype) for x in "kv"})

    def as_step(case: Case) -> Case:
        return steps.as_step(case) if page_size is None else steps.on_pages(case, page_size, dtype)

    return Workload(name, torch.bfloat16, build, as_step)


def mixed(name: str, prefills: int, decodes: int, queries: int = 2048, keys: int = 8192) -> Workload:
    """One packed call on pages of 256, in which some sequences have many queries and the others one."""

    def build(make: Maker, shrink: int) -> Case:
        counts = [max(queries // shrink, 32)] * prefills + [1] * -(-decodes // shrink)
        each = max(keys // shrink, 256)
        bounds, bounds_k = [0, *accumulate(counts)], range(0, each * len(counts) + 1, each)
        lengths = bounds[-1], bounds_k[-1]
        return make.attention(1, lengths, (32, 8), (128, 128), bounds=bounds, bounds_k=bounds_k, causal=True)

    return Workload(name, torch.bfloat16, build, lambda case: steps.on_pages(case, 256))


def on_pool(name: str, workload: Workload) -> Workload:
    """A dense workload of a recurrence, as a prefill from and to a pool of states."""

    def build(make: Maker, shrink: int) -> Case:
        case = workload.build(make, shrink).with_(return_state=True)
        return case.with_(initial_state=case()[1])

    return Workload(name, workload.dtype, build, steps.as_step)


def delta_step(name: str, batch: int, dtype: torch.dtype = torch.float32) -> Workload:
    """On a pool [slots, heads, V, K] in `dtype`, as serving engines keep it."""

    def build(make: Maker, shrink: int) -> Case:
        options: dict[str, Any] = {"state": True, "formula": "softplus", "beta_logits": True}
        return make.delta_rule(max(batch // shrink, 1), 1, (16, 32), (128, 128), **options)

    def as_step(case: Case) -> Case:
        state = case["initial_state"].mT.contiguous().mT
        return steps.as_step(case).with_(state=state if case["v"].element_size() > 2 else state.to(dtype))

    return Workload(name, torch.bfloat16, build, as_step)
