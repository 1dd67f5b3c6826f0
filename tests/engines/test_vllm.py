"""The plugin inside vLLM's official wheel, on a CPU. `.ci/run` shows how to install that into .venv/vllm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}/.venv/vllm:{ROOT}/tests/engines/on_cpu",
    "SEQMIX_VLLM": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_KIMI_K3_GEMM_AR": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Nothing is reported or fetched, and the ranks meet on the loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Importing vLLM takes longer than a case, so each line shares a process.
RUNS = [
    ("qwen:prefix", "qwen:drafts", "kimi:prefix", "kimi:drafts", "qwen:prefix:drafts", "qwen:exact"),
    ("nemotron:ranks", "nemotron:prefix", "nemotron:drafts", "nemotron:refused", "kimi:refused"),
]
needs_vllm = pytest.mark.skipif(not (ROOT / ".venv/vllm/vllm").is_dir(), reason="vLLM is not in .venv/vllm")


def served(cases):
    command = [sys.executable, "-m", "tests.engines.serve", *cases]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    results = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    assert len(results) == len(cases), (done.stdout + done.stderr)[-4000:]
    return results


def assert_follows_transformers(result):
    modes, seen = result["case"].split(":")[1:], result.get("seen")
    if "refused" in modes:  # the model must still load
        assert result["states"] == [[]], result
        return
    assert result["same"] and result["error"] < 1e-4, result
    is_plain = "plain" in modes or {"prefix", "drafts"} <= set(modes)
    assert result["states"] == [["plain" if is_plain else "deferred"]] * (1 + ("ranks" in modes)), result
    assert (result["hits"] > 0) == ("prefix" in modes), result
    assert (seen.get("accepted drafts", 0) > 0) == ("drafts" in modes), result
    assert (seen.get("deterministic", 0) > 0) == ("exact" in modes), result
    if result["case"].startswith("qwen"):
        assert (seen.get("norms", 0) > 0) == ("exact" in modes), result


@needs_vllm
@pytest.mark.wide
@pytest.mark.parametrize("cases", RUNS, ids=["delta-rule", "mamba"])
def test_tokens_and_log_probabilities_follow_transformers(cases):
    for result in served(cases):
        assert_follows_transformers(result)


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen", "kimi", "nemotron"])
def test_every_mode(model):
    modes = "prefix:drafts", "plain", "plain:drafts", "exact", "exact:prefix", "compiled", "ranks", "refused"
    for result in served(tuple(f"{model}:{mode}" for mode in modes)):
        assert_follows_transformers(result)


def test_unless_asked_the_entry_point_imports_nothing():
    program = (
        "import sys; from importlib.metadata import entry_points\n"
        "(point,) = entry_points(group='vllm.general_plugins', name='seqmix')\n"
        "before = set(sys.modules); point.load()(); print(*set(sys.modules) - before)"
    )
    environment = {name: x for name, x in os.environ.items() if name != "SEQMIX_VLLM"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["seqmix_vllm"], done.stderr
