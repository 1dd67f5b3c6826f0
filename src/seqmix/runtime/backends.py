"""Choosing the back end that serves a call."""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from seqmix.runtime import private
from seqmix.runtime.hopper import compiler
from seqmix.runtime.protocols import Problem

NAMES = ("hopper", "triton", "eager")
DIRECTIONS = ("forward", "backward")
_warned: set[tuple[str, str]] = set()
_may_be_forced = private.may_be_set("SEQMIX_BACKEND")


class Route(NamedTuple):
    """The back end of each direction."""

    forward: str
    backward: str
    refusals: dict[str, dict[str, str]]  # for each direction, why each faster back end does not take it


def requested(backend: str | None) -> str:
    """The back end that the argument or SEQMIX_BACKEND forces, or "" for the first that serves."""
    name = backend or (_may_be_forced() and os.environ.get("SEQMIX_BACKEND")) or ""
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
def load(module: str) -> ModuleType:
    return importlib.import_module(module)


def in_package(package: str, *names: str) -> dict[str, str]:
    """Back ends that are modules of one package, and named like them."""
    return {name: f"{package}.{name}" for name in names}


def preferred(names: tuple[str, ...], x: torch.Tensor) -> tuple[str, ...]:
    """The back ends that a call on `x` may take unasked. Triton's interpreter serves only when it is forced."""
    return names if x.device.type == "cuda" else ("eager",)


def choose(modules: dict[str, str], problem: Problem) -> Route:
    """For each direction, the first of these back ends that serves, or the one that `problem.backend` forces.

    This compiles nothing.
    """
    forced, names = problem.backend, tuple(modules)
    if forced and forced not in names:
        raise ValueError(f"backend must be one of {names} for this operator, got {forced!r}")
    chosen: dict[str, str] = {}
    refusals: dict[str, dict[str, str]] = {direction: {} for direction in DIRECTIONS}
    allowed = (forced,) if forced else preferred(names, problem.lead)
    if problem.exact:  # the next back end's bits would not be those that training gets
        allowed = allowed[:1]
    for name in names:
        open_directions = [direction for direction in DIRECTIONS if direction not in chosen]
        if not open_directions:
            break
        if name in allowed:
            reasons = _refusals(name, modules[name], problem, open_directions)
        else:
            reason = f"{forced} is forced" if forced else f"it needs tensors on a GPU, got {problem.lead.device}"
            reasons = dict.fromkeys(open_directions, reason)
        for direction in open_directions:
            if direction in reasons:
                refusals[direction][name] = reasons[direction]
            else:
                chosen[direction] = name
    if len(chosen) < len(DIRECTIONS):
        reason = next(found[allowed[0]] for found in refusals.values() if allowed[0] in found)
        if not forced:
            raise ValueError(
                f"deterministic=True needs the {allowed[0]} back end, which cannot serve this call: {reason}"
            )
        raise ValueError(f"backend {forced!r} cannot serve this call: {reason}")
    return Route(chosen["forward"], chosen["backward"], refusals)


def _refusals(name: str, module: str, problem: Problem, directions: list[str]) -> dict[str, str]:
    """Why a back end does not take each direction that it does not: it cannot, it would be slower, or NVRTC failed."""
    if reason := unavailable(name, problem.lead.device) or load(module).unsupported(problem):
        return dict.fromkeys(directions, reason)
    backend, reasons = load(module), {}
    if hasattr(backend, "slower") and not problem.backend:
        reasons = {direction: why for direction in directions if (why := backend.slower(problem, direction))}
    if name == "hopper" and len(reasons) < len(directions) and (reason := compiler.unavailable()):
        warn_once("seqmix", f"using Triton instead of the faster hopper back end: {reason}")
        return dict.fromkeys(directions, reason)
    return reasons


def warn_once(source: str, message: str) -> None:
    if (source, message) not in _warned:
        _warned.add((source, message))
        warnings.warn(f"{source}: {message}", stacklevel=2)
