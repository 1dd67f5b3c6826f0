"""The emulator must fail a kernel that lacks a wait or a fence."""

import shutil

import pytest

from seqmix.verify import compare
from tests.support.targets import BF16, over, target

DELETIONS = {
    "the wait for V": ("shared.values_loaded[half].wait(chunk);", 0),
    "the wait for the preparing warpgroup": ("shared.prepared.wait(chunk);", 0),
    "the fence before the output's store": ("fence_shared_writes();", 0),
    "the fence after the barriers' initialisation": ("fence_shared_writes();", 1),
}


@over([target("hopper", "cpu", BF16)])
@pytest.mark.parametrize("deleted", DELETIONS)
def test_a_planted_fault_is_caught(target, deleted, tmp_path, monkeypatch):
    from seqmix.ops.delta.hopper.kernels import kernel

    forward, (statement, occurrence) = kernel("head_forward", BF16, False, False), DELETIONS[deleted]
    path = shutil.copytree(forward.source.path.parent, tmp_path / "sources") / forward.source.path.name
    parts = path.read_text().split(statement)
    assert len(parts) > occurrence + 1
    path.write_text(statement.join(parts[: occurrence + 1]) + ";" + statement.join(parts[occurrence + 1 :]))
    monkeypatch.setattr(forward, "source", forward.source._replace(path=path))
    case = target.make.delta_rule(1, 200, backend="hopper", deterministic=True)
    try:
        caught = compare.misses(compare.errors(case), BF16)
    except AssertionError as error:
        caught = forward.name in str(error)
    assert caught
