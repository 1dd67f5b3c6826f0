"""Drawing random calls, each a function of its number alone.

Runs of VARIATIONS numbers share a recipe: the choices that a kernel is compiled for. Each number then draws its own
lengths, boundaries and values.
"""

from random import Random

import torch

from seqmix.verify.cases import Maker

VARIATIONS = 12
SIZES = (8, 16, 24, 32, 48, 64, 64, 72, 96, 100, 128, 128, 128, 160, 192, 200, 256)


class Draw:
    """The sources of chance from which an operator's entry makes a case."""

    def __init__(self, operator: str, backend: str, device: str, number: int) -> None:
        self.recipe, self.own = Random(f"{operator} {backend} {number // VARIATIONS}"), Random(number)
        self.on_hopper, self.longest = backend == "hopper", 600 if device == "cuda" else 150
        self._device, self._number = device, number
        self.use(self.recipe.choice([torch.bfloat16] * 2 + [torch.float16] + [torch.float32] * (not self.on_hopper)))

    def use(self, dtype: torch.dtype) -> None:
        self.make = Maker(dtype, self._device, self._number)

    def chance(self, probability: float = 0.5) -> bool:
        return self.recipe.random() < probability

    def length(self, most: int) -> int:
        """Half of the time next to the edge of a tile."""
        if self.own.random() < 0.5:
            return self.own.randint(2, most)
        return self.own.choice([n for n in (16, 32, 64, 128, 192, 256, 512) if n < most]) + self.own.randint(-1, 1)

    def boundaries(self, length: int, count: int) -> list[int]:
        inner = [self.own.choice([0, length, self.own.randint(0, length), self.own.randint(0, length)]) for _ in "ab"]
        return sorted(inner + [self.own.randint(0, length) for _ in range(count - 1)])

    def batch(self, most: int) -> tuple[int, int, list[int] | None]:
        """(batch, length, boundaries)."""
        length = self.length(most)
        if self.chance():
            return 1, length, self.boundaries(length, self.own.randint(2, 6))
        return self.own.randint(1, 3), length, None
