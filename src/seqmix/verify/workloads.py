"""The benchmark's workloads, and what the operators' entries make them from."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.verify import steps
from seqmix.verify.cases import Case, Maker

PACKED_LENGTHS = (9000, 37, 4096, 511, 1, 7000, 2049, 300, 6000, 1774, 1500, 500)
_SHORT_LENGTHS = tuple(60 + 37 * (i * 7 % 16) + i % 5 for i in range(47))
SFT_LENGTHS = (*_SHORT_LENGTHS, 16384 - sum(_SHORT_LENGTHS))
Lengths = int | tuple[int, ...]  # of each sequence in a dense batch, or those of a packed one
# A sweep over lengths keeps the number of tokens, so a flat line is a cost linear in the length.
LENGTHS = 512, 2048, 8192, 32768, 131072, 262144


class Workload(NamedTuple):
    """`build(maker, shrink)` makes the inputs, with lengths divided by `shrink` and batches cut down alike."""

    name: str
    dtype: torch.dtype
    build: Callable[[Maker, int], Case]
    as_step: Callable[[Case], Case] | None = None  # if given, the case is timed as this step
    sweep: str | None = None  # the series that it belongs to,
    at: int = 0  # and its place there
    for_cpu: bool = False  # a shape on which PyTorch code is usually compared, timed only where there is no GPU


def batch_of(batch: int, length: Lengths, shrink: int) -> tuple[int, int, list[int] | None]:
    """(batch, length, boundaries)."""
    if isinstance(length, int):
        return max(batch // shrink, 1), max(length // shrink, min(length, 256)), None
    bounds = [0, *accumulate(-(-n // shrink) for n in length)]
    return 1, bounds[-1], bounds


def fewer_heads(heads: tuple[int, int], shrink: int) -> tuple[int, int]:
    key_heads = max(heads[0] // (shrink // 4 or 1), 1)
    return key_heads, key_heads * min(heads[1] // heads[0], max(256 // shrink, 2))


def decay_parameters(make: Maker, heads: int, *channels: int) -> dict[str, Tensor]:
    """As layers start: rates from 1 to 16, and steps from 0.001 to 0.1."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=make.wide, device=make.device).uniform_(low, high, generator=make.generator)

    sizes = uniform(math.log(0.001), math.log(0.1), heads, *channels).exp()
    return {"A_log": uniform(1, 16, heads).log(), "dt_bias": sizes.expm1().log()}


def on_pool(name: str, workload: Workload) -> Workload:
    """A dense workload of a recurrence, as a prefill from and to a pool of states."""

    def build(make: Maker, shrink: int) -> Case:
        case = workload.build(make, shrink).with_(return_state=True)
        return case.with_(initial_state=case()[1])

    return Workload(name, workload.dtype, build, steps.as_step)


def decoding(name: str, build: Callable[[Maker, int], Case], dtype: torch.dtype = torch.float32) -> Workload:
    """One token of a recurrence on a pool [slots, heads, V, K] in `dtype`, as serving engines keep it.

    A name that starts with "deferred" or "exact" gets deferred states, the latter deterministic ones.
    """

    def as_step(made: Case) -> Case:
        state = made["initial_state"].mT.contiguous().mT
        step = steps.as_step(made).with_(state=state if made["v"].element_size() > 2 else state.to(dtype))
        kind = name.partition("-")[0]
        return steps.at_all_fills(steps.deferred(step, kind == "exact")) if kind in ("deferred", "exact") else step

    return Workload(name, torch.bfloat16, build, as_step)


def sweep(name: str, places: tuple[int, ...], at: Callable[[str, int], Workload]) -> list[Workload]:
    return [at(f"{name}-{n}", n)._replace(sweep=name, at=n) for n in places]
