"""Random calls against the definition. `--random-cases N` runs the first N numbers on each back end."""

import pytest

from seqmix.verify import compare
from tests.support.random_cases import CANCELLED, VARIATIONS, Draw, size_of
from tests.support.targets import BF16, MAIN, ON_GPU, over

# The cases on a GPU in which one gradient is a sum that all but cancels, so that one rounding of its terms exceeds the
# tolerance. In 784 it is that of a sequence's only key, which is zero. They get twice the tolerance.
ILL_CONDITIONED = {("triton", 775): "d_log_decay", ("hopper", 784): "d_k"}


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_a_random_call:
        return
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
    if target.device == "cuda" and (name := ILL_CONDITIONED.get((target.backend, number))) in missed:
        error, bound = missed.pop(name), 2 * compare.TOLERANCES[draw.make.dtype]
        assert error.whole <= bound and error.row <= compare.ROW_FACTOR * bound, error
    assert not missed, f"{draw}: {missed}"


@pytest.mark.parametrize("number", range(0, 60 * VARIATIONS, VARIATIONS))
def test_a_planted_error_of_a_tenth_fails(number):
    draw = Draw("eager", "cpu", number)
    want = compare.expected(draw.case)
    planted = {name: x * 1.1 for name, x in want.items() if size_of(x) >= CANCELLED}
    assert not planted or set(draw.misses(planted, want)) == set(planted)


@over(ON_GPU)
def test_sums_that_cancel_err_like_plain_pytorch(target):
    ((number, name),) = [
        (number, name) for (backend, number), name in ILL_CONDITIONED.items() if backend == target.backend
    ]
    draw = Draw(target.backend, target.device, number)
    got, plain, want = compare.evaluate(draw.case), compare.expected(draw.case, BF16), compare.expected(draw.case)
    assert set(draw.misses()) <= {name}
    assert compare.error(got[name], want[name]).largest <= 3 * compare.error(plain[name], want[name]).largest
