"""The CUDA driver, through ctypes, which costs the host a microsecond or two a call."""

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

# The driver's enumerations.
_FLOAT16, _BFLOAT16, _NO_INTERLEAVE, _SWIZZLE_128, _L2_FETCHES_128, _FILL_WITH_ZEROS = 6, 9, 0, 3, 2, 0
_MAX_DYNAMIC_SHARED = 8

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_MapRoom = ctypes.c_char * (_MAP_BYTES + _MAP_ALIGNMENT)
_pack_sizes, _pack_strides = struct.Struct("4Q").pack, struct.Struct("3Q").pack
_pack_launch = struct.Struct("7I2PI4x").pack  # a CUlaunchConfig, which ends with its attributes and their number
_pack_box, _EVERY_ELEMENT = struct.Struct("4I").pack, struct.pack("4I", 1, 1, 1, 1)


def load(index: int, code: bytes, name: str, threads: int, shared_bytes: int) -> Callable[[int, int, bytes], None]:
    """A function of (blocks, stream, argument) that launches a kernel. Device `index` must be current then."""
    # Unlike a module's function, a library's kernel belongs to no context, and so also runs in a green one.
    library, function, device = c_void_p(), c_void_p(), c_int()
    _call("cuLibraryLoadData", byref(library), code, None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", byref(function), library, name.encode())
    _call("cuDeviceGet", byref(device), index)
    _call("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED, shared_bytes, function, device)
    start = _library().cuLaunchKernelEx  # which has the fewest arguments for ctypes to convert

    def launch(blocks: int, stream: int, argument: bytes) -> None:
        config = _pack_launch(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, 0, 0)
        given = config, function, byref(c_char_p(argument)), None
        if start(*given):
            _with_context(index, "cuLaunchKernelEx", *given)

    return launch


def tensor_map(
    index: int, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], rows: int, is_float16: bool
) -> bytes:
    """For TMA, to move `rows` tokens by 64 channels. Sizes and strides in bytes start with the innermost axis."""
    room = _MapRoom()
    skipped = -ctypes.addressof(room) % _MAP_ALIGNMENT
    given = (
        byref(room, skipped), _FLOAT16 if is_float16 else _BFLOAT16, 4, c_void_p(address), _pack_sizes(*sizes),
        _pack_strides(*strides), _pack_box(64, 1, rows, 1), _EVERY_ELEMENT, _NO_INTERLEAVE, _SWIZZLE_128,
        _L2_FETCHES_128, _FILL_WITH_ZEROS,
    )  # fmt: skip
    if _library().cuTensorMapEncodeTiled(*given):
        _with_context(index, "cuTensorMapEncodeTiled", *given)
    return room.raw[skipped : skipped + _MAP_BYTES]


def in_other_context(index: int) -> bool:
    """Whether this thread has made a context current that is not the device's primary one, such as a green context."""
    return _current_context() not in (None, _context(index).value)


def _current_context() -> int | None:
    _library().cuCtxGetCurrent(byref(current := c_void_p()))
    return current.value


def _with_context(index: int, function: str, *arguments: Any) -> None:
    """Repeat a call that failed. A thread that has not yet used the GPU has no context, and gets the primary one.

    Any other context stays: its default stream is not ordered with the primary context's.
    """
    if _current_context() is None:
        _call("cuCtxSetCurrent", _context(index))
    _call(function, *arguments)


@functools.cache
def _context(index: int) -> c_void_p:
    """The device's primary context, which PyTorch uses too."""
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"{function} failed with CUDA error {status}: {(message.value or b'').decode()}")
