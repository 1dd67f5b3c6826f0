"""Launching Triton kernels cheaply.

A kernel takes its run-time arguments, then one `cfg: tl.constexpr`: a NamedTuple of every compile-time choice, with
the fields `warps` and `stages`, and on NVIDIA optionally a cap on `registers`. Its grid has one axis, since only the
first may exceed 65,535.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.runtime import checks, replay
from seqmix.runtime.backends import interpreting
from seqmix.runtime.triton import miscompiles

_MAX_REMEMBERED = 4096
_PLAIN = frozenset((bool, int, float, tuple, type(None)))
# A tile's rows are addressed in 32 bits from a 64-bit base.
_MAX_ROW_STRIDE = 2**31 // 512


class Constants:
    """A configuration as kernels see it. Triton 3.6 accepts a field in a shape only if it is a `tl.constexpr`."""

    def __init__(self, config: Any) -> None:
        self._config = config
        for name, value in config._asdict().items():
            setattr(self, name, tl.constexpr(value))

    def __repr__(self) -> str:
        return f"{type(self._config).__name__}_" + "_".join(map(str, self._config))

    def __hash__(self) -> int:
        return hash(self._config)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._config == other._config


class Kernel:
    """A Triton kernel that remembers the binary which served each call, and skips Triton's search on a repeat."""

    def __init__(self, function: Callable[..., None], sizes: tuple[str, ...]) -> None:
        self.jit = triton.jit(function, do_not_specialize=sizes)
        self._broken: dict[str, bool] = {}
        self._interpreted = interpreting()
        self._binaries: dict[tuple[Any, ...], Any] = {}

    def launch(self, programs: int, config: Any, *args: Any) -> None:
        """Run on the current stream of the device of the first argument."""
        if not 0 < programs <= checks.MAX_PROGRAMS:
            return checks.check_programs(programs)
        if self._interpreted:
            self.jit[(programs,)](*args, config)
        elif (index := args[0].get_device()) == torch._C._cuda_getDevice():
            self._launch_here(index, programs, config, args)
        else:
            with torch.cuda.device(index):
                self._launch_here(index, programs, config, args)

    def compile(self, config: Any, *args: Any) -> Any:
        options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": True}
        if getattr(config, "registers", None):
            options["maxnreg"] = config.registers
        for remedy in ({}, {"ptx_options": miscompiles.REMEDY}):
            binary = self.jit.warmup(*args, Constants(config), grid=(1,), **options, **remedy)
            if binary.hash not in self._broken:
                self._broken[binary.hash] = miscompiles.is_miscompiled(binary)
            if not self._broken[binary.hash]:
                return binary
        raise RuntimeError(f"Triton {triton.__version__} miscompiles {binary.name} with {config}; upgrade Triton")

    def _launch_here(self, index: int, programs: int, config: Any, args: tuple[Any, ...]) -> None:
        values, traits, tensors = [*args, None], [index, config, *args], []  # the last value stands for the constants
        for i, x in enumerate(args):
            if type(x) not in _PLAIN:
                tensors.append(i)
                values[i], traits[i + 2] = None, (x.dtype, x.data_ptr() & 15)
        key = tuple(traits)
        binary = self._binaries.get(key)
        if binary is None:
            if len(self._binaries) >= _MAX_REMEMBERED:
                self._binaries.clear()
            binary = self.compile(config, *args)
            # On AMD a binary also depends on the size of each tensor's storage, which the key does not hold.
            if torch.version.hip is None:
                self._binaries[key] = binary
        run = binary.run  # which loads it on the current device
        # The three Nones are a launch's description and the profiler's hooks.
        setting = binary.function, binary.packed_metadata, None, None, None

        def launch(addresses: list[int]) -> None:
            filled = values.copy()
            for i, address in zip(tensors, addresses):
                filled[i] = address
            run(programs, 1, 1, torch._C._cuda_getCurrentRawStream(index), *setting, *filled)

        replay.start(launch, [args[i] for i in tensors])


def kernel(*sizes: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel. `sizes` names the integer arguments whose values must never cause a new compile."""
    return lambda function: Kernel(function, sizes)


def unsupported_dtype(*tensors: Tensor | None) -> str | None:
    for x in tensors:
        if x is not None and x.dtype == torch.float64:
            return "it has no float64 kernels"
    return None


def readable(x: Tensor) -> Tensor:
    """`x` [batch, time, ...] itself if kernels can read its rows in place, and otherwise a copy."""
    strides = x.stride()
    if strides[-1] == 1 and strides[1] < _MAX_ROW_STRIDE:
        return x
    return x.new_empty(x.shape).copy_(x)


def aligned(x: Tensor) -> Tensor:
    """As `readable`, but also a copy unless every row starts where Triton can tell that vector loads serve."""
    batch, token, head, _ = (x := readable(x)).stride()
    if x.shape[3] % 16 or (x.data_ptr() | batch | token | head) % 16 == 0:
        return x
    return x.new_empty(x.shape).copy_(x)


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def strides(x: Tensor | None) -> tuple[int, ...] | None:
    return None if x is None else x.stride()


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int, least: int = 1) -> int:
    """The smallest power of two that is at least `n` and `least`."""
    return max(least, 1 << max(n - 1, 0).bit_length())
