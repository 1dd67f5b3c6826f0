"""`beta_sigmoid`, for checks and tests."""

from collections.abc import Iterator, Sequence

import torch

from seqmix.ops.beta import reference
from seqmix.verify.cases import Case, Maker
from seqmix.verify.random_cases import Draw
from seqmix.verify.registry import Check, Entry


def case(make: Maker, shape: Sequence[int] = (3, 50, 7), scale: float = 1.0) -> Case:
    return Case("beta_sigmoid", {"x": 3 * make.normal(*shape), "scale": scale})


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("beta_sigmoid", case(make, scale=2.0))


def _random(draw: Draw) -> Case:
    return case(draw.make, (draw.own.randint(1, 3), draw.length(draw.longest), 5), draw.own.choice([1.0, 2.0]))


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    yield "bfloat16", case(Maker(torch.bfloat16))


ENTRY = Entry(case, reference.beta_sigmoid, _checks, _random, _compiled, ())
