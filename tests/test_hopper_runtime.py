"""NVRTC and its cache. None of this needs a GPU."""

import re
import shutil
import struct
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

import seqmix
from seqmix.ops.attention.hopper import kernels as attention
from seqmix.ops.attention.hopper import latent, tiling
from seqmix.ops.delta.hopper import kernels as delta
from seqmix.ops.linear.hopper import kernels as linear
from seqmix.ops.select import hopper as select
from seqmix.ops.selective.hopper import kernels as selective
from seqmix.ops.sparse.hopper import by_block, gathered, scattering
from seqmix.ops.sparse.triton.by_block import inverting
from seqmix.runtime import backends
from seqmix.runtime.hardware import H100
from seqmix.runtime.hopper import compiler, launch
from seqmix.runtime.hopper.structs import Struct
from seqmix.softmax.hopper import gathering
from seqmix.softmax.scores import Terms
from seqmix.verify import compare
from seqmix.verify.cases import Maker
from tests.support import emulator
from tests.support.targets import GPU, HOPPER_SIZES

# Attention's dtype, softcap, dropout and ranges. The dtype changes only which instructions convert and multiply.
FEATURES = (
    (torch.bfloat16, False, False, False),
    (torch.float16, True, False, False),
    (torch.float16, False, True, False),
    (torch.bfloat16, True, True, False),
    (torch.bfloat16, False, False, True),
)
OTHER_SIZES = (32, 32), (72, 72), (96, 96), (120, 120), (160, 160), (64, 256), (512, 512), (576, 512)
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


def family(kernel, *jobs):
    """A data-parallel state pass and its transitions, for each direction."""
    return [kernel(job, form) for job in jobs for form in ("plain", "transitions")]


def delta_family(gate, dtype):
    passes = family(lambda job, form: delta.kernel(f"{gate}_{job}", dtype, form), "forward", "backward")
    return [*passes, delta.kernel("channel_gradients", dtype, "plain", "softplus")] if gate == "channel" else passes


def gathering_variants():
    """The kernels of latent and indexed attention."""
    half = torch.bfloat16
    for sizes, quantized in product(((576, 512), (512, 512), (320, 256)), (False, True)):
        yield latent.kernel(gathering.Variant(half, *sizes, Terms(), quantized)), 16 * quantized
    for splits in (False, True):
        yield gathered.forward_kernel(gathering.Variant(half, 576, 512, Terms()), splits), 16
    yield gathering.combine_kernel(half, 512), 0
    names = "backward", "score_gradients", "input_gradients"
    yield from ((scattering.backward_kernel(name, half, size, 512), 4) for name, size in product(names, (576, 512)))
    sizes = dict(key_size=128, keys=128, value_size=128, values=128)
    yield (
        by_block.forward_kernel(half, inverting.Config(block=128, inner=128, **sizes, group=16, members=16, rows=64)),
        16,
    )
    yield from ((kernel, 0) for kernel in (select.scores_kernel(half, 128, 64, True), select.top_k_kernel(512)))
    multicasting = tiling.with_multicast(tiling.forward(128, 128, False, True, False))
    yield attention.kernel(attention.Variant(half, 128, 128, Terms(), False, False), multicasting), 0


