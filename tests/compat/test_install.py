"""Installing changes a whole process, so each test runs a program."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
# scripts/test puts fla here. In the environment itself, transformers' models would use it in every other test.
PEERS = Path(__file__).parents[2] / ".venv" / "peers"


def python(*arguments, path=None, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [os.environ["PYTHONPATH"], path])))
    inherited = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.mark.skipif(importlib.util.find_spec("fla") is not None, reason="fla is installed")
def test_a_program_runs_unchanged_with_none_of_the_packages(tmp_path):
    result = python(
        "-m", "seqmix", "run", PROGRAMS / "without_packages.py", "--help", "-k", HF_MODULES_CACHE=str(tmp_path)
    )
    assert "passed with --help -k" in result.stdout
    assert "flash_attn: seqmix stands in" in result.stderr


def test_a_module_runs_and_a_real_package_is_hidden(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise SystemExit('the real one')")
    (tmp_path / "program.py").write_text("import flash_attn; print(flash_attn.flash_attn_func.__module__)")
    result = python("-m", "seqmix", "run", "-m", "program", path=tmp_path)
    assert result.stdout.startswith("seqmix.compat") and "hides the installed" in result.stderr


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
@pytest.mark.parametrize("order", ["early", "late"])
def test_flas_own_models_train_on_a_cpu(order):
    result = python(PROGRAMS / "with_fla.py", order, path=PEERS, CUDA_VISIBLE_DEVICES="")
    assert "the installed package stays" in result.stdout


def test_an_empty_entry_of_the_path_stays():
    program = "import os, seqmix; seqmix.compat.install(); print(os.environ['PYTHONPATH'])"
    path = os.environ["PYTHONPATH"] + os.pathsep
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.stdout.decode().strip().endswith(os.pathsep + path)
