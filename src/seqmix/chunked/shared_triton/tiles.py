"""Products, and the addresses of a chunk's tiles."""

import triton
import triton.language as tl

from seqmix.runtime.triton.sequences import locate, span


@triton.jit
def narrow(x: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Round to a product's operand. Tensor cores would truncate to TF32, which biases long sums."""
    x = x.to(cfg.dtype)
    if cfg.dtype == tl.float32 and cfg.precision == "tf32":
        rounded = (x.to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x


@triton.jit
def product(a: tl.tensor, b: tl.tensor, cfg: tl.constexpr, add: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(cfg.dtype), b.to(cfg.dtype), add, input_precision=cfg.precision)


@triton.jit
def find_chunk(layout: tl.tuple, tile_id: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """A chunk's batch index, its first token, and how many tokens its sequence has from there on."""
    sequence, number = locate(layout, tile_id, cfg.chunk)
    batch, start, length = span(layout, sequence)
    return batch, start + number * cfg.chunk, length - number * cfg.chunk


@triton.jit
def corner(x: tl.tensor, strides: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x + batch * strides[0] + tl.cast(token, tl.int64) * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def load_rows(
    first: tl.tensor, stride: tl.tensor, count: tl.tensor, channels: tl.tensor, size: tl.constexpr, cfg: tl.constexpr
) -> tl.tensor:
    """A tile [C, channels] of a tensor whose rows have `size` channels, zero from row `count` on."""
    row = tl.arange(0, cfg.chunk)[:, None]
    mask = row < count
    if size % 64 != 0 or size & size - 1 != 0:
        mask &= channels[None, :] < size
    return tl.load(first + (row * stride + channels[None, :]), mask, other=0.0)


@triton.jit
def store_rows(
    first: tl.tensor, stride: tl.tensor, count: tl.tensor, channels: tl.tensor, size: tl.constexpr, x: tl.tensor,
    cfg: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, cfg.chunk)[:, None]
    tl.store(first + (row * stride + channels[None, :]), x, (row < count) & (channels[None, :] < size))
