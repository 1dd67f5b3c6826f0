import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import seqmix
from seqmix.bench import peers, runner, timing
from seqmix.cli import app
from seqmix.ops.scan import eager
from seqmix.runtime import backends
from seqmix.verify import compare, full
from seqmix.verify.cases import Maker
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


@pytest.mark.wide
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


@pytest.mark.wide
@pytest.mark.parametrize("workload", runner.workloads(torch.device("cuda"), False), ids=lambda x: x.name)
def test_each_workload_passes_its_check_and_has_a_floor(workload, monkeypatch):
    monkeypatch.setattr(runner, "_CPU_SHRINK", 128)
    monkeypatch.setattr(timing, "measure", lambda call, device: timing.Timing(None, 1, None, None))
    (record,) = runner.run(workload, torch.device("cpu"), timing.Ceilings(1, 1), None, with_peers=False)
    assert "failure" not in record
    assert record["forward"]["floor_ms"] > 0


def test_bench_checks_the_size_that_it_times(monkeypatch):
    forward = eager.forward

    def wrong_when_large(p):
        out, final = forward(p)
        return [out * (1.01 if p.inputs.shape[2] > 1000 and out.dtype != torch.float64 else 1), final]

    monkeypatch.setattr(eager, "forward", wrong_when_large)
    result = run("bench", "-k", "scan-wide")
    assert result.exit_code == 1
    assert "wrong out" in result.output


@pytest.mark.parametrize(("token", "gap", "passes"), [(1, 0.005, True), (1, 0.05, False), (4000, 0.002, False)])
def test_bench_measures_a_query_s_error_against_its_neighbours(token, gap, passes):
    want = Maker().normal(1, 4096, 2, 64) / torch.arange(1, 4097)[:, None, None].sqrt()
    want[:, token] = 0  # its terms cancel
    got = want.clone()
    got[:, token] += gap
    bound = compare.ROW_FACTOR * compare.TOLERANCES[torch.bfloat16]
    assert (full.worst_row_among_neighbours(got, want) <= bound) == passes


@pytest.mark.parametrize(("error", "status", "records"), [(MemoryError, 1, 3), (KeyboardInterrupt, 130, 1)])
def test_bench_keeps_what_it_has(error, status, records, tmp_path, monkeypatch):
    measure = runner.run

    def failing(workload, *rest):
        if workload.name == "scan-long":
            raise error
        return measure(workload, *rest)

    monkeypatch.setattr(runner, "run", failing)
    filters = ["-k", "scan-wide", "-k", "scan-long", "-k", "scan-short"]
    assert run("bench", *filters, "--json", str(tmp_path / "out.json")).exit_code == status
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(results) == records
    assert "forward" in results[0]


def test_bench_names_a_bad_variable_or_path(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for option, path in (("--json", "x" * 300), ("--plot", "file/below")):
        result = run("bench", option, str(tmp_path / path))
        assert (result.exit_code, option in result.output) == (2, True)
    monkeypatch.setenv("SEQMIX_BACKEND", "cuda")
    result = run("bench")
    assert (result.exit_code, "SEQMIX_BACKEND" in result.output) == (2, True)


@pytest.mark.parametrize("figure", [None, 0])
def test_bench_shows_a_report_that_lacks_figures(figure, tmp_path):
    timed = dict(kernel_ms=1.0, wall_ms=2.0, host_us=30.0, peak_mib=4.0, floor_ms=0.5)
    lacking = [timed | {key: figure} for key in timed] + [dict.fromkeys(timed, figure)]
    results = [dict(workload="w", library="seqmix", error=figure, forward=x, forward_backward=timed) for x in lacking]
    report = dict(format=1, machine=dict(device="d", torch="2"), results=results)
    (path := tmp_path / "in.json").write_text(json.dumps(report | {"ceilings": dict(bytes_per_second=figure, flops=1)}))
    result = run("bench", "--load", str(path), "--plot", str(tmp_path / "plots"))
    assert result.exit_code == 0
    assert "30 / 30" in result.output


def test_check_prints_whole_messages(monkeypatch):
    monkeypatch.setattr(eager, "forward", mock.Mock(side_effect=RuntimeError("long " * 50 + "end")))
    assert "long " * 50 + "end" in CliRunner().invoke(app, ["check"], env={"COLUMNS": "80"}).output


@pytest.mark.parametrize(
    "name", ["gdn-layer", "kda-bounded", "delta-train", "gla", "lightning", "ssd-granite", "mamba1-jamba-time-last"]
)
def test_adapters_pass_a_peer_the_same_problem(name, monkeypatch):
    """seqmix's versions of the peers' functions take their place."""
    monkeypatch.setitem(sys.modules, "fla.ops", seqmix.compat.fla)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", seqmix.compat.mamba_ssm)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", seqmix.compat.mamba_ssm)
    workload = next(x for x in runner.workloads(torch.device("cpu"), False) if x.name == name)
    case = workload.build(Maker(), 128)
    served = [x.adapt(case) for x in peers.PEERS if x.operator == case.operator and x.name in ("fla", "mamba-ssm")]
    (function,) = filter(None, served)
    torch.testing.assert_close(function(**case.floats), case())


def test_a_peers_picks_are_compared_in_any_order():
    ours = torch.tensor([[0, 1, -1], [2, 5, 9]])
    assert runner._distance(torch.tensor([[1, -1, 0], [9, 2, 5]]), ours) == 0
    assert runner._distance(torch.tensor([[1, -1, 0], [7, 2, 5]]), ours) == pytest.approx(1 / 5)


@pytest.mark.wide
def test_check_runs_its_jobs_in_other_processes_where_there_is_a_gpu():
    program = "import torch; torch.cuda.device_count = lambda: 1; from seqmix.cli import app; app(['check'])"
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "25 passed" in result.stdout, result.stderr
