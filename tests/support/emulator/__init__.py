"""Running the Hopper kernels on a CPU: g++ compiles each against the ptx.cuh and machine.cpp beside this file."""

import ctypes
import functools
import hashlib
import platform
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from seqmix.runtime import backends
from seqmix.runtime.hopper import compiler, driver, launch

_COMPILE = "g++ -std=c++17 -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE -Wno-psabi -fPIC -fvisibility=hidden"
_HERE = Path(__file__).parent
_BUILT = _HERE / "__pycache__"


def _built(files, *arguments):
    """The path of what g++ makes of `files` and the emulator's own. It is built once for all test processes."""
    files = files | {name: (_HERE / name).read_bytes() for name in ("ptx.cuh", "machine.h", "machine.cpp")}
    command = [*_COMPILE.split(), *arguments, "-o", "built"]
    path = _BUILT / hashlib.sha256(repr((files, command, platform.node())).encode()).hexdigest()[:24]
    if not path.exists():
        _BUILT.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "built").replace(path)
    return str(path)


@functools.cache
def _library(source):
    headers = source.headers()
    machine = _built({"types.cuh": headers["types.cuh"], "arguments.cuh": b""}, "-O2", "-c", "machine.cpp")
    files, macros = headers | {"kernel.cpp": source.path.read_bytes()}, (f"-D{macro}" for macro in source.macros)
    return ctypes.CDLL(_built(files, "-O1", "-shared", *macros, "kernel.cpp", machine))


def shared_bytes(sources):
    """`sizeof(Shared)` of many variants at once. Each is declared in a namespace of its own, and none is compiled."""
    files, parts = {}, ['#include "machine.h"']
    for number, source in enumerate(sources):
        text = source.path.read_text()
        declarations = text[: text.index("\n};", text.index("struct Shared {")) + 3]
        if not files:
            files = source.headers()
            parts += ['#include "clearing_loader.cuh"', '#include "mailbox.cuh"']
        headers = [path for folder in (source.path.parent, *source.include) for path in folder.glob("*.cuh")]
        own = {path.name: path.read_text().replace("#pragma once", "") for path in headers}
        while found := re.search(r'#include "(.*)"', declarations):
            declarations = declarations.replace(found[0], own.pop(found[1], ""), 1)
        defined = [macro.replace("=", " ") for macro in source.macros]
        fields = [line.removeprefix("#define ") for line in source.arguments.splitlines()]
        for macro in defined + fields:
            parts.append(f"#undef {macro.split()[0]}\n#define {macro}")
        parts.append(f"namespace variant{number} {{\n{declarations}\n}}")
    sizes = ", ".join(f"sizeof(variant{number}::Shared)" for number in range(len(sources)))
    parts.append(f'extern "C" {{ __attribute__((visibility("default"))) long sizes[] = {{{sizes}}}; }}')
    library = ctypes.CDLL(_built(files | {"sizes.cpp": "\n".join(parts).encode()}, "-shared", "sizes.cpp"))
    return list((ctypes.c_long * len(sources)).in_dll(library, "sizes"))


def _load(kernel, index):
    def start(blocks, stream, argument):
        failure = _library(kernel.source).launch
        failure.restype = ctypes.c_char_p
        if reason := failure(blocks, argument):
            raise AssertionError(f"{kernel.name} {reason.decode()}")

    return start


def _tensor_map(index, address, sizes, strides, rows, is_float16):
    assert all(n % 16 == 0 for n in (address, *strides)), "TMA needs 16-byte alignment"
    return struct.pack("P9q", address, *sizes, *strides, rows, is_float16).ljust(128, b"\0")


def install():
    """Let the hopper back end serve CPU tensors."""
    unavailable = backends.unavailable
    backends.unavailable = lambda name, device: unavailable("triton" if name == "hopper" else name, device)
    launch.Kernel.load, driver.tensor_map = _load, _tensor_map
    launch.Kernel.start_compiling = lambda kernel: None
    compiler.unavailable = lambda: None
