"""Running the Hopper kernels on a CPU: g++ compiles each against the ptx.cuh beside this file."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path

from seqmix.ops.delta import hopper
from seqmix.runtime import backends
from seqmix.runtime.hopper import launch


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = source.headers() | {"ptx.cuh": (Path(__file__).parent / "ptx.cuh").read_bytes()}
        for file, content in (files | {"kernel.cpp": source.path.read_bytes()}).items():
            (folder / file).write_bytes(content)
        flags = [
            "-std=c++17",
            "-O2",
            "-march=native",
            "-fno-strict-aliasing",
            "-Wno-psabi",
            "-fvisibility-inlines-hidden",
        ]
        command = [
            "g++",
            *flags,
            "-shared",
            "-fPIC",
            *(f"-D{macro}" for macro in source.macros),
            "kernel.cpp",
            "-o",
            "kernel.so",
        ]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "kernel.so"))


def _launch(kernel, blocks, tensors, pointers, *numbers):
    arguments = launch.pack_arguments(tensors, pointers, numbers)
    finished = _library(kernel.source).run(blocks, arguments, ctypes.c_size_t(len(arguments)))
    assert finished, f"{kernel.name} deadlocked, or ended with work in flight"


def _tensor_map(address, sizes, strides):
    assert all(n % 16 == 0 for n in (address, *strides)), "the copy engine needs 16-byte alignment"
    return struct.pack("P7q", address, *sizes, *strides).ljust(128, b"\0")


def install():
    """Let the hopper back end serve CPU tensors."""
    unavailable = backends.unavailable
    backends.unavailable = lambda name, device: unavailable("triton" if name == "hopper" else name, device)
    launch.Kernel.launch, launch.tensor_map, hopper.uncompilable = _launch, _tensor_map, lambda *kernels: None
