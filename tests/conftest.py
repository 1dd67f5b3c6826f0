import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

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


def pytest_collection_modifyitems(items):
    def on_hopper(test):
        return (
            getattr(getattr(test, "callspec", None) and test.callspec.params.get("target"), "backend", "") == "hopper"
        )

    items[:] = [test for test in items if not on_hopper(test) or hopper_serves(test)]
    gc.freeze()  # so that no later collection walks all that has been imported


@pytest.fixture(autouse=True)
def shared_gpu():
    """Test processes share one GPU, so none may keep the memory that a large case took."""
    yield
    if GPU and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fill fresh memory with NaN, so that reading or returning what no kernel wrote fails a test."""

    def poisoning(allocate):
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            return x.fill_(torch.nan) if type(x) is torch.Tensor and x.is_floating_point() else x

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))
