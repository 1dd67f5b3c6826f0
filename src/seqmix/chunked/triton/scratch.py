"""The layout of the scratch memory that the Triton kernels share.

Scratch memory has one entry per chunk id and value head, padded with zeros to whole tiles:

    squares     [2, C, C]       the scores P, and the inverse T = (I + L)^-1 (in float16 beside bfloat16)
    columns     [6 C + K]       per token, the six float32 factors named below; then the chunk's decay e^(G_C)
    operands    [3, C, K]       with a gate per channel only: q e^G, k e^(G_C - G) and k e^G
    states      [V, K]          the state that enters the chunk, transposed
    errors      [V, C]          E, transposed

Linear attention has no T, k e^G or E.

Raw q and k stay the products' operands. Norms, scale, beta and a per-head decay multiply the results instead.
"""

import triton
import triton.language as tl

from seqmix.chunked.shared_triton.tiles import narrow, product

SCORES, INVERSE = tl.constexpr(0), tl.constexpr(1)
# The factors of a query and a key that read the entering state (IN), and of a key that writes to the leaving one.
QUERY_IN, KEY_OUT, KEY_IN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
KEY_OUT_PER_BETA, QUERY_NORM, KEY_NORM, DECAY = (tl.constexpr(n) for n in range(3, 7))


@triton.jit
def square_at(squares: tl.tensor, entry: tl.tensor, which: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    if which == INVERSE and cfg.dtype == tl.bfloat16:
        squares = squares.to(tl.pointer_type(tl.float16))
    i = tl.arange(0, cfg.chunk)
    return (
        squares + (entry * (1 + cfg.is_delta) + which) * (cfg.chunk * cfg.chunk) + (i[:, None] * cfg.chunk + i[None, :])
    )


@triton.jit
def solve(x: tl.tensor, inverse: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """x times the inverse. When keys repeat, an inverse rounded to bfloat16 would cause most of the error, so it is
    float16, and each row of x is scaled into that range."""
    if cfg.dtype == tl.bfloat16:
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None] * 2**-14
        solved = tl.dot((x * (1 / scale)).to(tl.float16), inverse) * scale
    else:
        solved = product(narrow(x, cfg), inverse, cfg)
    return solved


@triton.jit
def column_start(columns: tl.tensor, entry: tl.tensor, which: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    return columns + entry * (DECAY * cfg.chunk + cfg.keys) + which * cfg.chunk


@triton.jit
def column_at(columns: tl.tensor, entry: tl.tensor, which: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    return column_start(columns, entry, which, cfg) + tl.arange(0, cfg.chunk)


@triton.jit
def operand_at(
    operands: tl.tensor, entry: tl.tensor, which: tl.constexpr, keys: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, cfg.chunk)[:, None] * cfg.keys + keys[None, :]
    return operands + (entry * (2 + cfg.is_delta) + which) * (cfg.chunk * cfg.keys) + within


@triton.jit
def state_at(states: tl.tensor, entry: tl.tensor, values: tl.tensor, keys: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return states + entry * (cfg.values * cfg.keys) + (values[:, None] * cfg.keys + keys[None, :])


@triton.jit
def v_new_at(v_new: tl.tensor, entry: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return v_new + entry * (cfg.values * cfg.chunk) + (values[:, None] * cfg.chunk + tl.arange(0, cfg.chunk)[None, :])
