"""Repeating a call's allocations and launches without the Python that chose them.

What a GPU back end launches depends only on its problem's signature: the options, and each tensor's shape, strides,
dtype and alignment. The second call with a signature is recorded, and later ones replay it on their own tensors. A call
that does anything else, such as a copy by PyTorch, is never replayed.
"""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Launch = Callable[[list[int]], None]  # takes the addresses of a kernel's tensors
Place = tuple[int, int]  # a buffer's number, and the bytes from its start

_MAX_SIGNATURES, _ALIGNMENT = 1024, 512
_FACTS = frozenset("__get__ __len__ _set_grad_enabled data_ptr dim element_size get_device numel stride".split())
_VIEWS = frozenset("__getitem__ contiguous flatten float reshape transpose view".split())  # unless they copy
_ALLOCATIONS = frozenset("empty_like new_empty new_full new_zeros".split())


class _Thread(threading.local):
    recorder: "_Recorder | None" = None


_thread = _Thread()
_known: dict[tuple[Any, ...], "_Recording | bool"] = {}  # True if it is yet to be recorded, and False if it cannot be


def start(launch: Launch, tensors: Sequence[Tensor]) -> None:
    """Every kernel is launched through here."""
    if _thread.recorder is not None:
        _thread.recorder.launches.append((launch, [_thread.recorder.place(x) for x in tensors]))
    launch([x.data_ptr() for x in tensors])


def run(function: Callable[[Any], Any], problem: Any, count: int, setting: Any = None) -> Any:
    """`function(problem)`, whose first `count` fields are tensors. `setting` is whatever else it depends on."""
    signature, addresses = [function, setting, problem[count:]], []
    for x in problem[:count]:
        addresses.append(address := 0 if x is None else x.data_ptr())
        signature.append(None if x is None else (x.shape, x.stride(), x.dtype, address % 16))
    known = _known.get(key := tuple(signature))
    if isinstance(known, _Recording):
        return known.replay(problem[0], addresses)
    if known:
        results, _known[key] = _record(function, problem, count)
        return results
    results = function(problem)
    if known is None:
        if len(_known) >= _MAX_SIGNATURES:
            forget()
        _known[key] = all(x is None or x.numel() for x in problem[:count])  # an empty tensor has no address to follow
    return results


def forget() -> None:
    _known.clear()


class _Allocation(NamedTuple):
    fill: float | None
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Recording(NamedTuple):
    """The buffers are the problem's tensors, then the allocations, of which the first are the results."""

    allocations: list[_Allocation]
    launches: list[tuple[Launch, list[Place]]]
    results: int
    gather: Callable[[list[Tensor]], Any]  # into what the function returned

    def replay(self, like: Tensor, addresses: list[int]) -> Any:
        made = [
            like.new_empty(shape, dtype=dtype) if fill is None else like.new_full(shape, fill, dtype=dtype)
            for fill, shape, dtype in self.allocations
        ]
        addresses += [x.data_ptr() for x in made]
        for launch, places in self.launches:
            launch([addresses[buffer] + offset for buffer, offset in places])
        return self.gather(made[: self.results])


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.inputs, self.spoiled = len(inputs), False
        self.allocations: list[_Allocation] = []
        self.launches: list[tuple[Launch, list[Place]]] = []
        # Holding the tensors keeps their ids apart.
        self.places = {id(x): (x, (i, 0)) for i, x in enumerate(inputs) if x is not None}

    def place(self, x: Tensor) -> Place:
        self.spoiled |= id(x) not in self.places
        return self.places.get(id(x), (x, (0, 0)))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if self.spoiled or not isinstance(result, Tensor):
            self.spoiled |= name not in _FACTS
        elif name in _ALLOCATIONS and result.is_contiguous():
            self.places[id(result)] = result, (self.inputs + len(self.allocations), 0)
            fill = args[2] if name == "new_full" else 0 if name == "new_zeros" else None
            self.allocations.append(_Allocation(fill, tuple(result.shape), result.dtype))
        elif name in _VIEWS and result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
            buffer, offset = self.place(args[0])
            self.places[id(result)] = result, (buffer, offset + result.data_ptr() - args[0].data_ptr())
        else:
            self.spoiled = True
        return result

    def finish(self, results: Any) -> _Recording | bool:
        """Renumber the buffers. Those that are not filled or returned share one allocation."""
        tensors = [results] if isinstance(results, Tensor) else results
        own = [self.place(x)[0] - self.inputs for x in tensors]
        whole = all(
            i >= 0 and x.is_contiguous() and (x.shape, x.dtype) == self.allocations[i][1:] for i, x in zip(own, tensors)
        )
        if self.spoiled or not whole or len(set(own)) < len(own):
            return False
        own += [i for i, x in enumerate(self.allocations) if i not in own and (x.fill is not None or 0 in x.shape)]
        moved = [(i, 0) for i in range(self.inputs)]
        used = 0
        for i, x in enumerate(self.allocations):
            moved.append((self.inputs + own.index(i), 0) if i in own else (self.inputs + len(own), used))
            used += 0 if i in own else -(-torch.Size(x.shape).numel() * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        allocations = [self.allocations[i] for i in own] + [_Allocation(None, (used // 4,), torch.float32)] * (used > 0)
        launches = [
            (launch, [(moved[buffer][0], moved[buffer][1] + offset) for buffer, offset in places])
            for launch, places in self.launches
        ]
        return _Recording(
            allocations, launches, len(tensors), itemgetter(0) if isinstance(results, Tensor) else type(results)
        )


def _record(function: Callable[[Any], Any], problem: Any, count: int) -> tuple[Any, _Recording | bool]:
    # Each field gets an object of its own, since one tensor that is passed twice now may be two later.
    inputs = [None if x is None else x.detach() for x in problem[:count]]
    _thread.recorder = recorder = _Recorder(inputs)
    try:
        with recorder:
            results = function(problem._make((*inputs, *problem[count:])))
    finally:
        _thread.recorder = None
    return results, recorder.finish(results)
