"""Running the Hopper kernels on a CPU: g++ compiles each against the ptx.cuh beside this file."""

import ctypes
import functools
import hashlib
import importlib
import platform
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from seqmix.runtime import backends
from seqmix.runtime.hopper import launch

_COMPILE = "g++ -std=c++17 -O1 -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-psabi -shared -fPIC"
_BUILT = Path(__file__).parent / "__pycache__"


@functools.cache
def _library(source):
    """Built once for all test processes."""
    files = source.headers() | {"ptx.cuh": (Path(__file__).parent / "ptx.cuh").read_bytes()}
    files["kernel.cpp"] = source.path.read_bytes()
    command = [*_COMPILE.split(), "-fvisibility-inlines-hidden", *(f"-D{macro}" for macro in source.macros)]
    path = _BUILT / f"{hashlib.sha256(repr((files, command, platform.node())).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        _BUILT.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            subprocess.run([*command, "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True)
            Path(folder, "kernel.so").replace(path)
    return ctypes.CDLL(str(path))


def _launch(kernel, blocks, tensors, pointers, *numbers):
    given, pack = launch.packing(tensors, pointers, numbers)
    arguments = pack([x.data_ptr() for x in given])
    finished = _library(kernel.source).run(blocks, arguments, ctypes.c_size_t(len(arguments)))
    assert finished, f"{kernel.name} deadlocked, used an empty tensor's map, or ended with work in flight"


def _tensor_map(index, address, sizes, strides):
    assert all(n % 16 == 0 for n in (address, *strides)), "the copy engine needs 16-byte alignment"
    return struct.pack("P7q", address, *sizes, *strides).ljust(128, b"\0")


def install():
    """Let the hopper back end serve CPU tensors."""
    unavailable = backends.unavailable
    backends.unavailable = lambda name, device: unavailable("triton" if name == "hopper" else name, device)
    launch.Kernel.launch, launch.tensor_map, launch._clear_word = _launch, _tensor_map, torch.Tensor.zero_
    for operator in ("attention", "delta"):
        importlib.import_module(f"seqmix.ops.{operator}.hopper").uncompilable = lambda *kernels: None
