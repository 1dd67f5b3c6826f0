"""What the runtime needs of an operator: a problem, which is a checked call, and back ends that serve it.

A problem's fields are declared as tensors and numbers. While it is planned, they hold buffers and symbols instead.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from seqmix.runtime import fields, sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Plan

Sharding = dict[str, int]  # see `dtensors`


def along(axis: int, names: str) -> Sharding:
    return dict.fromkeys(names.split(), axis)


class Problem(Protocol):
    """A dataclass, as `fields` describes it. Inherit from this to get the defaults."""

    LEAD: ClassVar[str] = "q"  # the field whose tensor gives the call its device
    CONSTANTS: ClassVar[tuple[str, ...]] = ()  # the floating-point leaves that get no gradient
    backend: str  # the one that is forced, or ""

    @property
    def lead(self) -> Tensor:
        return getattr(self, self.LEAD)

    def new_results(self) -> list[Tensor]:
        """Uninitialised. One that was not asked for has the shape [0]."""

    @property
    def exact(self) -> bool:
        """Whether this is a step that must give the bits of the training forward."""
        return False

    @property
    def packings(self) -> list[sequences.Packing]:
        """The lists of boundaries that the call has."""
        return []

    @property
    def has_separate_rows(self) -> bool:
        """Whether each row of the batch is a call of its own."""
        return getattr(self, "cu_seqlens", None) is None

    def shardings(self) -> list[Sharding]:
        """The ways in which DTensors may be sharded."""

    def by_batch(self, names: str) -> list[Sharding]:
        return [along(0, names)] if self.has_separate_rows else []

    @property
    def differentiable(self) -> list[str]:
        """The leaves that get a gradient."""
        given = fields.tensors(self).items()
        return [name for name, x in given if x.dtype.is_floating_point and name not in self.CONSTANTS]

    def new_gradient(self, name: str) -> Tensor:
        x = fields.leaves(self)[name]
        return x.new_empty(x.shape)

    def check_extent(self) -> None:
        """Refuse sizes and layouts that no back end serves. This runs only when a plan is made."""
        return

    def check_values(self) -> None:
        """Refuse bad indices. This runs only on the CPU, where reading them stalls nothing."""
        sequences.check_packings(self)


class Step(Problem, Protocol):
    """A problem that updates some of its tensors in place, and has no gradient."""

    out: Tensor | None  # to take the first result

    @property
    def written(self) -> list[Tensor]:
        """The states or caches that this call changes."""


P = TypeVar("P", bound=Problem, contravariant=True)
T = TypeVar("T")
# The gradients of the first result and of the second, which is None if there is none or the loss does not use it.
Gradients = tuple[T, T | None]


@runtime_checkable
class Backend(Protocol[P]):
    """A module. It may also have `slower(p, direction)`, the reason to leave a call to the next back end."""

    def unsupported(self, p: P, /) -> str | None:
        """The reason why it cannot serve."""


@runtime_checkable
class PlanningBackend(Backend[P], Protocol[P]):
    """A GPU back end. One whose forward saves intermediates also has `saved_layout(p)`, which names them."""

    def forward(self, plan: Plan, p: P, /, *results: Array) -> None:
        """Add the launches that fill the results."""

    def backward(self, plan: Plan, p: P, kept: Sequence[Array], grads: Gradients[Array], /) -> Arrays:
        """Add the launches of a backward, and return the gradients by their leaves' names."""


@runtime_checkable
class EagerBackend(Backend[P], Protocol[P]):
    """The back end in PyTorch. If its forward saves intermediates, it also has `new_saved(p)`."""

    def forward(self, p: P, /) -> list[Tensor]:
        """The results, and then what it saves."""

    def backward(self, p: P, kept: Sequence[Tensor], grads: Gradients[Tensor], /) -> dict[str, Tensor]: ...


@runtime_checkable
class StepBackend(Backend[P], Protocol[P]):
    def step(self, *arguments: Any) -> None:
        """Fill the results. It takes (plan, p, *results), or on the eager back end (p, *results)."""
