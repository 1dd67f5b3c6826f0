import functools
import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from seqmix.runtime import private
from seqmix.runtime.plans import executor
from seqmix.runtime.registration import Registered
from tests.support.targets import GPU, TRITON

if TRITON and not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import emulator, interpreter

    interpreter.repair()
    emulator.install()

# Subprocesses import the checkout too, installed or not.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent.parent / "src"), os.getenv("PYTHONPATH")])
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--random-cases", type=int, default=0, help="how many random calls to try on each back end")
    parser.addoption("--as-chip", choices=("sm_80", "sm_89"), help="plan and lower as for this chip, on a newer GPU")
    parser.addoption("--wide", action="store_true", help="also run the tests marked wide, as -k and -m do")
    parser.addoption("--thorough", action="store_true", help="run every case in every dtype on Triton's interpreter")


def pytest_configure(config):
    if chip := config.getoption("--as-chip"):
        from tests.support import offline

        offline.lower_as(chip)


def backend_of(test):
    return getattr(getattr(test, "callspec", None) and test.callspec.params.get("target"), "backend", "")


def other_dtypes(tests):
    """The interpreter is slow, so a test's cases take its dtypes in turn. These are the combinations left out."""
    cases = defaultdict(lambda: defaultdict(list))
    for test in tests:
        if backend_of(test) == "triton" and (target := test.callspec.params["target"]).device == "cpu":
            cases[test.function][test.callspec.id.replace(str(target.dtype).removeprefix("torch."), "")].append(test)
    return {
        test
        for of_function in cases.values()
        for number, dtypes in enumerate(of_function.values())
        for test in dtypes
        if test is not dtypes[number % len(dtypes)] and len(of_function) >= len(dtypes)
    }


def mark_beyond_the_sample(tests):
    """The interpreter and the emulator are slow, so they run every tenth of a test's cases, and CI a few more."""
    cases = defaultdict(list)
    for test in tests:
        if backend_of(test) in ("triton", "hopper") and test.callspec.params["target"].device == "cpu":
            cases[test.function, backend_of(test)].append(test)
    for of_function in cases.values():
        for number, test in enumerate(of_function):
            if number % 10:
                test.add_marker("wide" if number % 20 == 5 else "slow")


@pytest.hookimpl(tryfirst=True)  # or -m would not see the marks
def pytest_collection_modifyitems(config, items):
    left_out = set() if config.getoption("--thorough") else other_dtypes(items)
    if config.getoption("--as-chip"):
        left_out |= {test for test in items if backend_of(test) != "triton"}
    mark_beyond_the_sample(test for test in items if test not in left_out)
    for test in items:
        if test.get_closest_marker("slow"):
            test.add_marker("wide")
    if not any(map(config.getoption, ("--wide", "--thorough", "-k", "-m"))):
        left_out |= {test for test in items if test.get_closest_marker("wide")}
    items[:] = [test for test in items if test not in left_out]
    gc.freeze()  # so that no later collection walks all that has been imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Every test is tried on the hopper back end, which itself says what it serves. test_routing.py pins that."""
    try:
        return (yield)
    except ValueError as error:
        if backend_of(item) == "hopper" and str(error).startswith(
            ("backend 'hopper' cannot", "backend must be one of")
        ):
            pytest.skip(str(error))
        raise


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report the frozen objects as leaks


@pytest.fixture(autouse=True)
def shared_gpu():
    """Test processes share one GPU, so none may keep the memory that a large case took."""
    yield
    if GPU and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, the host does not look at a call's indices."""
    monkeypatch.setattr(Registered, "check_values", staticmethod(lambda problem: None))


@pytest.fixture(autouse=True)
def no_old_plans():
    """Some tests patch the functions that make plans."""
    executor.forget()


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fill fresh memory with NaN, so that reading or returning what no kernel wrote fails a test."""

    def poisoning(allocate):
        @functools.wraps(allocate)
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is torch.Tensor and (x.is_floating_point() or x.dtype == torch.uint8):
                x.fill_(255 if x.dtype == torch.uint8 else torch.nan)  # bytes of all ones are NaN in every format
            return x

        return wrapper

    allocator = private.allocator
    monkeypatch.setattr(private, "allocator", lambda device: poisoning(allocator(device)))
    for owner, name in ((torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"), (torch, "empty_like")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
