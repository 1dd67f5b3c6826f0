"""The emulator must fail a kernel that lacks a wait or a fence."""

import shutil

import pytest

from seqmix.runtime import hardware
from seqmix.verify import compare
from tests.support.targets import BF16, over, target

DELETIONS = {
    "the wait for V": ("head_forward.cu", "shared.barriers.values_loaded[wg].wait(chunk);"),
    "the wait for the preparing warpgroup": ("head_forward.cu", "shared.barriers.prepared.wait(chunk);"),
    "the fence before the output's store": ("head_forward.cu", "fence_async_proxy();"),
    "the fence after the barriers' initialisation": ("stream_k.cuh", "fence_async_proxy();"),
    "the release of a partial state": ("stream_k.cuh", "semaphore_release(&params.semaphores[ticket].handed_over, 1);"),
}


@over([target("hopper", "cpu", BF16)])
@pytest.mark.parametrize("deleted", DELETIONS)
def test_a_planted_fault_is_caught(target, deleted, tmp_path, monkeypatch):
    from seqmix.ops.delta.hopper.kernels import kernel

    forward, (name, statement) = kernel("head_forward", BF16, "general", prepared=False), DELETIONS[deleted]
    for folder in (forward.source.path.parent, *forward.source.include):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / name).read_text()
    assert statement in text
    (tmp_path / name).write_text(text.replace(statement, ";", 1))
    monkeypatch.setattr(forward, "source", forward.source._replace(path=tmp_path / "head_forward.cu"))
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=2))
    case = target.make.delta_rule(3, 200, backend="hopper", deterministic=True)
    try:
        caught = compare.misses(compare.errors(case), BF16)
    except AssertionError as error:
        caught = forward.name in str(error)
    assert caught
