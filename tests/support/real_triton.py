"""Checks of Triton's compiler, each run by test_triton_runtime.py in a process that has no interpreter."""

import dataclasses
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from seqmix.chunked.triton import config
from seqmix.runtime.private import version_of
from seqmix.runtime.triton import launch, miscompiles
from seqmix.verify.cases import Maker
from tests.support import offline

HALF = Maker(torch.bfloat16)


def blackwell():
    """No kernel has a known race, and where Triton would make one, the IR shows it."""
    case = HALF.delta_rule(1, 256, (1, 2), (128, 128))
    for binary in offline.binaries("sm_100", case):
        assert not miscompiles.reads_running_accumulator(binary.asm["ttgir"]), binary.name
        if "state_pass" in binary.name or (
            version_of(triton.__version__) < (3, 8) and "tc_gen5" in binary.asm["ttgir"]
        ):
            assert binary.metadata.num_stages == 1, binary.name

    def pipelined(*problem, choose=config.choose):
        chosen = choose(*problem)
        return chosen._replace(state_pass=dataclasses.replace(chosen.state_pass, stages=2))

    with mock.patch.object(config, "choose", pipelined):
        guarded = offline.binaries("sm_100", case)
        with mock.patch.object(launch.Kernel, "_remedy_for", lambda kernel, binary: None):
            unguarded = offline.binaries("sm_100", case)
    racing = [x.name for x in unguarded if miscompiles.reads_running_accumulator(x.asm["ttgir"])]
    assert racing == ["seqmix_chunked_backward_state_pass"] * (version_of(triton.__version__) < (3, 9))
    assert not any(miscompiles.reads_running_accumulator(x.asm["ttgir"]) for x in guarded)


def remedies():
    """Slow code is announced, and a kernel that stays wrong never runs."""
    with mock.patch.object(miscompiles, "_loses_a_descriptor", side_effect=[True, False, False]):
        with pytest.warns(UserWarning, match="miscompiles seqmix_beta_sigmoid .* without optimisation"):
            forward, _ = offline.binaries("sm_90", HALF.beta_sigmoid())
    assert forward.metadata.ptx_options == "--opt-level=0"
    with mock.patch.object(miscompiles, "_loses_a_descriptor", return_value=True):
        with pytest.raises(RuntimeError, match="miscompiles seqmix_beta_sigmoid"):
            offline.binaries("sm_90", Maker(torch.float16).beta_sigmoid())


def hooks():
    """vLLM sets one, which makes Triton write each kernel's constants as JSON."""
    seen = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **given: seen.append(given["compile"]["specialization_data"])
    binaries = offline.binaries("sm_90", HALF.gated_rms_norm())
    assert len([json.loads(data) for data in seen]) == len(binaries) > 0


def late_thread():
    """On a GPU. The kernels' first use comes after the main thread has ended, and inside Triton's own async mode."""
    make = Maker(torch.bfloat16, "cuda")
    cases = (
        make.attention(1, (300, 300), sizes=(128, 128), bounds=[0, 9, 300]),
        make.causal_conv((1, 9, 8), bounds=[0, 9]),
    )

    def run():
        threading.main_thread().join()
        with triton.AsyncCompileMode(pool):
            assert all(case().isfinite().all() for case in cases)
        print("passed")

    pool = ThreadPoolExecutor()
    threading.Thread(target=run).start()
    sys.exit()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
