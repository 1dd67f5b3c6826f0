"""Random calls against the definition. `--random-cases N` runs N for each unit of an operator's weight and back end."""

import pytest

from seqmix.verify import compare, registry
from seqmix.verify.cases import Maker
from seqmix.verify.random_cases import VARIATIONS
from tests.support.layouts import laid_out
from tests.support.random_cases import CANCELLED, Call, random_call, size_of
from tests.support.targets import BF16, MAIN, ON_GPU, over


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_a_random_call:
        return
    count, cases = metafunc.config.getoption("--random-cases"), []
    for where in MAIN:
        target = where.values[0]
        recipes = 2 if target.backend == "eager" else 1  # by default, one case of each
        for operator, entry in registry.entries().items():
            numbers = (
                range(count * entry.weight) if count else range(0, recipes * entry.weight * VARIATIONS, VARIATIONS)
            )
            for number in numbers if entry.on_hopper or target.backend != "hopper" else ():
                name = f"{where.id.rpartition('-')[0]}-{operator}"
                together = pytest.mark.xdist_group(f"{name}-{number // VARIATIONS}")  # so that one process compiles
                cases.append(
                    pytest.param(target, operator, number, id=f"{name}-{number}", marks=[*where.marks, together])
                )
    metafunc.parametrize(("target", "operator", "number"), cases)


def test_a_random_call(target, operator, number):
    call = random_call(operator, target.backend, target.device, number)
    assert not (missed := call.misses()), f"{call}: {missed}"


@pytest.mark.parametrize("operator", registry.entries())
@pytest.mark.parametrize("number", range(0, 8 * VARIATIONS, VARIATIONS))
def test_a_planted_error_of_a_tenth_fails(operator, number):
    call = random_call(operator, "eager", "cpu", number)
    want = compare.expected(call.case)
    planted = {name: x * 1.1 for name, x in want.items() if size_of(x) >= CANCELLED}
    assert not planted or set(call.misses(planted, want)) == set(planted)


def ill_conditioned(backend):
    """A call in which one gradient is a sum that all but cancels, so that its terms' rounding shows."""
    if backend == "triton":
        options = dict(state=True, beta_logits=True, beta_scale=2, scale=1.0, deterministic=True)
        case = Maker(BF16, "cuda", 775).delta_rule(1, 13, (2, 2), (256, 128), **options)
        return case.with_(log_decay=case["log_decay"] * 30), "d_log_decay"
    options = dict(bounds=[15, 21, 23, 27, 30], bounds_k=[43, 79, 84, 85, 94], window=(186, 107), dropout=0.1)
    return Maker(BF16, "cuda", 784).attention(1, (39, 94), (2, 1), (128, 128), **options), "d_k"  # of an only key


@over(ON_GPU)
def test_sums_that_cancel_err_like_plain_pytorch(target):
    case, name = ill_conditioned(target.backend)
    case = laid_out(case, "heads-first").with_(backend=target.backend)
    got, plain, want = compare.evaluate(case), compare.expected(case, BF16), compare.expected(case)
    missed, bound = Call(case, BF16).misses(), 2 * compare.TOLERANCES[BF16]
    assert set(missed) <= {name}
    assert all(error.whole <= bound and error.row <= compare.ROW_FACTOR * bound for error in missed.values())
    assert compare.error(got[name], want[name]).largest <= 3 * compare.error(plain[name], want[name]).largest
