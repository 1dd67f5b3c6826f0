"""A target is a back end, a device and a dtype. The contract suite runs over all that this machine has."""

import importlib.util
import shutil
from dataclasses import dataclass

import pytest
import torch

from seqmix.verify import compare
from seqmix.verify.cases import Maker

GPU = torch.cuda.is_available()
TRITON = importlib.util.find_spec("triton") is not None
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
HOPPER_SIZES = (64, 64), (128, 128), (192, 128), (256, 256)
large = pytest.mark.xdist_group("large")  # gigabytes each, so one at a time
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


class HopperMaker(Maker):
    """A recurrence's default sizes fill the hopper back end's tiles. What that does not serve, conftest.py skips."""

    def delta_rule(self, batch=1, length=70, heads=(1, 1), sizes=(128, 128), **options):
        return self.__getattr__("delta_rule")(batch, length, heads, sizes, **options)

    def linear_attention(self, batch=1, length=70, heads=(1, 1), sizes=(128, 64), **options):
        return self.__getattr__("linear_attention")(batch, length, heads, sizes, **options)


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    dtype: torch.dtype

    @property
    def make(self):
        return (HopperMaker if self.backend == "hopper" else Maker)(self.dtype, self.device)

    @property
    def tolerance(self):
        return compare.TOLERANCES[self.dtype]

    def tensor(self, values):
        return torch.as_tensor(values).to(self.device, self.dtype)

    def evaluate(self, case):
        return compare.evaluate(case.with_(backend=self.backend))

    def check(self, case, floor=0.0):
        """Every result and gradient matches the float64 definition."""
        missed = compare.misses(compare.errors(case.with_(backend=self.backend), floor), self.dtype)
        assert not missed, missed

    def close(self, got, want, floor=0.0):
        want = torch.as_tensor(want, device=got.device).expand_as(got)
        missed = compare.misses({"result": compare.error(got, want, floor)}, self.dtype)
        assert not missed, missed


def target(backend, device, dtype):
    marks = [needs_gpu, pytest.mark.gpu] if device == "cuda" else []
    if backend != "eager" and device == "cpu":
        marks = [pytest.mark.skipif(GPU or not TRITON, reason="the interpreter stands in where Triton has no GPU")]
    if backend == "hopper" and device == "cpu":
        marks.append(pytest.mark.skipif(not shutil.which("g++"), reason="emulating Hopper needs g++"))
    if backend == "hopper" and device == "cuda" and GPU:
        marks.append(pytest.mark.skipif(torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"))
    name = f"{backend}-{device}-{str(dtype).removeprefix('torch.')}"
    return pytest.param(Target(backend, device, dtype), id=name, marks=marks)


# Every back end once, in the dtype that tells most about it.
ON_GPU = [target("triton", "cuda", BF16), target("hopper", "cuda", BF16)]
MAIN = [target("eager", "cpu", FP32), target("triton", "cpu", FP32), target("hopper", "cpu", BF16), *ON_GPU]
FP16_ON_GPU = [target("triton", "cuda", FP16), target("hopper", "cuda", FP16)]
ON_HOPPER = [MAIN[2], ON_GPU[1]]
HALVES = [*MAIN, target("triton", "cpu", BF16), *FP16_ON_GPU]
ALL = [
    *HALVES,
    target("eager", "cpu", FP64),
    target("eager", "cpu", BF16),
    target("eager", "cuda", FP16),
    target("triton", "cpu", FP16),
    target("hopper", "cpu", FP16),
    target("triton", "cuda", FP32),
]


def slow(*values):
    """Values of a parameter that CI leaves out too."""
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]


def wide(*values):
    """Values of a parameter that the default run leaves out."""
    return [pytest.param(x, marks=pytest.mark.wide) for x in values]


def over(targets):
    return pytest.mark.parametrize("target", targets)


def known_miss(error, bound, measured):
    """An error that is known to pass its bound is an expected failure, but only as long as it does not grow."""
    assert error <= 1.1 * measured
    if error > bound:
        pytest.xfail(f"it errs by {error:.2g}, and the bound is {bound}")
