"""Installing changes a whole process, so each test runs a program."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import group
from tests.support.targets import slow, wide

PROGRAMS = Path(__file__).parent / "programs"
# scripts/test puts fla and other users of these packages here. In the environment itself, transformers' models would
# use them in every other test.
PEERS = Path(__file__).parents[2] / ".venv" / "peers"


def python(*arguments, path=None, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [os.environ["PYTHONPATH"], path])))
    inherited = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.mark.skipif(importlib.util.find_spec("fla") is not None, reason="fla is installed")
@pytest.mark.wide
def test_a_program_runs_unchanged_with_none_of_the_packages(tmp_path):
    result = python(
        "-m", "seqmix", "run", PROGRAMS / "without_packages.py", "--help", "-k", HF_MODULES_CACHE=str(tmp_path)
    )
    assert "passed with --help -k" in result.stdout
    assert "flash_attn: seqmix stands in" in result.stderr


REAL = """
__version__ = "2.8.3"
own = "kept"
def flash_attn_func(q, k, v, dropout_p=0.0, causal=False, of_a_fork=False):
    return "theirs"
"""


def test_an_installed_package_stays_and_takes_what_seqmix_refuses(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text(REAL)
    (tmp_path / "mamba_ssm.py").write_text("import selective_scan_cuda")
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "program.py").write_text("""
import importlib.util, inspect, torch, flash_attn, mamba_ssm
q, function = torch.ones(1, 3, 1, 8), flash_attn.flash_attn_func
assert flash_attn.own == "kept" and torch.equal(function(q, q, q, 0.0, True), q)
assert function(q, q, q, of_a_fork=True) == function(*[torch.ones(1, 3, 1, 1024)] * 3) == "theirs"
assert inspect.getfullargspec(function).args[-1] == "of_a_fork"
assert importlib.util.find_spec("flash_attn.cute") is None and importlib.util.find_spec("causal_conv1d") is None
print(mamba_ssm.Mamba.__module__)
""")
    result = python("-m", "seqmix", "run", "--without", "causal-conv1d", "-m", "program", path=tmp_path)
    assert result.stdout.split() == ["customised"] * 2 + ["seqmix.compat.mamba_ssm.layers"]
    assert "flash_attn: the installed package stays" in result.stderr
    assert "stands in for mamba_ssm, as the installed one cannot be imported" in result.stderr


def test_flash_attention_4_stays_below_the_stand_in(tmp_path):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    (tmp_path / "flash_attn/cute/__init__.py").write_text(REAL)
    program = """
import torch, seqmix
seqmix.compat.install()
from flash_attn import cute, flash_attn_func
q = torch.ones(1, 3, 1, 8)
assert cute.own == "kept" and torch.equal(cute.flash_attn_func(q, q, q)[0], flash_attn_func(q, q, q))
"""
    python("-c", program, path=tmp_path)


def test_a_command_runs_and_pip_lists_no_stand_in():
    listed = python("-m", "seqmix", "run", "pip", "freeze").stdout.lower()
    assert "torch==" in listed and not re.search("flash.attn|mamba.ssm|causal.conv1d|accelerated.scan", listed)


@pytest.mark.skipif(not (PEERS / "xformers").exists(), reason="needs xformers")
@pytest.mark.wide
def test_xformers_takes_its_own_way():
    program = "import flash_attn, xformers.ops; from flash_attn.bert_padding import pad_input"
    python("-m", "seqmix", "run", "-c", program, path=PEERS)


@pytest.mark.skipif(not (PEERS / "ring_flash_attn").exists(), reason="needs ring-flash-attn")
@pytest.mark.wide
def test_ring_flash_attn_gives_one_processs_gradients(tmp_path):
    group.run("tests.compat.programs.ring:main", 2, tmp_path, before=("-m", "seqmix", "run"), path=PEERS)


def test_only_on_request_and_never_over_a_head_first_fla(tmp_path):
    (tmp_path / "fla.py").write_text("__version__ = '0.1'")
    program = """
import importlib.util, seqmix.compat.flash_attn
hidden = importlib.util.find_spec("flash_attn")
assert hidden is None or "seqmix" not in hidden.origin
seqmix.compat.install()
import fla
print(fla.__version__)
"""
    result = python("-c", program, path=tmp_path)
    assert result.stdout == "0.1\n" and "fla_2024" in result.stderr


@pytest.mark.skipif(not (PEERS / "fla").exists(), reason="needs fla")
@pytest.mark.parametrize("order", [*wide("early"), *slow("late")])
def test_flas_own_models_train_on_a_cpu(order):
    result = python(PROGRAMS / "with_fla.py", order, path=PEERS, CUDA_VISIBLE_DEVICES="")
    assert "the installed package stays" in result.stdout


def test_an_empty_entry_of_the_path_stays():
    program = "import os, seqmix; seqmix.compat.install(); print(os.environ['PYTHONPATH'])"
    path = os.environ["PYTHONPATH"] + os.pathsep
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.stdout.decode().strip().endswith(os.pathsep + path)
