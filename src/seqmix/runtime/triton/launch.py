"""Triton kernels as plans launch them.

A kernel takes its run-time arguments, then one `cfg: tl.constexpr`: a frozen dataclass of every compile-time choice,
with the fields `warps` and `stages`, and on NVIDIA optionally a cap on `registers`. Its grid has one axis, since only
the first may exceed 65,535. A launch names every argument, except that `x_strides` comes with the buffer `x`.
A group of arguments travels as a NamedTuple, whose own integers never cause a new compile.
"""

import contextvars
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from seqmix.runtime import private
from seqmix.runtime.backends import interpreting, warn_once
from seqmix.runtime.plans.buffers import Array, Buffer
from seqmix.runtime.plans.plan import Arguments, Launch, Loop, Plan
from seqmix.runtime.plans.symbols import code_of, value_of
from seqmix.runtime.plans.writer import Writer, tuple_code
from seqmix.runtime.triton import miscompiles
from seqmix.runtime.workers import CompilePool

# Triton compiles for whether 16 divides an address or an integer, and loads vectors only if it does.
VECTOR = 16


class Constants(str):
    """A configuration as kernels see it. Triton 3.6 accepts a field in a shape only if it is a `tl.constexpr`.

    It is a string of its values because Triton writes a kernel's constants as JSON when a compile hook is set.
    """

    def __new__(cls, config: Any) -> "Constants":
        self = super().__new__(cls, "_".join([type(config).__name__, *map(str, vars(config).values())]))
        vars(self).update({name: tl.constexpr(value) for name, value in vars(config).items()})
        return self

    __repr__ = str.__str__  # Triton makes function names of it


@dataclass
class _Pointer:
    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


class Kernel:
    def __init__(self, function: Callable[..., None], name: str, sizes: tuple[str, ...]) -> None:
        self.name, self._sizes = name, sizes
        self.parameters = list(inspect.signature(function).parameters)[:-1]
        self.jit = triton.jit(function, do_not_specialize=sizes, repr=lambda _: name)
        self._interpreted = interpreting()
        self._remedies: dict[str, miscompiles.Remedy | None] = {}  # by a binary's hash

    def bind(self, arguments: Arguments) -> Arguments:
        implied = {f"{name}_strides": x and x.stride() for name, x in arguments.items() if isinstance(x, Buffer | None)}
        given = implied | arguments
        if wrong := [x for x in self.parameters if x not in given] + [x for x in arguments if x not in self.parameters]:
            raise TypeError(f"{self.name} takes {self.parameters}, and got or missed {wrong}")
        return {name: given[name] for name in self.parameters}

    def start_compiling(self) -> None:
        """Triton compiles for a launch's arguments, so `statement` starts all of a plan's kernels instead."""

    def warm_up(self, launch: Launch, **remedy: Any) -> tuple[Any, Arguments]:
        """A binary, and the options that gave it. This makes what Triton compiles for into guards of the plan."""
        config, examples = launch.config, [_example(x, name not in self._sizes) for name, x in launch.arguments.items()]
        options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": True}
        if getattr(config, "registers", None):
            options["maxnreg"] = config.registers
        options |= remedy
        return private.compile_triton(self.jit, [*examples, Constants(config)], options), options

    def compile(self, launch: Launch) -> tuple[Any, Arguments]:
        """`warm_up`, to a binary that is free of the known miscompiles."""
        binary, options = self.warm_up(launch)
        if (remedy := self._remedy_for(binary)) is None:
            return binary, options
        binary, options = self.warm_up(launch, **remedy.options)
        fault = f"Triton {triton.__version__} miscompiles {self.name} with {launch.config}"
        if self._remedy_for(binary) is not None:
            raise RuntimeError(f"{fault}; upgrade Triton")
        if remedy.warning is not None:
            warn_once("seqmix", f"{fault}, {remedy.warning}; upgrade Triton")
        return binary, options

    def _remedy_for(self, binary: Any) -> miscompiles.Remedy | None:
        if binary.hash not in self._remedies:
            self._remedies[binary.hash] = miscompiles.remedy_for(private.TritonBinary.of(binary))
        return self._remedies[binary.hash]

    def statement(self, launch: Launch, writer: Writer) -> str:
        refer, programs, arguments = writer.scope.refer, code_of(launch.programs), launch.arguments.values()
        binary: Any = None
        options: Arguments = {}
        if not self._interpreted:  # in a context of their own, as the caller may be in Triton's AsyncCompileMode too
            contextvars.Context().run(_compile_side_by_side, launch, writer.plan)
            binary, options = contextvars.Context().run(self.compile, launch)
        if binary is not None and private.can_launch_binaries(triton.__version__):
            run, setting = private.binary_launcher(binary)
            given = [*(refer("setting", x) for x in setting), *(_code(x, writer, writer.address) for x in arguments)]
            return f"{refer(self.name, run)}({programs}, 1, 1, {writer.stream()}, {', '.join(given)}, None)"
        config = refer("config", launch.config if self._interpreted else Constants(launch.config))
        given = [*(_code(x, writer, writer.pointer) for x in arguments), config, f"**{options}"]
        return f"{refer(self.name, self.jit)}[({programs},)]({', '.join(given)})"


