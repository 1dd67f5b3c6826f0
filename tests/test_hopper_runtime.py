"""NVRTC and its cache. None of this needs a GPU."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from seqmix.ops.attention import hopper as attention
from seqmix.ops.delta.hopper import ChannelWalks, HeadWalks
from seqmix.runtime.hopper import compiler, launch

# Attention's dtype, softcap, dropout and ranges. The dtype changes only which instructions convert and multiply.
FEATURES = (
    (torch.bfloat16, False, False, False),
    (torch.float16, True, False, False),
    (torch.float16, False, True, False),
    (torch.bfloat16, True, True, False),
    (torch.bfloat16, False, False, True),
)
SOURCE = """
#include "ptx.cuh"
struct Arguments { int* x; };
KERNEL(fill, 128, char[4096], Arguments) { args.x[thread_index()] = VALUE; }
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQMIX_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "fill.cu").write_text(SOURCE)
    return compiler.Source(tmp_path / "fill.cu", ("VALUE=1",))


def variants():
    """Every kernel in each of its forms, with the bytes that it may spill. Softcap and dropout together are rare."""
    yield from zip(HeadWalks.kernels(torch.bfloat16), (0, 0, 0, 0))
    yield from zip(ChannelWalks.kernels(torch.bfloat16), (0, 0, 0, 0, 20))
    # In float16, a product needs an accumulator of its own until its unit has been applied.
    yield from zip(HeadWalks.kernels(torch.float16), (80, 0, 84, 0))
    yield from zip(ChannelWalks.kernels(torch.float16), (110, 0, 0, 0, 480))
    for sizes, (dtype, softcap, drops, ranged) in product(attention.SIZES, FEATURES):
        for kernel in attention.kernels(dtype, *sizes, softcap, drops, ranged):
            # With heads of 256, the backward keeps one address in memory, outside its main loop.
            yield kernel, 128 if softcap and drops else 4 * (sizes[0] == 256 and "backward" in kernel.name)


@pytest.mark.parametrize(("kernel", "allowed"), list(variants()), ids=lambda x: getattr(x, "name", ""))
def test_kernels_neither_spill_nor_serialise_products(kernel, allowed):
    _, report = compiler.compile_source(kernel.source)
    assert not re.search(r"C75\d\d", report), report
    (spilled,) = map(int, re.findall(r"(\d+) bytes spill stores", report))
    # The kernels use every register, and were fitted with the NVRTC that CI pins. Others may spill a few words.
    if compiler._call("nvrtcVersion") != [13, 0]:
        allowed += 32
        if spilled > allowed and kernel.name == "head_backward" and "FORMAT=FP16" in kernel.source.macros:
            pytest.xfail(f"spills {spilled} bytes with this NVRTC: see docs/back-ends.md")
    assert spilled <= allowed


def test_the_machine_code_says_what_a_launch_needs(source):
    assert launch.needs(compiler.cubin(source)) == (4096, 128, 8)


def test_the_cache_serves_a_repeat_and_notices_changes(source):
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(compiler.cubin, [source] * 4))
    with mock.patch.object(compiler, "compile_source", side_effect=AssertionError):
        assert compiler.cubin(source) == first
    assert compiler.cubin(source._replace(macros=("VALUE=2",))) != first
    source.path.write_text(SOURCE.replace("VALUE", "3"))
    assert compiler.cubin(source) != first


def test_a_damaged_or_unwritable_cache_only_costs_time(source, monkeypatch):
    code = compiler.cubin(source)
    (entry,) = compiler.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.cubin(source) == code
    monkeypatch.setenv("SEQMIX_CACHE_DIR", str(entry / "below-a-file"))
    assert compiler.cubin(source) == code


def test_a_failed_compile_warns_once_and_gives_its_reason(source):
    kernel = launch.Kernel("fill", source._replace(macros=("VALUE=undeclared",)))
    with pytest.warns(UserWarning, match="using Triton"):
        assert "undeclared" in launch.uncompilable(kernel)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert launch.uncompilable(kernel)
