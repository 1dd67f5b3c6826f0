"""Launching CUDA kernels through the driver. ctypes costs the host a few microseconds a call.

A kernel takes one structure: its `Tensor`s of pipeline.cuh, then pointers, then 32-bit integers and floats.
A source holds one kernel, declared with `KERNEL`, which also records what its launch needs.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import backends, checks, replay
from seqmix.runtime.hopper import compiler

FORMATS = {torch.bfloat16: "BF16", torch.float16: "FP16"}  # as types.cuh names them
_TENSOR_BYTES = 192
_BFLOAT16, _SWIZZLE_128, _L2_FETCHES_128, _MAX_DYNAMIC_SHARED = 9, 3, 2, 8  # the driver's enumerations
_loading = threading.Lock()


class _Function(NamedTuple):
    handle: c_void_p
    shared_bytes: int
    threads: int
    argument_bytes: int


class Kernel:
    """The kernel `name` in a source file, loaded on each device at first use."""

    def __init__(self, name: str, source: compiler.Source) -> None:
        self.name, self.source = name, source
        self._functions: dict[int, _Function] = {}

    @functools.cached_property
    def code(self) -> bytes:
        return compiler.cubin(self.source)

    def launch(
        self, blocks: int, tensors: Sequence[Tensor | None], pointers: Sequence[Tensor | None], *numbers: float
    ) -> None:
        """Run on the current stream of the device of the first tensor."""
        if not 0 < blocks <= checks.MAX_PROGRAMS:
            return checks.check_programs(blocks)
        index = next(x for x in tensors if x is not None).get_device()
        function = self._functions.get(index) or self._load(index)
        given, pack = packing(tensors, pointers, numbers)
        shape = blocks, 1, 1, function.threads, 1, 1, function.shared_bytes

        def launch(addresses: list[int]) -> None:
            arguments = ctypes.c_char_p(pack(addresses).ljust(function.argument_bytes, b"\0"))
            _on_device(index, "cuLaunchKernel", function.handle, *shape, _stream(index), byref(arguments), None)

        replay.start(launch, given)

    def _load(self, index: int) -> _Function:
        with _loading:
            module, handle = c_void_p(), c_void_p()
            _on_device(index, "cuModuleLoadData", byref(module), self.code)
            _on_device(index, "cuModuleGetFunction", byref(handle), module, self.name.encode())
            function = _Function(handle, *needs(self.code))
            _on_device(index, "cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, function.shared_bytes)
            return self._functions.setdefault(index, function)


def new_counter(like: Tensor) -> Tensor:
    """One 32-bit zero. The driver clears it for a fraction of the host time that PyTorch takes."""
    counter = like.new_empty(1, dtype=torch.int32)
    _clear_word(counter)
    return counter


def _clear_word(x: Tensor) -> None:
    index = x.get_device()
    replay.start(lambda at: _on_device(index, "cuMemsetD32Async", c_uint64(at[0]), 0, c_uint64(1), _stream(index)), [x])


def needs(code: bytes) -> tuple[int, ...]:
    """A kernel's shared memory, threads and size of arguments, which `KERNEL` puts in its machine code."""
    return struct.unpack_from("3I", code, code.index(b"seqmix needs") + 16)


@functools.cache
def uncompilable(*kernels: Kernel) -> str | None:
    """Compile kernels side by side. If that fails, warn once and give the reason."""
    try:
        with ThreadPoolExecutor(len(kernels)) as pool:
            for kernel, code in zip(kernels, pool.map(compiler.cubin, [kernel.source for kernel in kernels])):
                kernel.code = code
    except compiler.CompileError as error:
        backends.warn_once("seqmix", f"using Triton instead of the faster hopper back end: {error}")
        return str(error)
    return None


def copyable(x: Tensor) -> Tensor:
    """`x` [batch, time, heads, channels] itself if the copy engine can read it in place, and otherwise a copy."""
    batch, token, head, channel = x.stride()
    if channel == 1 and (x.data_ptr() // 2 | batch | token | head) % 8 == 0 and batch and token and head:
        return x
    return x.new_empty(x.shape).copy_(x)


def packing(
    tensors: Sequence[Tensor | None], pointers: Sequence[Tensor | None], numbers: Sequence[float]
) -> tuple[list[Tensor], Callable[[list[int]], bytes]]:
    """The tensors that are there, and a function from their addresses to the kernel's argument."""
    given: list[Tensor] = []
    layout = ""  # for `struct`, in which "x" is a zero byte
    for x in tensors:
        if x is None or not x.data_ptr():
            layout += f"{_TENSOR_BYTES}x"
        else:
            layout += f"{_TENSOR_BYTES}s"
            given.append(x)
    geometry = [(x.shape, x.stride(), x.get_device()) for x in given]
    given += [x for x in pointers if x is not None]
    layout += "".join(["8x" if x is None else "P" for x in pointers])
    layout += "".join(["f" if isinstance(n, float) else "i" for n in numbers])

    def pack(addresses: list[int]) -> bytes:
        described = [_describe(address, *sizes) for address, sizes in zip(addresses, geometry)]
        return struct.pack(layout, *described, *addresses[len(geometry) :], *numbers)

    return given, pack


@functools.lru_cache(maxsize=4096)
def _describe(address: int, shape: tuple[int, ...], strides: tuple[int, ...], index: int) -> bytes:
    """A `Tensor` of pipeline.cuh. It depends on nothing but these numbers, so it stays right when memory is reused."""
    byte_strides = [2 * stride for stride in strides[:3]]
    return tensor_map(index, address, shape[::-1], byte_strides[::-1]) + struct.pack("P3q", address, *byte_strides)


def tensor_map(index: int, address: int, sizes: Sequence[int], strides: Sequence[int]) -> bytes:
    """For boxes of 64 tokens by 64 channels. Sizes and strides start with the innermost."""
    room = ctypes.create_string_buffer(128 + 64)
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    _on_device(
        index, "cuTensorMapEncodeTiled", c_void_p(aligned), _BFLOAT16, 4, c_void_p(address), (c_uint64 * 4)(*sizes),
        (c_uint64 * 3)(*strides), (c_uint32 * 4)(64, 1, 64, 1), (c_uint32 * 4)(1, 1, 1, 1), 0, _SWIZZLE_128,
        _L2_FETCHES_128, 0,
    )  # fmt: skip
    return ctypes.string_at(aligned, 128)


def _stream(index: int) -> c_void_p:
    return c_void_p(torch._C._cuda_getCurrentRawStream(index))


def _on_device(index: int, function: str, *arguments: Any) -> None:
    """Call the driver in a device's context, which may not be the current one. A thread of autograd's may have none."""
    current, context = c_void_p(), _context(index)
    _driver("cuCtxGetCurrent", byref(current))
    if current.value == context.value:
        return _driver(function, *arguments)
    _driver("cuCtxPushCurrent_v2", context)
    try:
        _driver(function, *arguments)
    finally:
        _driver("cuCtxPopCurrent_v2", byref(current))


@functools.cache
def _context(index: int) -> c_void_p:
    """The device's primary context, which PyTorch uses too."""
    device, context = c_int(), c_void_p()
    _driver("cuDeviceGet", byref(device), index)
    _driver("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        message = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"{function} failed with CUDA error {status}: {(message.value or b'').decode()}")
