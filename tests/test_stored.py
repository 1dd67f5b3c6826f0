"""The files in stored/ were written by the releases in their names."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import seqmix
from seqmix.cli import app

STORED = Path(__file__).parent / "stored"
LAYERS = {"0.1.0": ["Attention", "DeltaNet", "GatedDeltaNet", "KimiDeltaAttention", "RGLRU"]}
LAYERS["0.2.0"] = [*LAYERS["0.1.0"], "Mamba2"]


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in LAYERS for name in LAYERS[release]])
def test_a_state_dict_loads_and_gives_its_outputs(release, name):
    stored = torch.load(STORED / f"layers-{release}.pt")
    own = stored["layers"][name]
    layer = getattr(seqmix.nn, name)(8, 2, **own["options"])
    layer.load_state_dict(own["state_dict"])
    torch.testing.assert_close(layer(stored["x"]), own["out"])


@pytest.mark.parametrize("release", LAYERS)
def test_a_report_loads_whole(release, tmp_path):
    old, new = STORED / f"report-{release}.json", tmp_path / "report.json"
    result = CliRunner().invoke(app, ["bench", "--load", str(old), "--json", str(new), "--plot", str(tmp_path)])
    assert result.exit_code == 0, result.output
    assert "scan-short" in result.output and (tmp_path / "peers.png").exists()
    assert json.loads(new.read_text()) == json.loads(old.read_text())