def _compile_side_by_side(launch: Launch, plan: Plan) -> None:
    """At the first of a plan's Triton launches, fill Triton's cache for all of them."""
    launches = [(x.kernel, x) for x in plan.launches if isinstance(x.kernel, Kernel)]
    if len(launches) > 1 and launch is launches[0][1]:
        with CompilePool() as pool, private.compiling_in(pool):
            for kernel, each in launches:
                kernel.warm_up(each)


def _example(x: Array, specialized: bool) -> Any:
    """A value like `x` in all that Triton may compile for, and with nothing else that a compiler could make use of."""
    if isinstance(x, Buffer):
        return _Pointer(x.dtype, VECTOR if not _is_sliced_anywhere(x) and x.data_ptr() % VECTOR == 0 else 1)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return type(x)(*(_example(part, False) for part in x))
    if isinstance(x, tuple):
        return tuple(_example(part, True) for part in x)
    if isinstance(x, Loop):
        return 3
    if type(value_of(x)) is not int:
        return value_of(x)
    plain = 3
    if specialized and x % VECTOR == 0:
        plain = VECTOR
    elif specialized and x == 1:
        return 1
    return plain if x < 2**31 else 2**31 + plain


def _is_sliced_anywhere(x: Buffer) -> bool:
    """Engines pass slices of their lists of slots and boundaries, whose alignment must not cause a new compile."""
    return x.memory.address is not None and x.memory.name.endswith(("slots", "counts", "cu_seqlens", "accepted"))


def _code(x: Array, writer: Writer, of_buffer: Callable[[Buffer], str]) -> str:
    """Only Triton's own launcher, which takes real tensors, needs a NamedTuple's type."""
    if isinstance(x, tuple):
        parts = tuple_code([_code(part, writer, of_buffer) for part in x])
        is_named = hasattr(x, "_fields") and of_buffer == writer.pointer
        return f"{writer.scope.refer(type(x).__name__, type(x))}(*{parts})" if is_named else parts
    return of_buffer(x) if isinstance(x, Buffer) else code_of(x)


def kernel(name: str, *sizes: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel, with its name in a profile. `sizes` are the integers whose values never cause a new compile."""
    return lambda function: Kernel(function, name, sizes)


def unsupported_dtype(*tensors: Array | None) -> str | None:
    for x in tensors:
        if x is not None and x.dtype == torch.float64:
            return "it has no float64 kernels"
    return None


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def power_of_two(n: int, least: int = 1) -> int:
    """The smallest power of two that is at least `n` and `least`."""
    return max(least, 1 << max(n - 1, 0).bit_length())
