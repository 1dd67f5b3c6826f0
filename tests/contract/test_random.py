"""Random calls against the definition. `--random-cases N` runs the first N numbers on each back end."""

import pytest

from tests.support.random_cases import VARIATIONS, Draw
from tests.support.targets import MAIN


def pytest_generate_tests(metafunc):
    count, cases = metafunc.config.getoption("--random-cases"), []
    for entry in MAIN:
        # By default, one case of each of the first few recipes.
        few = {"eager": 24, "triton": 12, "hopper": 4}[entry.values[0].backend]
        for number in range(count) if count else range(0, few * VARIATIONS, VARIATIONS):
            together = pytest.mark.xdist_group(f"{entry.id}-{number // VARIATIONS}")  # so that one process compiles
            name = f"{entry.id.rpartition('-')[0]}-{number}"
            cases.append(pytest.param(entry.values[0], number, id=name, marks=[*entry.marks, together]))
    metafunc.parametrize(("target", "number"), cases)


def test_a_random_call(target, number):
    draw = Draw(target.backend, target.device, number)
    missed = draw.misses()
    assert not missed, f"{draw}: {missed}"
