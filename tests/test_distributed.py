import subprocess
import sys

import pytest
import torch

import seqmix
from tests.support import group
from tests.support.group import LOOPBACK, ROOT
from tests.support.targets import needs_gpu, wide

ON_GPU = [needs_gpu, pytest.mark.gpu]


OPERATORS = "delta_rule", "linear_attention", "attention", "scan", "selective_scan", "causal_conv"
CARDS = min(max(torch.cuda.device_count(), 1), 3)


@pytest.mark.parametrize(
    ("size", "device", "backend", "part"),
    [
        pytest.param(2, "cpu", "gloo", None, marks=pytest.mark.wide),
        pytest.param(2, "cpu", "gloo", "compiled", marks=pytest.mark.slow),
        pytest.param(3, "cpu", "gloo", None, marks=pytest.mark.slow),
        *(pytest.param(CARDS, "cuda", "nccl", part, marks=ON_GPU) for part in (*OPERATORS, "layers", "meta")),
        *(pytest.param(2, "cuda", "gloo", part, marks=ON_GPU) for part in OPERATORS),
    ],
)
def test_ranks_equal_one_process(size, device, backend, part, tmp_path):
    group.run("tests.support.ranks:main", size, tmp_path, device, *filter(None, [part]), backend=backend)


@pytest.mark.parametrize(
    ("size", "device", "backend"),
    [
        pytest.param(2, "cpu", "gloo", marks=pytest.mark.wide),
        pytest.param(4, "cpu", "gloo", marks=pytest.mark.slow),
        pytest.param(1, "cuda", "nccl", marks=ON_GPU),
    ],
)
def test_dtensors(size, device, backend, tmp_path):
    group.run("tests.support.sharded:main", size, tmp_path, device, backend=backend)


@pytest.mark.parametrize("example", wide("train_split.py", "train_transformers_split.py"))
def test_the_examples_learn_under_torchrun(example):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", ROOT / "examples" / example, "--steps=8", "--length=256"]
    done = subprocess.run(command, env=LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 8, done.stderr
    assert losses[-1] < losses[0] - 0.5


def test_a_call_outside_a_process_group_says_so():
    with pytest.raises(ValueError, match="^group"):
        seqmix.distributed.scan(torch.ones(1, 4), torch.ones(1, 4))
