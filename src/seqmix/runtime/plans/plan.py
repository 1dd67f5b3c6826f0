"""What a GPU back end builds for one direction of a call. Building it allocates and launches nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, overload

import torch
from torch import Tensor

from seqmix.runtime import checks, hardware
from seqmix.runtime.plans.buffers import Array, Arrays, Buffer, Memory, contiguous_strides
from seqmix.runtime.plans.symbols import Size

# The shapes and dtypes of what a forward saves for its backward. They lie end to end in one tensor of bytes, so that no
# hook can change their strides or dtypes. Each but the last must fill a multiple of 16 bytes.
Saved = dict[str, tuple[tuple[Size, ...], torch.dtype]]
# A launch's arguments by name: buffers, numbers, None, and tuples or dicts of those.
Arguments = dict[str, Any]


class CompileError(RuntimeError):
    """A kernel's compiler is missing, or refused the source."""


class Kernel(Protocol):
    name: str

    def bind(self, arguments: Arguments) -> Arguments:
        """The arguments in the kernel's own order. Raises if one is missing or unknown."""

    def start_compiling(self) -> Future[Any] | None:
        """Begin in the background, if that can be done before the launch's arguments are known."""

    def statement(self, launch: "Launch", writer: Any) -> str:
        """The Python that launches it."""


class Loop:
    """Launches that run `count` times. As an argument of one of them, it is the number of the turn."""

    def __init__(self, count: Size) -> None:
        self.count = count

    def __repr__(self) -> str:
        return "turn"  # the variable in a plan's code


class Launch(NamedTuple):
    kernel: Kernel
    programs: Size  # the blocks of the grid, which has one axis
    config: Any  # a Triton kernel's compile-time choices
    arguments: Arguments
    loop: Loop | None = None


class TorchCall(NamedTuple):
    """A function of real tensors, for the rare operation that has no kernel. It writes into one of its arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Plan:
    def __init__(self, device: torch.device) -> None:
        self.device, self.gpu = device, hardware.describe(device)
        self.nodes: list[Launch | TorchCall] = []
        self.results: dict[str, Buffer] = {}
        self.saved_bytes: Size | None = None
        self.spare_counter: Buffer | None = None  # an int32 that an earlier launch zeroes, and nothing uses yet
        self._loop: Loop | None = None

    def new(self, name: str, shape: Sequence[Size], dtype: torch.dtype = torch.float32) -> Buffer:
        """A contiguous buffer."""
        return Buffer.whole(Memory(name, dtype, tuple(shape), contiguous_strides(shape)), self.device)

    def scratch(self, layout: Saved, saved: bool) -> Arrays:
        """A layout's buffers. If they are `saved` for the backward, both directions ask with the same layout."""
        buffers = {name: self.new(name, shape, dtype) for name, (shape, dtype) in layout.items()}
        if saved:
            self.saved_bytes = 0
            for x in buffers.values():
                x.memory.saved_at, self.saved_bytes = self.saved_bytes, self.saved_bytes + x.memory.nbytes
        return dict(buffers)

    def launch(self, kernel: Kernel, programs: Size, config: Any = None, /, **arguments: Any) -> None:
        bound = kernel.bind(arguments)
        checks.check_programs(programs)
        if programs > 0:
            self.nodes.append(Launch(kernel, programs, config, bound, self._loop))

    @contextmanager
    def repeated(self, count: Size) -> Iterator[Loop]:
        """The launches inside run `count` times, so that scratch for a part of a call can serve all its parts."""
        self._loop = Loop(count)
        yield self._loop
        self._loop = None

    def set_results(self, results: Arrays) -> None:
        for name, x in results.items():
            assert isinstance(x, Buffer)
            self.results[name] = x
            if x.memory.address is None:
                x.memory.name = name

    @property
    def launches(self) -> list[Launch]:
        return [node for node in self.nodes if isinstance(node, Launch)]

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        assert self._loop is None, "a loop holds only launches"
        self.nodes.append(TorchCall(function, arguments))

    def copy(self, x: Array, dtype: torch.dtype | None = None) -> Buffer:
        """A contiguous copy."""
        copy = self.new("copy", x.shape, dtype or x.dtype)
        self.call(Tensor.copy_, copy, x)
        return copy

    @overload
    def dense(self, x: Array, dtype: torch.dtype | None = None) -> Array: ...
    @overload
    def dense(self, x: Array | None, dtype: torch.dtype | None = None) -> Array | None: ...
    def dense(self, x: Array | None, dtype: torch.dtype | None = None) -> Array | None:
        """`x` itself if it is absent, or contiguous and of that dtype, and otherwise a copy."""
        return x if x is None or (dtype in (None, x.dtype) and x.is_contiguous()) else self.copy(x, dtype)

    def merged(self, x: Array, *axes: int) -> Array:
        """`x` with each run of so many axes as one: a view if its strides allow, and otherwise a copy."""
        shape: list[Size] = []
        strides: list[Any] = []
        first = 0
        for count in axes:
            run = [(x.shape[i], x.stride()[i]) for i in range(first, first + count)]
            run = [axis for axis in run if count == 1 or axis[0] != 1]
            if any(outer[1] != inner[0] * inner[1] for outer, inner in pairwise(run)):
                return self.merged(self.copy(x), *axes)
            shape.append(math.prod(size for size, _ in run))
            strides.append(run[-1][1] if run else None)
            first += count
        for axis in reversed(range(len(axes))):  # an axis of one element gets the stride that `reshape` would give it
            if strides[axis] is None:
                strides[axis] = 1 if axis == len(axes) - 1 else shape[axis + 1] * strides[axis + 1]
        return x.as_strided(shape, strides)


def saved_bytes(layout: Saved) -> Size:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
