"""The benchmark's workloads."""

from collections.abc import Callable

import torch

from seqmix.bench.inputs import (
    PACKED_LENGTHS,
    SFT_LENGTHS,
    Workload,
    as_ranges,
    attention,
    cached,
    delta,
    delta_step,
    linear,
    mamba,
    mixed,
    on_pool,
    scan,
)
from seqmix.verify.steps import as_step

WORKLOADS: tuple[Workload, ...] = (
    delta("gdn-layer", 8, 4096, (16, 32), "head", "layer"),
    delta("gdn-train", 8, 4096, (16, 32), "head"),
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
    delta("gdn-wide", 4, 4096, (6, 6), "head", "layer", (256, 512)),
    delta("delta-train", 8, 4096, (16, 16), None),
    delta("kda-layer", 8, 4096, (32, 32), "channel", "raw"),
    delta("kda-train", 8, 4096, (32, 32), "channel"),
    delta("kda-bounded", 8, 4096, (32, 32), "channel", "bounded"),
    delta("kda-8k", 1, 8192, (32, 32), "channel", "raw"),
    delta("kda-long", 1, 32768, (32, 32), "channel"),
    mamba("ssd-nemotron", 8, 4096, (8, 64)),
    mamba("ssd-granite", 8, 4096, (1, 48)),
    mamba("ssd-8k", 1, 8192, (8, 64)),
    linear("lightning", 32, "head"),
    linear("gla", 16, "channel"),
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
    scan("scan-wide", torch.float32, (8, 1536, 4096), 2),
    scan("scan-long", torch.float32, (1, 64, 1048576), 2),
    scan("scan-short", torch.float32, (2048, 128, 256), 2),
    scan("scan-channels-last", torch.bfloat16, (8, 4096, 2560), 1, log_gates=True),
    scan("scan-narrow", torch.bfloat16, (1, 262144, 512), 1, log_gates=True),
    Workload("conv-train", torch.bfloat16, lambda make, shrink: make.causal_conv((1, 32768 // shrink, 8192 // shrink))),
    Workload(
        "norm-train",
        torch.bfloat16,
        lambda make, shrink: make.gated_rms_norm((1, 32768 // shrink, 64 // min(shrink, 32), 128)),
    ),
)

_NAMED = {workload.name: workload for workload in WORKLOADS}
# The same work as a workload above, asked for in another way.
WORKLOADS += (
    attention("attn-deterministic", 4, 4096, (16, 16), deterministic=True),
    *(as_ranges(f"ranges-{mask}", _NAMED[f"attn-{mask}"]) for mask in ("causal", "window", "packed", "short", "sft")),
)

DECODING_WORKLOADS = (
    on_pool("gdn-prefill", _NAMED["gdn-layer"]),
    on_pool("ssd-prefill", _NAMED["ssd-nemotron"]),
    on_pool("conv-prefill", _NAMED["conv-train"]),
    delta_step("gdn-decode-1", 1),
    delta_step("gdn-decode-16", 16),
    delta_step("gdn-decode-128", 128),
    delta_step("gdn-decode-128-bf16", 128, torch.bfloat16),
    Workload(
        "conv-decode-128", torch.bfloat16, lambda make, n: make.causal_conv((128 // n, 1, 8192), state=True), as_step
    ),
    cached("attn-decode-64", 64, 1, 8192, page_size=None),
    cached("attn-decode-long", 1, 1, 131072, page_size=None),
    cached("paged-decode", 64, 1, 8192),
    cached("paged-decode-fp8", 64, 1, 8192, dtype=torch.float8_e4m3fn),
    cached("paged-decode-d256", 64, 1, 8192, (16, 2), 256),
    cached("paged-decode-small", 8, 1, 2048),
    cached("paged-verify", 32, 8, 8192),
    cached("paged-prefill", 2, 2048, 16384, page_size=256),
    mixed("mixed-batch", 2, 32),
    mixed("mixed-prefills", 2, 0),
    mixed("mixed-decodes", 0, 32),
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
    *_sweep("scan-length", _LENGTHS, lambda name, n: scan(name, torch.bfloat16, (2**18 // n, n, 512), 1, True)),
)

# On a CPU the small versions above are joined by the shapes on which PyTorch code is usually compared.
CPU_WORKLOADS = (
    Workload("gdn-cpu", torch.float32, lambda make, _: make.delta_rule(1, 2048, (16, 16), (128, 128))),
    Workload("kda-cpu", torch.float32, lambda make, _: make.delta_rule(1, 2048, (16, 16), (128, 128), gate="channel")),
    Workload(
        "attn-cpu", torch.float32, lambda make, _: make.attention(1, (2048, 2048), (16, 16), (128, 128), causal=True)
    ),
)
