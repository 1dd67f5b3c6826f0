"""The registry of operators, which feeds `seqmix check`, `seqmix bench`, the random tests and the compile tests."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:  # each of these looks operators up here
    from seqmix.verify.cases import Case, Maker
    from seqmix.verify.random_cases import Draw
    from seqmix.verify.workloads import Workload


class Check(NamedTuple):
    """A row of `seqmix check`. If its name ends in "_step", the case runs as a step, "deferred" or not."""

    name: str
    case: "Case"
    on_hopper: bool = False


class Entry(NamedTuple):
    case: Callable[..., "Case"]  # takes a `Maker` and sizes. `maker.<operator>(...)` calls it.
    definition: Callable[..., Any]  # the reference behind the public signature, packed batches included
    checks: Callable[["Maker"], Iterable[Check]]
    random: Callable[["Draw"], "Case"]
    # For a chip's name, the calls that take the most shared memory, or with a true flag all usual configurations.
    compiled: Callable[[str, bool], Iterable[tuple[str, "Case"]]]
    workloads: Sequence["Workload"]
    flops: Callable[["Case"], float] = lambda case: 0.0  # of a forward, where they may take longer than its bytes
    on_hopper: bool = False  # it has a hopper back end
    weight: int = 1  # its share of the random tests
    constants: tuple[str, ...] = ()  # the floating-point arguments that get no gradient
    # For an operator whose result is indices: numbers that judge them, which near ties do not change.
    judged: Callable[["Case", Tensor], Tensor] | None = None


@functools.cache
def entries() -> dict[str, Entry]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "operators")])]
    return {name: importlib.import_module(f"seqmix.verify.operators.{name}").ENTRY for name in names}


def entry(name: str) -> Entry:
    """Raises AttributeError, since it serves `__getattr__`."""
    if name.startswith("_") or name not in entries():
        raise AttributeError(f"seqmix has no operator {name!r}")
    return entries()[name]
