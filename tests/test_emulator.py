"""The emulator must fail a kernel that lacks a wait or a fence."""

import shutil

import pytest

from seqmix.runtime import hardware
from seqmix.verify import compare
from tests.support.targets import BF16, over, target

DELETIONS = {
    "the wait for V": ("head_forward.cu", "shared.barriers.values_loaded.wait(chunk);"),
    "the wait for the preparing warpgroup": ("head_forward.cu", "shared.barriers.prepared.wait(chunk);"),
    "the fence before the output's store": ("head_forward.cu", "fence_async_proxy();"),
    "the wait for the queries' norms": ("head_forward.cu", "shared.barriers.queries_measured.wait(chunk);"),
    "the fence after the barriers' initialisation": ("stream_k.cuh", "fence_async_proxy();"),
    "the release of a partial state": ("stream_k.cuh", "semaphore_release(&params.semaphores[ticket].handed_over, 1);"),
}


def plant(kernel, name, old, new, tmp_path, monkeypatch):
    for folder in (kernel.source.path.parent, *kernel.source.include):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / name).read_text()
    assert old in text
    (tmp_path / name).write_text(text.replace(old, new, 1))
    monkeypatch.setattr(kernel, "source", kernel.source._replace(path=tmp_path / kernel.source.path.name))


@over([target("hopper", "cpu", BF16)])
@pytest.mark.parametrize("deleted", DELETIONS)
def test_a_planted_fault_is_caught(target, deleted, tmp_path, monkeypatch):
    from seqmix.ops.delta.hopper.kernels import kernel

    forward, (name, statement) = kernel("head_forward", BF16, "general", prepared=False), DELETIONS[deleted]
    plant(forward, name, statement, ";", tmp_path, monkeypatch)
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=2))
    case = target.make.delta_rule(3, 200, backend="hopper", deterministic=True)
    try:
        caught = compare.misses(compare.errors(case), BF16)
    except AssertionError as error:
        caught = forward.name in str(error)
    assert caught


@over([target("hopper", "cpu", BF16)])
def test_a_phase_that_a_late_waiter_would_miss_is_caught(target, tmp_path, monkeypatch):
    from seqmix.ops.delta.hopper.kernels import kernel

    forward = kernel("head_forward", BF16, "plain", prepared=False)
    # The preparing warpgroup runs ahead, and can complete two phases of a single barrier.
    old, new = "values_loaded, prepared;", "values_loaded;\n  MBarriers<1> prepared;"
    plant(forward, "head_forward_producer.cuh", old, new, tmp_path, monkeypatch)
    with pytest.raises(AssertionError, match="deadlocked"):
        compare.errors(target.make.delta_rule(2, 400, sizes=(128, 128), backend="hopper", deterministic=True))
