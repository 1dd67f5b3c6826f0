"""The benchmark's workloads, and the least work that each needs."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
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
    decoding: bool = False  # time the case as a step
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

    steps = uniform(math.log(0.001), math.log(0.1), heads, *channels).exp()
    return {"A_log": uniform(1, 16, heads).log(), "dt_bias": steps.expm1().log()}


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


def _scan(name: str, dtype: torch.dtype, shape: tuple[int, int, int], dim: int, log_gates: bool = False) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        sizes = [max(n // shrink, 1) for n in shape]
        sizes[dim] = shape[dim] if shrink == 1 else min(shape[dim], 2**16 // shrink)
        return make.scan(sizes, dim=dim, log_gates=log_gates)

    return Workload(name, dtype, build)


WORKLOADS = (
    delta("gdn-train", 8, 4096, (16, 32), "head"),
    delta("gdn-layer", 8, 4096, (16, 32), "head", "layer"),
    delta("gdn-packed", 1, PACKED_LENGTHS, (16, 32), "head"),
    delta("gdn-long", 1, 32768, (16, 32), "head"),
    delta("gdn-fewheads", 1, 32768, (2, 8), "head"),
    delta("gdn-8k", 1, 8192, (16, 32), "head", "layer"),
    delta("gdn-2k", 1, 2048, (16, 32), "head", "layer"),
    delta("gdn-sft", 1, SFT_LENGTHS, (16, 32), "head", "layer"),
    delta("gdn-27b", 2, 8192, (16, 48), "head", "layer"),
    delta("gdn-wave", 5, 4096, (16, 32), "head", "layer"),
    delta("gdn-olmo", 4, 4096, (30, 30), "head", "layer", (96, 192)),
    delta("gdn-d64", 8, 4096, (32, 32), "head", "layer", (64, 64)),
    delta("gdn-d256", 4, 4096, (8, 8), "head", "layer", (256, 256)),
    delta("delta-train", 8, 4096, (16, 16), None),
    delta("kda-train", 8, 4096, (32, 32), "channel"),
    delta("kda-layer", 8, 4096, (32, 32), "channel", "raw"),
    delta("kda-bounded", 8, 4096, (32, 32), "channel", "bounded"),
    delta("kda-8k", 1, 8192, (32, 32), "channel", "raw"),
    delta("kda-long", 1, 32768, (32, 32), "channel"),
    attention("attn-causal", 4, 4096, (16, 16)),
    attention("attn-full", 4, 4096, (16, 16), causal=False),
    attention("attn-long-gqa", 1, 16384, (32, 8)),
    attention("attn-d64", 4, 4096, (32, 32), (64, 64)),
    attention("attn-d256", 2, 8192, (16, 2), (256, 256)),
    attention("attn-packed", 1, PACKED_LENGTHS, (16, 16)),
    attention("attn-window", 2, 8192, (16, 16), window=1024),
    attention("attn-short", 64, 512, (32, 8)),
    attention("attn-sft", 1, SFT_LENGTHS, (32, 8)),
    attention("attn-mla", 2, 4096, (32, 32), (192, 128)),
    attention("attn-narrow", 2, 8192, (64, 8), (64, 64), window=128),
    attention("attn-d96", 2, 4096, (32, 32), (96, 96)),
    attention("attn-vision", 4, 4096, (16, 16), (72, 72), causal=False),
    attention("attn-dropout", 16, 1024, (12, 12), (64, 64), dropout=0.1),
    attention("attn-sparse", 2, 8192, (16, 16), density=0.25, causal=False),
    _scan("scan-wide", torch.float32, (8, 1536, 4096), 2),
    _scan("scan-long", torch.float32, (1, 64, 1048576), 2),
    _scan("scan-short", torch.float32, (2048, 128, 256), 2),
    _scan("scan-channels-last", torch.bfloat16, (8, 4096, 2560), 1, log_gates=True),
    _scan("scan-narrow", torch.bfloat16, (1, 262144, 512), 1, log_gates=True),
    Workload("conv-train", torch.bfloat16, lambda make, shrink: make.causal_conv((1, 32768 // shrink, 8192 // shrink))),
    Workload(
        "norm-train",
        torch.bfloat16,
        lambda make, shrink: make.gated_rms_norm((1, 32768 // shrink, 64 // min(shrink, 32), 128)),
    ),
)

DECODING_WORKLOADS = (
    Workload(
        "gdn-decode-128",
        torch.bfloat16,
        lambda make, n: make.delta_rule(128 // n, 1, (16, 32), (128, 128), state=True),
        True,
    ),
    Workload(
        "conv-decode-128", torch.bfloat16, lambda make, n: make.causal_conv((128 // n, 1, 8192), state=True), True
    ),
    Workload(
        "attn-decode-64",
        torch.bfloat16,
        lambda make, n: make.attention(max(64 // n, 1), (1, 8192 // n), (32, 8), (128, 128), causal=True),
        True,
    ),
    Workload(
        "attn-decode-long",
        torch.bfloat16,
        lambda make, n: make.attention(1, (1, 131072 // n), (32, 8), (128, 128), causal=True),
        True,
    ),
)


def _sweep(name: str, places: tuple[int, ...], at: Callable[[str, int], Workload]) -> list[Workload]:
    return [at(f"{name}-{n}", n)._replace(sweep=name, at=n) for n in places]


# A sweep over lengths keeps the number of tokens, so a flat line is a cost linear in the length.
_LENGTHS = 512, 2048, 8192, 32768, 131072, 262144
SWEEPS = (
    *_sweep("gdn-length", _LENGTHS, lambda name, n: delta(name, 2**18 // n, n, (4, 8), "head")),
    *_sweep("kda-length", _LENGTHS, lambda name, n: delta(name, 2**18 // n, n, (8, 8), "channel")),
    *_sweep("gdn-heads", (1, 2, 4, 8, 16, 32, 48, 64, 128), lambda name, n: delta(name, 1, 16384, (n, n), "head")),
    *_sweep("gdn-batch", tuple(range(1, 13)), lambda name, n: delta(name, n, 4096, (16, 32), "head", "layer")),
    *_sweep(
        "attn-size",
        (*range(32, 129, 8), *range(144, 257, 16)),
        lambda name, n: attention(name, 2, 4096, (16, 16), (n, n)),
    ),
    *_sweep("attn-length", (512, 2048, 8192, 32768, 65536), lambda name, n: attention(name, 2**16 // n, n, (4, 4))),
    *_sweep(
        "sparse-percent",
        (5, 10, 25, 50, 100),
        lambda name, n: attention(name, 1, 16384, (8, 8), density=n / 100, causal=False),
    ),
    *_sweep("scan-length", _LENGTHS, lambda name, n: _scan(name, torch.bfloat16, (2**18 // n, n, 512), 1, True)),
)

# On a CPU the small versions above are joined by the shapes on which PyTorch code is usually compared.
CPU_WORKLOADS = (
    Workload("gdn-cpu", torch.float32, lambda make, _: make.delta_rule(1, 2048, (16, 16), (128, 128))),
    Workload("kda-cpu", torch.float32, lambda make, _: make.delta_rule(1, 2048, (16, 16), (128, 128), gate="channel")),
    Workload(
        "attn-cpu", torch.float32, lambda make, _: make.attention(1, (2048, 2048), (16, 16), (128, 128), causal=True)
    ),
)


def least_bytes(case: Case, out: Tensor) -> tuple[int, int]:
    """For the forward, and for forward and backward: each input read and each result written once."""
    inputs = sum(x.nbytes for x in case.floats.values())
    return inputs + out.nbytes, 3 * inputs + 2 * out.nbytes


def least_flops(case: Case) -> tuple[float, float]:
    """Attention's products, with a backward counted as 2.5 forwards. The other operators are bound by memory."""
    if case.operator != "attention":
        return 0, 0
    (batch, length, heads, size), options = case["q"].shape, case.arguments
    lengths = (
        [length] * batch if case["cu_seqlens"] is None else [b - a for a, b in pairwise(case["cu_seqlens"].tolist())]
    )
    if (mask := options.get("block_mask")) is not None:
        pairs = batch * mask.blocks.sum().item() * mask.block_shape[0] * mask.block_shape[1]
    elif options["causal"]:
        pairs = sum(n * n - max(n - options.get("window", n), 0) ** 2 for n in lengths) / 2
    else:
        pairs = sum(n * n for n in lengths)
    flops = 2 * pairs * heads * (size + case["v"].shape[3])
    return flops, 3.5 * flops
