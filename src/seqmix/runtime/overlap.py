"""Whether tensors share memory. A step reads all its inputs as they were before it wrote anything.

These functions take real tensors, or a plan's buffers. On buffers each answer is one guard of the plan.
"""

from typing import Any

from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.symbols import arithmetic


def may_overlap(a: Array, b: Array) -> bool:
    """False only if no byte belongs to both."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    gap = b.data_ptr() - a.data_ptr()
    # Positive only if each starts before the other ends. Two comparisons would give a plan for each order in memory.
    if (_extent(a) - gap) * (_extent(b) + gap) <= 0:
        return False
    if a.data_ptr() == 0 or b.data_ptr() == 0:  # a meta tensor, or a buffer that the plan allocates
        return False
    return not _interleave(gap, a.dim(), *_layout(a), *_layout(b))


def starts_alike(a: Array, b: Array) -> bool:
    """Whether one is the other, apart from the size of the last axis."""
    axes = zip(a.shape, a.stride(), b.stride())
    return a.data_ptr() == b.data_ptr() and all(first == second or size == 1 for size, first, second in axes)


def may_overlap_itself(x: Array) -> bool:
    """False only if every element has an address of its own."""
    return bool(_is_aliased(*_layout(x)))


def _extent(x: Array) -> Any:
    """The bytes from the first element to the end of the last."""
    return (sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) + 1) * x.element_size()


def _layout(x: Array) -> tuple[Any, ...]:
    return x.element_size(), *x.shape, *x.stride()


def _axes(itemsize: int, *numbers: int) -> list[tuple[int, int]]:
    """From a `_layout`, the (stride in bytes, size) of each axis that has several elements, innermost first."""
    sizes, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    return sorted((stride * itemsize, size) for size, stride in zip(sizes, strides) if size > 1)


@arithmetic
def _interleave(gap: int, rank: int, *layouts: int) -> bool:
    """Whether both repeat with some period, and keep to different parts of it, as slices of one tensor do."""
    first, second = layouts[: 2 * rank + 1], layouts[2 * rank + 1 :]

    def width(layout: tuple[int, ...], period: int) -> int:
        return layout[0] + sum(stride * (size - 1) for stride, size in _axes(*layout) if stride % period)

    periods = {stride for stride, _ in _axes(*first) + _axes(*second) if stride}
    return any(width(first, n) <= gap % n <= n - width(second, n) for n in periods)


@arithmetic
def _is_aliased(itemsize: int, *numbers: int) -> bool:
    extent = itemsize
    for stride, size in _axes(itemsize, *numbers):
        if stride < extent:
            return 0 not in numbers[: len(numbers) // 2]
        extent += stride * (size - 1)
    return False