def variants():
    """Every kernel in each of its forms, with the bytes that it may spill. Softcap and dropout together are rare."""
    yield from zip(delta_family("head", torch.bfloat16), (0, 0, 0, 0))
    yield from zip(delta_family("channel", torch.bfloat16), (20, 4, 0, 0, 8))
    # In float16, a product needs an accumulator of its own until its scale has been applied.
    yield from zip(delta_family("head", torch.float16), (0, 0, 160, 0))
    yield from zip(delta_family("channel", torch.float16), (20, 0, 0, 0, 152))
    yield from zip([*family(linear.state_pass, False, True), linear.gradients()], (0, 0, 0, 0, 32))
    for kernel_name, spilled in (
        ("head_forward", 4),
        ("head_backward", 24),
        ("channel_forward", 14),
        ("channel_backward", 0),
    ):
        yield delta.kernel(kernel_name, torch.bfloat16, "general"), spilled
    yield from ((linear.state_pass(backwards, "general"), 0) for backwards in (False, True))
    yield delta.kernel("head_prepare", torch.bfloat16, "plain"), 0
    yield delta.kernel("channel_prepare", torch.bfloat16, "plain", "softplus"), 0
    for form in ("plain", "transitions"):
        yield delta.kernel("channel_prepared", torch.bfloat16, form), 0
        yield delta.kernel("head_forward", torch.bfloat16, form, prepared=True), 0
    for gate, spilled in (("head", 36), ("channel", 12)):
        yield delta.kernel(f"{gate}_forward", torch.bfloat16, "replay"), spilled
    yield from zip((linear.state_pass(False, "replay"), linear.gradients(2)), (0, 32))
    yield from ((linear.state_pass(backwards, "plain", 2), 0) for backwards in (False, True))
    yield from gathering_variants()
    form = selective.Form(torch.bfloat16, in_runs=False)
    fused = selective.Variant(form, form, form, form, False, gated=True, softplus=True, restarts=False)
    yield from ((selective.kernel(direction, fused), 0) for direction in ("forward", "backward"))
    forms = [*product(HOPPER_SIZES, FEATURES), *product(OTHER_SIZES, FEATURES[:1])]
    for sizes, (dtype, softcap, drops, ranged) in forms:
        forwards = [tiling.forward(*sizes, False, far, softcap, drops) for far in (False, True)]
        for tiles in dict.fromkeys([*forwards, *tiling.backward(*sizes, softcap or drops, ranged)]):
            kernel = attention.kernel(attention.Variant(dtype, *sizes, Terms(softcap=softcap), drops, ranged), tiles)
            # An option may cost a few words. The fused backward of 192 channels has no register to spare.
            crowded = (softcap and drops) or (sizes == (192, 128) and tiles.by_key and (softcap or drops))
            yield kernel, 128 if crowded else 12 if drops or ranged else 0


def is_rare(kernel):
    """Attention with a softcap or dropout at other sizes than 128, or with heads of a size that few models have."""
    macros = set(kernel.source.macros)
    if macros & {f"QK_SIZE={size}" for size in (32, 120, 160)}:
        return True
    return bool(macros & {"SOFTCAP=1", "DROPOUT=1"}) and not macros >= {"QK_SIZE=128", "V_SIZE=128"}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kernel", "allowed"),
    [pytest.param(*x, marks=[pytest.mark.slow] * is_rare(x[0])) for x in variants()],
    ids=lambda x: getattr(x, "name", ""),
)
def test_kernels_neither_spill_nor_serialise_products(kernel, allowed):
    _, report = compiler.compile_source(kernel.source)
    assert not re.search(r"C75\d\d", report), report
    (spilled,) = map(int, re.findall(r"(\d+) bytes spill stores", report))
    # The kernels use every register, and were fitted with the NVRTC that CI pins. Others may spill a few words.
    if compiler._call("nvrtcVersion") != [13, 0]:
        allowed += 32 + allowed // 4
    assert spilled <= allowed


