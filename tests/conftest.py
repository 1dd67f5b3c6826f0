import functools
import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from seqmix.runtime import replay
from tests.support.targets import GPU, TRITON, hopper_serves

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
    parser.addoption("--thorough", action="store_true", help="run every case in every dtype on Triton's interpreter")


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


def pytest_collection_modifyitems(config, items):
    left_out = set() if config.getoption("--thorough") else other_dtypes(items)
    items[:] = [
        test for test in items if test not in left_out and (backend_of(test) != "hopper" or hopper_serves(test))
    ]
    gc.freeze()  # so that no later collection walks all that has been imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report the frozen objects as leaks


@pytest.fixture(autouse=True)
def shared_gpu():
    """Test processes share one GPU, so none may keep the memory that a large case took."""
    yield
    if GPU and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_old_recordings():
    """Some tests patch the functions whose choices a replay would repeat."""
    replay.forget()


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fill fresh memory with NaN, so that reading or returning what no kernel wrote fails a test."""

    def poisoning(allocate):
        @functools.wraps(allocate)
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            with torch._C.DisableTorchFunction():  # or no call could be replayed
                return x.fill_(torch.nan) if type(x) is torch.Tensor and x.is_floating_point() else x

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
