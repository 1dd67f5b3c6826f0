"""The delta rule's tiles, fitted on an H100."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from seqmix.runtime.triton.hardware import Gpu
from seqmix.runtime.triton.launch import ceil_div, power_of_two


class Config(NamedTuple):
    key_size: int
    value_size: int
    keys: int  # the sizes as padded in scratch memory
    values: int
    chunk: int
    dtype: Any  # of the products' operands, and of scratch memory
    precision: str
    gate: str  # "none", "head" or "channel"
    formula: str  # of the log decay: "given", "softplus" or "bounded"
    normalize: bool
    key_block: int
    value_block: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    parts: int = 1  # of the backward's sums per token


class Plan(NamedTuple):
    prepare: Config
    sweep: Config
    reverse_sweep: Config
    stitch: Config
    pairs: Config
    gradients: Config
    finish_keys: Config
    edges: Config  # the Hopper back end's small kernels


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """States outgrow float16, so float16 inputs are multiplied as TF32: the same digits, with float32's range."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


@functools.cache
def choose(
    gpu: Gpu, dtype: torch.dtype, precision: str, key_size: int, value_size: int, gate: str, formula: str,
    normalize: bool,
) -> Plan:  # fmt: skip
    narrow = operand_dtype(dtype) == torch.bfloat16
    keys = power_of_two(key_size, 16)
    chunk = min(64, 8192 // keys) if narrow else min(32, 4096 // keys)  # a tile of keys is at most 16 KiB
    # Chunks of 64 use Hopper's wgmma, where Triton 3.6 miscompiles some narrow tiles, and KDA's unaligned ones.
    if min(key_size, value_size) <= 32 or (gate == "channel" and (key_size % 64 or value_size % 64)):
        chunk = min(chunk, 32)
    value_block = min(chunk, power_of_two(value_size, 16))
    values = ceil_div(value_size, value_block) * value_block
    base = Config(
        key_size, value_size, keys, values, chunk, tl.bfloat16 if narrow else tl.float32, precision, gate, formula,
        normalize, min(keys, 64 if narrow else 32), value_block,
    )  # fmt: skip
    stages = 2 if narrow and gpu.shared_bytes >= 160 * 1024 else 1
    channel, tuned = gate == "channel", narrow and gpu.hopper and keys == 128
    sweep = base._replace(stages=stages)
    if tuned and values % 128 == 0:
        sweep = base._replace(value_block=128, warps=8, stages=2 if channel else 3)
    # A gate per channel needs the registers that narrower blocks free, but with one block of values they miscompile.
    narrower = channel and (values > value_block or chunk < 64)
    gradients = base._replace(key_block=min(keys, 32) if narrower else base.key_block, stages=stages)
    parts = 1 + ceil_div(key_size, gradients.key_block)
    return Plan(
        prepare=base
        if channel or not narrow
        else base._replace(key_block=min(keys, 128), registers=168 if tuned else None),
        sweep=sweep,
        reverse_sweep=sweep,
        stitch=base._replace(value_block=16, precision="tf32x3" if gpu.vendor == "cuda" else "ieee", warps=8),
        pairs=base._replace(stages=stages, parts=parts),
        gradients=gradients._replace(parts=parts),
        finish_keys=base._replace(chunk=2048 // keys),
        edges=base._replace(warps=1),
    )


def segment_length(gpu: Gpu, cfg: Config, sequences: int, tokens: int, heads: int) -> int:
    """The tokens per segment if splitting time would fill the GPU better, else 0.

    Finding the segments' maps costs more than the sweep itself, so a split must at least quadruple the programs.
    """
    warps = sequences * heads * (cfg.values // cfg.value_block) * cfg.warps  # of which a processor holds eight
    pieces = min(8 * gpu.processors // max(warps, 1), tokens // max(sequences, 1) // (8 * cfg.chunk))
    if pieces < 4 or cfg.keys > 128 or gpu.shared_bytes < 160 * 1024:
        return 0
    return ceil_div(tokens, sequences * pieces * cfg.chunk) * cfg.chunk
