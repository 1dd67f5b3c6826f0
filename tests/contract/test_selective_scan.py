"""Mamba-1's selective scan. The tests over all operators and steps cover it too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.ops.selective.triton import config, passes
from seqmix.verify import compare, steps
from tests.support.targets import ALL, MAIN, ON_GPU, ON_HOPPER, over

CALLS = {
    "fused": dict(shape=(2, 70, 40), state=True),
    "bare": dict(shape=(1, 9, 5), size=3, fused=False),
    "time-last": dict(shape=(2, 80, 16), time_last=True, state=True, recompute=True),
    "groups": dict(shape=(1, 21, 66), size=1, groups=2, deterministic=True),
    "large-state": dict(shape=(1, 13, 6), size=200, groups=2, state=True),
    "several-blocks": dict(shape=(1, 75, 262), size=11, groups=2, state=True, deterministic=True),
    "packed": dict(shape=(1, 90, 8), bounds=[2, 2, 67, 68, 88], state=True, time_last=True),
    "seq_idx": dict(shape=(2, 70, 8), restarts=[1, 8, 9, 64], state=True),
}


@over(ALL)
@pytest.mark.parametrize("name", CALLS)
def test_matches_the_definition(target, name):
    target.check(target.make.selective_scan(**CALLS[name]))


@over(MAIN[1:])
@pytest.mark.parametrize("time_last", [False, True])
@pytest.mark.parametrize("wide", [("dt",), ("x", "z"), ("x", "dt", "z", "B", "C")], ids="-".join)
def test_each_argument_has_a_dtype_of_its_own(target, wide, time_last):
    case = target.make.selective_scan((2, 80, 5), state=True, time_last=time_last, backend=target.backend)
    case = case.with_(**{name: case[name].float() for name in wide})
    assert not compare.misses(compare.errors(case), torch.float32 if len(wide) == 5 else target.dtype)


@over(ON_HOPPER)
def test_the_layout_changes_no_bit(target):
    """Each layout has its own variant of the kernels. Results in float32 hide no rounding."""
    case = target.make.selective_scan((2, 80, 72), state=True, time_last=True, deterministic=True)
    wide = {name: case[name].float() for name in ("x", "dt", "z", "B", "C")}
    want = target.evaluate(case.with_(**wide))
    got = target.evaluate(case.with_(**{name: x.contiguous() for name, x in wide.items()}))
    assert all(torch.equal(got[name], want[name]) for name in ("out", "d_x", "d_dt", "d_z", "d_B", "d_C"))


@pytest.fixture
def split(monkeypatch):
    monkeypatch.setattr(config, "segment_length", lambda *call: config.CHUNK)
    monkeypatch.setattr(passes, "_RESIDENT", 1)
    monkeypatch.setattr(passes, "sym_min", lambda *sizes: 2)  # so that each program of the backward takes several


@over(MAIN[1:])
@pytest.mark.parametrize(
    "options",
    [dict(bounds=[3, 3, 140, 204, 205]), dict(restarts=[64, 150], time_last=True), dict(recompute=True, fused=False)],
    ids=lambda options: next(iter(options)),
)
def test_splitting_time(target, options, split):
    case = target.make.selective_scan((1, 208, 6), 4, groups=2, state=True, **options)
    target.check(case.with_(A=case["A"] / 20))


@over(MAIN[1:])
def test_a_split_prefill(target, split):
    case = target.make.selective_scan((2, 150, 6), 4, state=True, backend=target.backend)
    assert not compare.misses(steps.errors(case.with_(A=case["A"] / 20)), target.dtype)


@over(MAIN)
@settings(max_examples=5)
@given(st.lists(st.integers(0, 80), min_size=2, max_size=5), st.booleans())
def test_random_boundaries(target, bounds, time_last):
    case = target.make.selective_scan((1, 80, 3), 2, bounds=sorted(bounds), state=True, time_last=time_last)
    target.check(case, floor=0.01)


@over(MAIN)
@pytest.mark.parametrize(("clean", "spoiled"), [(slice(0, 70), slice(70, 140)), (slice(70, 140), slice(0, 70))])
def test_nan_does_not_cross_a_change_of_seq_idx(target, clean, spoiled, split):
    case = target.make.selective_scan((1, 140, 4), 4, restarts=[70], backend=target.backend, deterministic=True)
    want, names = compare.evaluate(case), ("x", "dt", "B", "C", "z")
    for name in names:
        case[name][:, spoiled] = torch.nan
    got = compare.evaluate(case)
    for name in ("out", *(f"d_{name}" for name in names)):
        assert torch.equal(got[name][:, clean], want[name][:, clean]), name


@over(MAIN)
@pytest.mark.parametrize("shift", [-torch.inf, -30.0, 30.0, 1e4])
def test_extreme_time_steps(target, shift):
    case = target.make.selective_scan((1, 20, 8), state=True)
    case["dt"][:, 3::5] += shift
    target.check(case)


@over(MAIN)
def test_results_keep_time_contiguous_where_it_is_in_x(target):
    found = target.evaluate(target.make.selective_scan((2, 9, 8), time_last=True))
    assert all(found[name].mT.is_contiguous() for name in ("out", "d_x", "d_dt", "d_z"))


@over(ON_GPU)
def test_no_state_is_stored_for_each_token(target):
    case = target.make.selective_scan((4, 4096, 2048), backend=target.backend)
    leaves = {name: x.requires_grad_() for name, x in case.floats.items()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(case(), list(leaves.values()), case["z"].detach())
    assert torch.cuda.max_memory_allocated() - before < 6 * case["x"].nbytes


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda case: case["x"][0]),
        ("dt", lambda case: case["dt"][..., 1:]),
        ("A", lambda case: case["A"].T),
        ("A", lambda case: case["A"].cfloat()),
        ("B", lambda case: case["B"].mT),
        ("C", lambda case: case["C"][:, :, None]),
        ("D", lambda case: case["D"][1:]),
        ("z", lambda case: case["z"][1:]),
        ("dt_bias", lambda case: 0.1),
        ("initial_state", lambda case: torch.zeros(2, 16, 24)),
        ("seq_idx", lambda case: torch.zeros(2, 37)),
    ],
)
def test_bad_arguments_are_named(name, change):
    case = MAIN[0].values[0].make.selective_scan()
    with pytest.raises((TypeError, ValueError), match=f"^{name} .*got "):
        seqmix.selective_scan(**case.arguments | {name: change(case)})
