"""Triton's compiler: its known miscompiles, its hooks, and the threads that call it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from seqmix.runtime.triton import miscompiles
from tests.support.targets import needs_gpu, slow, wide

SASS = """
        /*0010*/                   UMOV UR4, 0x400 ;
        /*0020*/                   R2UR UR5, R3 ;
        /*0030*/                   UIADD3.64 UR6, UR4, 0x2, URZ ;
        /*0040*/                   HGMMA.64x32x16.F32.BF16 R24, gdesc[UR4], RZ, !UPT ;
"""


def run(*arguments, **environment):
    compiling = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, env=compiling, capture_output=True, text=True)
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("check", [*wide("blackwell"), "remedies", "hooks"])
def test_the_compiler(check):
    run("-m", "tests.support.real_triton", check)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "share",
    [
        *wide("sm_89 --quarter=0", "gfx942 --quarter=1", "sm_100 --quarter=2"),
        *slow("sm_89", "gfx942", "sm_100", "sm_90"),
    ],
)
def test_kernels_compile_for_each_chip(share):
    """In CI each chip takes a quarter of the cases, sm_80 on the oldest Triton. The GPU tests run sm_90's."""
    run("-m", "tests.compile_kernels", *share.split())


@needs_gpu
@pytest.mark.gpu
def test_a_kernels_first_use_in_a_thread_that_outlives_the_main_one():
    run("-m", "tests.support.real_triton", "late_thread")


def test_the_pool_of_compilers_serves_such_a_thread():
    program = """
import threading
from seqmix.runtime.workers import CompilePool
def late():
    threading.main_thread().join()
    with CompilePool() as pool:
        print(*pool.map(str.lower, ["PASSED"]))
threading.Thread(target=late).start()
"""
    run("-c", program)


def test_a_descriptor_that_nothing_wrote_is_found():
    assert not miscompiles.reads_unwritten_registers(SASS)
    assert miscompiles.reads_unwritten_registers(SASS.replace("R2UR UR5", "R2UR UR9"))
    assert miscompiles.reads_unwritten_registers(SASS.replace("UIADD3.64", "UIADD3"))
    assert not miscompiles.reads_unwritten_registers(SASS.replace("R2UR UR5", "R2UR UR9").replace("gdesc", "R4, gdesc"))
