import json

import pytest
from typer.testing import CliRunner

from seqmix.cli import app
from seqmix.ops.scan import eager
from seqmix.runtime import backends
from tests.support.targets import GPU

pytestmark = pytest.mark.skipif(GPU, reason="on a GPU the commands are run at full size, by hand")


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    monkeypatch.setattr(backends, "unavailable", lambda name, device: None if name == "eager" else "no GPU")


@pytest.fixture
def broken_scan(monkeypatch):
    backward = eager.backward
    monkeypatch.setattr(eager, "backward", lambda *args: {name: x * 1.01 for name, x in backward(*args).items()})


def run(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})


def test_check_passes_and_prints_versions():
    result = run("check")
    assert result.exit_code == 0
    assert "torch 2." in result.output
    assert "0 failed" in result.output


def test_a_wrong_gradient_fails_both_commands(broken_scan):
    for arguments in (["check"], ["bench", "-k", "scan-short"]):
        result = run(*arguments)
        assert result.exit_code == 1
        assert "d_gates" in result.output


def test_bench_filters_and_writes_json(tmp_path):
    assert run("bench", "-k", "scan-wide", "-k", "attn-dropout", "--json", str(tmp_path / "out.json")).exit_code == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format"] == 1
    rows = [(record["workload"], record["library"]) for record in report["results"]]
    assert rows == [("attn-dropout", "seqmix"), ("attn-dropout", "PyTorch"), ("scan-wide", "seqmix")]
    for record in report["results"]:
        assert 0 < record["forward"]["floor_ms"] < record["forward_backward"]["floor_ms"]
        assert record["forward"]["wall_ms"] > 0


@pytest.mark.parametrize(
    "arguments", [("--filter", "nothing"), ("--json", "/no/such/folder/x.json"), ("--backend", "triton")]
)
def test_bench_names_a_bad_option(arguments):
    result = run("bench", *arguments)
    assert result.exit_code == 2
    assert arguments[0] in result.output


def test_bench_draws_what_it_measured_or_loaded(tmp_path):
    filters = ["-k", "attn-dropout", "-k", "gdn-heads-2", "-k", "gdn-heads-8"]
    measured = run("bench", *filters, "--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "first"))
    loaded = run("bench", "--load", str(tmp_path / "out.json"), "--plot", str(tmp_path / "second"))
    assert (measured.exit_code, loaded.exit_code) == (0, 0)
    assert "gdn-heads-8" in loaded.output
    for name in ("peers.png", "sweeps.png"):
        picture = (tmp_path / "first" / name).read_bytes()
        assert picture.startswith(b"\x89PNG")
        assert picture == (tmp_path / "second" / name).read_bytes()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1}'])
def test_bench_refuses_a_file_that_is_no_report(text, tmp_path):
    (tmp_path / "other.json").write_text(text)
    result = run("bench", "--load", str(tmp_path / "other.json"))
    assert result.exit_code == 2
    assert "--load" in result.output
