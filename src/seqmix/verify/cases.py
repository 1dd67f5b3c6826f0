"""Calls of the operators, and seeded random inputs for them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.verify import registry


@dataclass(frozen=True)
class Case:
    """A call of `seqmix.<operator>`."""

    operator: str
    arguments: dict[str, Any]

    def with_(self, **changes: Any) -> "Case":
        return replace(self, arguments={**self.arguments, **changes})

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __call__(self, **changes: Any) -> Any:
        return getattr(seqmix, self.operator)(**{**self.arguments, **changes})

    @property
    def floats(self) -> dict[str, Tensor]:
        """The arguments that have gradients. The first has the dtype of the output."""
        return {name: x for name, x in self.arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}


class Maker:
    """Makes cases of one dtype on one device."""

    def __init__(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", seed: int = 0) -> None:
        self.dtype, self.device = dtype, torch.device(device)
        self.wide = torch.promote_types(dtype, torch.float32)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, wide: bool = False) -> Tensor:
        x = torch.randn(shape, generator=self.generator, device=self.device, dtype=self.wide)
        return x if wide else x.to(self.dtype)

    def boundaries(self, bounds: Sequence[int] | None) -> Tensor | None:
        return None if bounds is None else torch.tensor(bounds, dtype=torch.int32, device=self.device)

    def __getattr__(self, operator: str) -> Callable[..., Case]:
        """`maker.attention(...)` makes a case through that operator's entry in the registry."""
        return functools.partial(registry.entry(operator).case, self)
