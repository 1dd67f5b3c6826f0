"""Choosing the back end that serves a call."""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType
from typing import Any

import torch

NAMES = ("hopper", "triton", "eager")
_warned: set[tuple[str, str]] = set()


def requested(backend: str | None) -> str:
    """The back end that the argument or SEQMIX_BACKEND forces, or "" for the first that serves."""
    name = backend or os.environ.get("SEQMIX_BACKEND") or ""
    if name and name not in NAMES:
        raise ValueError(f"{'backend' if backend else 'SEQMIX_BACKEND'} must be one of {NAMES}, got {name!r}")
    return name


@functools.cache
def unavailable(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device at all, or None if it can."""
    if name == "eager":
        return None
    if device.type != "cuda" and (name == "hopper" or device.type != "cpu" or not interpreting()):
        return f"it needs tensors on a GPU, got {device}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if name == "hopper" and (major, minor) != (9, 0):
            return f"it needs compute capability 9.0, got {major}.{minor}"
        if major < 8:
            return f"it needs compute capability 8.0 or later, got {major}.{minor}"
    elif name == "hopper":
        return "it needs an NVIDIA GPU"
    return None


def interpreting() -> bool:
    """Whether Triton kernels run under Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _load(package: str, name: str) -> ModuleType:
    return importlib.import_module(f"{package}.{name}")


def choose(package: str, names: tuple[str, ...], problem: Any) -> ModuleType:
    """The first of an operator's back ends that serves `problem`, or the one that `problem.backend` forces."""
    device, forced = problem[0].device, problem.backend
    if forced and forced not in names:
        raise ValueError(f"backend must be one of {names} for this operator, got {forced!r}")
    reason = None
    for name in (forced,) if forced else names if problem[0].is_cuda else ("eager",):
        refusal = unavailable(name, device) or _load(package, name).unsupported(problem)
        if refusal is None:
            if name == "eager" and reason is not None:
                warn_once(package, f"running the slow eager back end on a GPU, as triton cannot serve: {reason}")
            return _load(package, name)
        reason = refusal
    raise ValueError(f"backend {name!r} cannot serve this call: {reason}")


def warn_once(source: str, message: str) -> None:
    if (source, message) not in _warned:
        _warned.add((source, message))
        warnings.warn(f"{source}: {message}", stacklevel=2)
