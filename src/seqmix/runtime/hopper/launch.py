"""CUDA kernels as plans launch them.

A source holds one kernel, declared with `KERNEL`, which also records what its launch needs. The kernel takes one
structure, `Arguments`, whose fields a `Struct` lists.
"""

import functools
import operator
import struct
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch

from seqmix.runtime.hopper import compiler, driver
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, CompileError, Launch, Plan
from seqmix.runtime.plans.symbols import code_of
from seqmix.runtime.plans.writer import Writer
from seqmix.runtime.workers import CompilePool

FORMATS = {torch.bfloat16: "BF16", torch.float16: "FP16"}  # as types.cuh names them
NUMBER_DTYPES = torch.bfloat16, torch.float16, torch.float32  # in the order of `Format`
TMA_ALIGNMENT = 16  # bytes, of a tensor's address and of each stride but the last
# Arrays whose dtypes are known only at run time, as arrays.cuh declares them. `data` is null if there is none.
INTEGERS = Struct("Integers", data="const void*", wide="int")  # int64, and else int32
NUMBERS = Struct("Numbers", data="void*", format="enum Format")
_ELEMENT_BYTES = 2
_pack_place = struct.Struct("P3qi").pack


class InRows(NamedTuple):
    """The value of a `Tensor` of which TMA moves so many tokens at a time. A bare buffer moves 64."""

    x: Array | None
    rows: int


class Kernel:
    """The kernel `name` in the file at `path`, loaded on each device at first use."""

    def __init__(
        self, name: str, path: Path, arguments: Struct, macros: dict[str, Any], include: tuple[Path, ...] = ()
    ) -> None:
        self.name, self.arguments = name, arguments
        defined = tuple(f"{macro}={int(x) if isinstance(x, bool) else x}" for macro, x in macros.items())
        self.source = compiler.Source(path, defined, arguments.header(), include)
        self._pack = struct.Struct(arguments.format()).pack
        self._compiling: Future[bytes] | None = None
        self._loaded: dict[int, Callable[[int, int, bytes], None]] = {}

    def start_compiling(self) -> Future[bytes]:
        if self._compiling is None:
            pool = CompilePool(1)
            self._compiling = pool.submit(self._compile)
            pool.shutdown(wait=False)
        return self._compiling

    def _compile(self) -> bytes:
        try:
            return compiler.cubin(self.source)
        except CompileError as error:
            compiler.failures.append(str(error))
            raise

    def load(self, index: int) -> Callable[[int, int, bytes], None]:
        if index not in self._loaded:
            shared_bytes, threads = needs(code := self.start_compiling().result())
            self._loaded[index] = driver.load(index, code, self.name, threads, shared_bytes)
        return self._loaded[index]

    def bind(self, arguments: Arguments) -> Arguments:
        return self.arguments.bind(arguments)

    def statement(self, launch: Launch, writer: Writer) -> str:
        given = []
        for leaf in self.arguments.leaves:
            x: Any = functools.reduce(operator.getitem, leaf.path, launch.arguments)
            if leaf.kind == "Tensor":
                given.append(_tensor_code(x if isinstance(x, InRows) else InRows(x, 64), writer))
            else:
                given.append(writer.address(x) if leaf.kind == "*" else code_of(x))
        start, pack = (
            writer.scope.refer(self.name, self.load(writer.device.index)),
            writer.scope.refer("pack", self._pack),
        )
        return f"{start}({code_of(launch.programs)}, {writer.stream()}, {pack}({', '.join(given)}))"


def needs(code: bytes) -> tuple[int, ...]:
    """A kernel's shared memory and threads, which `KERNEL` puts in its machine code."""
    return struct.unpack_from("2I", code, code.index(b"seqmix needs") + 16)


def integers(plan: Plan, x: Array | None) -> Arguments:
    """The value of INTEGERS."""
    return {"data": plan.dense(x), "wide": x is not None and x.dtype == torch.int64}


def numbers(plan: Plan, x: Array | None) -> Arguments:
    """The value of NUMBERS, for a contiguous copy if need be."""
    dtype = x.dtype if x is not None and x.dtype in NUMBER_DTYPES else torch.float32
    return {"data": plan.dense(x, dtype), "format": NUMBER_DTYPES.index(dtype)}


def suits_tma(x: Array) -> bool:
    """Whether TMA can read `x` [batch, time, heads, channels] in place."""
    *strides, channel = x.stride()
    if channel != 1 or not all(stride > 0 for stride in strides):
        return False
    return (x.data_ptr() | (strides[0] | strides[1] | strides[2]) * x.element_size()) % TMA_ALIGNMENT == 0


def for_tma(plan: Plan, x: Array) -> Array:
    return x if suits_tma(x) else plan.copy(x)


def _tensor_code(value: InRows, writer: Writer) -> str:
    x, rows = value
    assert not isinstance(x, torch.Tensor), "a plan holds buffers"
    if x is None or not all(size > 0 for size in x.shape):
        return 'b""'  # which packs as zeros
    given = ", ".join(code_of(n) for n in (*x.shape, *x.strides[:3], rows, x.dtype == torch.float16))
    return f"{writer.scope.refer('describe', _describe)}({writer.device.index}, {writer.address(x)}, {given})"


@functools.lru_cache(maxsize=4096)
def _describe(
    index: int, address: int, batch: int, tokens: int, heads: int, channels: int, batch_stride: int, token_stride: int,
    head_stride: int, rows: int, is_float16: bool,
) -> bytes:  # fmt: skip
    """A `Tensor` of pipeline.cuh. It depends on nothing but these numbers, so it stays right when memory is reused."""
    strides = _ELEMENT_BYTES * batch_stride, _ELEMENT_BYTES * token_stride, _ELEMENT_BYTES * head_stride
    described = driver.tensor_map(index, address, (channels, heads, tokens, batch), strides[::-1], rows, is_float16)
    return described + _pack_place(address, *strides, channels)
