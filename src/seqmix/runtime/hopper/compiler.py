"""Compiling CUDA C++ for sm_90a with NVRTC, through a cache on disk. It needs no GPU, nvcc or toolkit header."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from seqmix.runtime.plans.plan import CompileError

INCLUDE = Path(__file__).parent / "include"
_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")
_DIGEST_BYTES = 32
_OLDEST_VERSION = [12, 0]  # with sm_90a
failures: list[str] = []  # of the kernels that this process has tried to compile


class Source(NamedTuple):
    """A .cu file, and its macros as "NAME=value". It may include the headers beside it, in `include` and in INCLUDE."""

    path: Path
    macros: tuple[str, ...] = ()
    arguments: str = "#define ASSERT_LAYOUTS"  # the header "arguments.cuh", which `Struct.header` writes
    include: tuple[Path, ...] = ()

    def headers(self) -> dict[str, bytes]:
        folders = INCLUDE, *self.include, self.path.parent
        found = {path.name: path.read_bytes() for folder in folders for path in sorted(folder.glob("*.cuh"))}
        return found | {"arguments.cuh": self.arguments.encode()}


def unavailable() -> str | None:
    """Why NVRTC cannot serve, as far as is known without compiling anything."""
    return failures[0] if failures else _not_installed()


@functools.cache
def _not_installed() -> str | None:
    try:
        version = _call("nvrtcVersion")
    except CompileError as error:
        return str(error)
    return None if version >= _OLDEST_VERSION else f"it needs NVRTC 12 or later, got {version[0]}.{version[1]}"


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("SEQMIX_CACHE_DIR") or Path(root) / "seqmix"))


def cubin(source: Source) -> bytes:
    """The machine code, from the cache if it is there and whole. A cache that cannot be used only costs time."""
    inputs = source.path.read_bytes(), source.headers(), source.macros, _OPTIONS, _call("nvrtcVersion")
    path = cache_folder() / f"{source.path.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code, _ = compile_source(source)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that no other process sees half a file
            draft = Path(folder) / path.name
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code


def compile_source(source: Source) -> tuple[bytes, str]:
    """The machine code, and the assembler's report of registers, spills and serialised products."""
    headers = source.headers()
    names, options = [name.encode() for name in headers], [*_OPTIONS, *(f"-D{macro}" for macro in source.macros)]
    text, name = source.path.read_bytes(), source.path.name.encode()
    (program,) = _call("nvrtcCreateProgram", text, name, len(headers), list(headers.values()), names)
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        except CompileError as error:
            raise CompileError(f"{error}\n{_read(program, 'ProgramLog').decode(errors='replace')}") from None
        return _read(program, "CUBIN"), _read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
    finally:
        _call("nvrtcDestroyProgram", program)


def _read(program: Any, what: str) -> bytes:
    content = bytearray(*_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, content)
    return bytes(content)


def _call(function: str, *arguments: Any) -> list[Any]:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (ImportError, OSError, RuntimeError) as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        nvrtc_package = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"'nvidia-cuda-nvrtc=={major}.*'"
        remedy = f"pip install 'cuda-bindings=={major}.*' {nvrtc_package}"
        raise CompileError(f"NVRTC cannot be loaded ({error}). Install it with: {remedy}") from error
    if status:
        raise CompileError(f"{function} failed with {status.name}")
    return results