def attention_layouts():
    """For each layout of shared memory, the widest heads that get it. Ranges and small pages take the most records."""
    widest = {}
    for sizes in product(range(8, 577, 8), range(8, 513, 8)):
        for aligned, far, crowded, ranged in product((False, True), repeat=4):
            found = [(tiling.forward(*sizes, aligned, far, crowded), True, 0)]
            found += [(tiles, ranged, 0) for tiles in tiling.backward(*sizes, crowded, ranged)]
            found += [(tiling.forward(*sizes, aligned, False, crowded), False, 8)]
            for tiles, *records in found:
                buffers = [n for name, n in vars(tiles).items() if name in ("outer", "inner") or "stages" in name]
                key = (
                    tiles.kernel_name,
                    *buffers,
                    *(-(-n // (64 * tiles.cluster)) for n in sizes),
                    tiles.cluster,
                    *records,
                )
                widest[key] = attention.Variant(torch.bfloat16, *sizes, Terms(), False, *records), tiles
    return [attention.kernel(*form) for form in widest.values()]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_every_variant_of_attention_fits_in_shared_memory():
    sources = [kernel.source for kernel in attention_layouts()]
    too_large = [x.macros for x, size in zip(sources, emulator.shared_bytes(sources)) if size > H100.shared_bytes]
    assert len(sources) > 100
    assert not too_large


def test_the_machine_code_says_what_a_launch_needs(source):
    assert launch.needs(compiler.cubin(source)) == (4096, 128)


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


def test_the_cache_folder_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SEQMIX_CACHE_DIR", "~/x")
    assert compiler.cache_folder() == tmp_path / "x"


def test_the_compiler_checks_the_layout_that_the_host_packs(source):
    inner = Struct("Inner", a="int", b="float*")
    arguments = Struct("Arguments", n="int", inner=inner, x="int*", scale="float")
    text = SOURCE.replace(
        "struct Arguments { int* x; };", "struct Inner { %s }; struct Arguments { FIELDS_OF_Arguments; };"
    )
    source = source._replace(arguments=arguments.header())
    source.path.write_text(text % "FIELDS_OF_Inner;")
    compiler.compile_source(source)
    assert struct.calcsize(arguments.format()) == arguments.size == 40
    source.path.write_text(text % "float* b; int a;")
    with pytest.raises(compiler.CompileError, match="static assertion"):
        compiler.compile_source(source)
    with pytest.raises(TypeError, match="'b'"):
        arguments.bind(dict(n=1, inner=dict(a=1), x=None, scale=1.0))


def test_without_nvrtc_triton_serves_and_a_warning_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(compiler, "unavailable", compiler._not_installed.__wrapped__)
    monkeypatch.setattr(backends, "preferred", lambda names, x: names)
    monkeypatch.setattr(backends, "_warned", set())
    case = Maker(torch.bfloat16, "cuda" if GPU else "cpu").delta_rule(sizes=(128, 128))
    with pytest.warns(UserWarning, match="using Triton.*pip install 'cuda-bindings"):
        assert seqmix.explain(seqmix.delta_rule, **case.arguments).forward.backend == "triton"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seqmix.explain(seqmix.delta_rule, **case.arguments)


def test_if_nvrtc_refuses_a_kernel_triton_serves(monkeypatch):
    monkeypatch.setattr(compiler, "failures", [])
    monkeypatch.setattr(compiler, "unavailable", lambda: next(iter(compiler.failures), None))
    monkeypatch.setattr(compiler, "cubin", mock.Mock(side_effect=compiler.CompileError("refused")))
    monkeypatch.setattr(launch.Kernel, "start_compiling", lambda kernel: ThreadPoolExecutor().submit(kernel._compile))
    monkeypatch.setattr(backends, "preferred", lambda names, x: names)
    monkeypatch.setattr(backends, "_warned", set())
    case = Maker(torch.bfloat16, "cuda" if GPU else "cpu").delta_rule(1, 9, sizes=(128, 128))
    with pytest.warns(UserWarning, match="using Triton.*refused"):
        assert not compare.misses(compare.errors(case), torch.bfloat16)


@pytest.mark.slow  # CI names it, for other versions of NVRTC
@pytest.mark.parametrize("kernel", {x.name: x for x, _ in reversed(list(variants()))}.values(), ids=lambda x: x.name)
def test_each_source_compiles(kernel):
    """CI runs this with other versions of NVRTC too."""
    assert launch.needs(compiler.cubin(kernel.source))[1] in (128, 256, 384, 512, 1024)
