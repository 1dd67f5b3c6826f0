"""Launching CUDA kernels through the driver. ctypes costs the host a few microseconds a call.

A kernel takes one structure: its `Tensor`s of pipeline.cuh, then pointers, then 32-bit integers and floats.
A source holds one kernel, declared with `KERNEL`, which also records what its launch needs.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import backends, checks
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
        _driver("cuCtxPushCurrent_v2", _context(index))  # a thread of autograd's may have no context yet
        try:
            function = self._functions.get(index) or self._load(index)
            arguments = pack_arguments(tensors, pointers, numbers).ljust(function.argument_bytes, b"\0")
            stream = c_void_p(torch._C._cuda_getCurrentRawStream(index))
            shape = blocks, 1, 1, function.threads, 1, 1, function.shared_bytes
            _driver("cuLaunchKernel", function.handle, *shape, stream, byref(ctypes.c_char_p(arguments)), None)
        finally:
            _driver("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _load(self, index: int) -> _Function:
        with _loading:
            module, handle = c_void_p(), c_void_p()
            _driver("cuModuleLoadData", byref(module), self.code)
            _driver("cuModuleGetFunction", byref(handle), module, self.name.encode())
            function = _Function(handle, *needs(self.code))
            _driver("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, function.shared_bytes)
            return self._functions.setdefault(index, function)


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


def pack_arguments(
    tensors: Sequence[Tensor | None], pointers: Sequence[Tensor | None], numbers: Sequence[float]
) -> bytes:
    parts = [
        bytes(_TENSOR_BYTES) if x is None or not x.data_ptr() else _describe(x.data_ptr(), x.shape, x.stride())
        for x in tensors
    ]
    layout = "P" * len(pointers) + "".join(["f" if isinstance(n, float) else "i" for n in numbers])
    return b"".join([*parts, struct.pack(layout, *[0 if x is None else x.data_ptr() for x in pointers], *numbers)])


@functools.lru_cache(maxsize=4096)
def _describe(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    """A `Tensor` of pipeline.cuh. It depends on nothing but these numbers, so it stays right when memory is reused."""
    byte_strides = [2 * stride for stride in strides[:3]]
    described = tensor_map(address, shape[::-1], byte_strides[::-1]) + struct.pack("P3q", address, *byte_strides)
    return described.ljust(_TENSOR_BYTES, b"\0")


def tensor_map(address: int, sizes: Sequence[int], strides: Sequence[int]) -> bytes:
    """For boxes of 64 tokens by 64 channels. Sizes and strides start with the innermost."""
    room = ctypes.create_string_buffer(128 + 64)
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    _driver(
        "cuTensorMapEncodeTiled", c_void_p(aligned), _BFLOAT16, 4, c_void_p(address), (c_uint64 * 4)(*sizes),
        (c_uint64 * 3)(*strides), (c_uint32 * 4)(64, 1, 64, 1), (c_uint32 * 4)(1, 1, 1, 1), 0, _SWIZZLE_128,
        _L2_FETCHES_128, 0,
    )  # fmt: skip
    return ctypes.string_at(aligned, 128)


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
