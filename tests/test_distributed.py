import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import seqmix
from tests.support.targets import needs_gpu

ROOT = Path(__file__).parent.parent
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


ON_GPU = [needs_gpu, pytest.mark.gpu]


OPERATORS = "delta_rule", "linear_attention", "attention", "scan", "causal_conv"
CARDS = min(max(torch.cuda.device_count(), 1), 3)


@pytest.mark.parametrize(
    ("size", "device", "backend", "part"),
    [
        (2, "cpu", "gloo", None),
        pytest.param(2, "cpu", "gloo", "compiled", marks=pytest.mark.wide),
        pytest.param(3, "cpu", "gloo", None, marks=pytest.mark.wide),
        *(pytest.param(CARDS, "cuda", "nccl", part, marks=ON_GPU) for part in (*OPERATORS, "layers", "meta")),
        *(pytest.param(2, "cuda", "gloo", part, marks=ON_GPU) for part in OPERATORS),
    ],
)
def test_ranks_equal_one_process(size, device, backend, part, tmp_path):
    command = [sys.executable, "-m", "tests.support.ranks", tmp_path / "store"]
    rest = [str(size), device, backend, *filter(None, [part])]
    options = dict(cwd=ROOT, env=LOOPBACK, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    ranks = [subprocess.Popen([*command, str(rank), *rest], **options) for rank in range(size)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert all("passed" in output for output in outputs), "\n".join(outputs)


def test_the_example_learns_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", ROOT / "examples/train_split.py", "--steps=8", "--length=256"]
    done = subprocess.run(command, env=LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 8, done.stderr
    assert losses[-1] < losses[0] - 0.5


def test_a_call_outside_a_process_group_says_so():
    with pytest.raises(ValueError, match="^group"):
        seqmix.distributed.scan(torch.ones(1, 4), torch.ones(1, 4))
