"""The Triton kernels' tiles, fitted on an H100."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from seqmix.chunked.geometry import Geometry
from seqmix.chunked.problem import GateKind
from seqmix.runtime.hardware import Gpu
from seqmix.runtime.plans.symbols import arithmetic
from seqmix.runtime.triton.launch import ceil_div, power_of_two

_TILE_BYTES = 16384  # of a chunk's keys
_PREPARE_REGISTERS = 168  # so that three programs share a processor
_RESIDENT_WARPS = 8  # of a state pass, on a processor
# Finding the segments' transitions costs more than the state pass itself, so a split must make so many segments of so
# many chunks.
_LEAST_SEGMENTS, _LEAST_CHUNKS = 4, 8


@dataclass(frozen=True, kw_only=True)
class Products(Geometry):
    dtype: Any  # of the products' operands, and of scratch memory
    precision: str
    gate: str
    is_delta: bool
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True, kw_only=True)
class Prepare(Products):
    formula: str
    normalize: bool
    key_block: int
    registers: int | None


@dataclass(frozen=True, kw_only=True)
class StatePass(Products):
    value_block: int


@dataclass(frozen=True, kw_only=True)
class Gradients(Products):
    formula: str
    key_block: int
    value_block: int
    parts: int  # of the sums per token
    sums_group: bool = False  # the delta rule has no registers for that


class Configs(NamedTuple):
    prepare: Prepare
    state_pass: StatePass  # in both directions
    pairs: Gradients
    keys: Gradients


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """States outgrow float16, so float16 inputs are multiplied as TF32: the same digits, with float32's range."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


@functools.cache
def choose(
    gpu: Gpu, dtype: torch.dtype, precision: str, key_size: int, value_size: int, kind: GateKind, normalize: bool,
    is_delta: bool, grouped: bool,
) -> Configs:  # fmt: skip
    narrow, channel = operand_dtype(dtype) == torch.bfloat16, kind.gate == "channel"
    keys = power_of_two(key_size, 16)
    chunk = min(64 if narrow else 32, _TILE_BYTES // operand_dtype(dtype).itemsize // keys)
    # Chunks of 64 use Hopper's wgmma, where Triton 3.6 miscompiles some narrow tiles, and KDA's unaligned ones.
    if min(key_size, value_size) <= 32 or (channel and (key_size % 64 or value_size % 64)):
        chunk = min(chunk, 32)
    key_block, value_block = min(keys, 64 if narrow else 32), min(chunk, power_of_two(value_size, 16))
    values = ceil_div(value_size, value_block) * value_block
    shared = Geometry(key_size=key_size, value_size=value_size, keys=keys, values=values, chunk=chunk).sizes()
    shared |= {"dtype": tl.bfloat16 if narrow else tl.float32, "precision": precision, "gate": kind.gate}
    shared["is_delta"] = is_delta
    stages, tuned = 2 if narrow and gpu.roomy else 1, narrow and gpu.hopper and keys == 128

    whole_keys = narrow and not channel
    prepare = Prepare(
        **shared, formula=kind.formula, normalize=normalize, key_block=min(keys, 128) if whole_keys else key_block,
        registers=_PREPARE_REGISTERS if whole_keys and tuned else None,
    )  # fmt: skip
    # With tcgen05, every Triton may miscompile a pipelined loop that decays its accumulator and also multiplies by it
    # (triton#10993).
    state_pass = StatePass(**shared, value_block=value_block, stages=1 if gpu.has_tensor_memory else stages)
    if tuned and values % 128 == 0:
        state_pass = StatePass(**shared, value_block=128, warps=8, stages=2 if channel else 3)
    # A gate per channel needs the registers that narrower blocks free, but with one block of values they miscompile.
    gradient_block = min(keys, 32) if channel and (values > value_block or chunk < 64) else key_block
    parts = 1 + ceil_div(key_size, gradient_block)
    shared |= {"formula": kind.formula, "value_block": value_block, "parts": parts, "stages": stages}
    by_key = Gradients(**shared, key_block=gradient_block, sums_group=grouped and not is_delta and not channel)
    if values == value_block and not is_delta:  # a second stage would only keep other programs off the processor
        shared["stages"] = 1
    return Configs(prepare, state_pass, Gradients(**shared, key_block=key_block), by_key)


@arithmetic
def segment_length(gpu: Gpu, cfg: StatePass, sequences: int, tokens: int, heads: int) -> int:
    """The tokens per segment if splitting time would fill the GPU better, else 0."""
    warps = sequences * heads * (cfg.values // cfg.value_block) * cfg.warps
    filling = _RESIDENT_WARPS * gpu.processors // max(warps, 1)
    segments = min(filling, tokens // max(sequences, 1) // (_LEAST_CHUNKS * cfg.chunk))
    if segments < _LEAST_SEGMENTS or cfg.keys > 128 or not gpu.roomy:
        return 0
    return ceil_div(tokens, sequences * segments * cfg.chunk) * cfg.chunk
