import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.targets import slow, wide

ROOT = Path(__file__).parent.parent


def train(*arguments):
    command = [sys.executable, ROOT / "examples" / "train_hybrid.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("layers", [*wide([]), *slow(["--layer", "mamba"])], ids=["usual", "mamba"])
def test_the_held_out_loss_falls(layers):
    result = train("--steps", "30", "--batch", "8", "--length", "64", *layers)
    losses = [float(value) for value in re.findall(r"held-out (\S+)", result.stdout)]
    assert losses[-1] < 0.65 * losses[0], result.stderr


def test_a_short_text_is_refused(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    result = train(tmp_path / "short.txt")
    assert result.returncode == 2
    assert "TEXT" in result.stderr


def test_served_requests_equal_those_run_alone():
    result = subprocess.run([sys.executable, ROOT / "examples" / "serve_hybrid.py"], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("same as alone") == 4, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 0), pytest.param(["--no-deterministic"], 1, marks=pytest.mark.wide)],
    ids=["exact", "usual"],
)
def test_decoding_gives_trainings_bits_only_if_deterministic(flags, status):
    command = [sys.executable, ROOT / "examples" / "exact_decoding.py", "--steps", "20", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    counts = re.findall(r"([\d,]+) of", result.stdout)
    assert result.returncode == status and len(counts) == 5, result.stdout + result.stderr
    assert (set(counts) == {"0"}) == (status == 0)
