"""On Hopper, Stream-K cuts state passes so that each SM gets an equal share. That must change no bit."""

import pytest
import torch

from seqmix.runtime import hardware
from seqmix.runtime.plans import executor
from tests.support.streams import Streams
from tests.support.targets import BF16, FP16, FP16_ON_GPU, ON_GPU, over, target

BOUNDS = [3, 3, 330, 331, 470]
CASES = {
    "gdn": lambda make: make.delta_rule(3, 200, (1, 2), state=True),
    "gdn-packed-slices": lambda make: make.delta_rule(1, 480, (1, 1), (96, 192), state=True, bounds=BOUNDS),
    "kda-packed": lambda make: make.delta_rule(1, 480, (2, 2), gate="channel", state=True, bounds=BOUNDS),
    "linear": lambda make: make.linear_attention(5, 300, (1, 2), state=True, gate="dt"),
    "linear-packed": lambda make: make.linear_attention(1, 480, (1, 3), state=True, bounds=BOUNDS),
}


def on_processors(count, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=count))
    for limit in ("_BUSY", "_MOST_PACKED_TILES"):
        monkeypatch.setattr(f"seqmix.chunked.hopper.scheduler.{limit}", 99)
    executor.forget()


@over([target("hopper", "cpu", BF16), ON_GPU[1], FP16_ON_GPU[1]])
@pytest.mark.parametrize("name", CASES)
def test_cut_state_passes_give_the_bits_of_whole_ones(target, name, monkeypatch):
    case = CASES[name](target.make).with_(deterministic=True)
    whole = target.evaluate(case)
    on_processors(4, monkeypatch)
    assert all(torch.equal(x, whole[name]) for name, x in target.evaluate(case).items())


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("name", ["gdn-packed-slices", "linear-packed"])
def test_segments_are_shared_out_too(target, name, monkeypatch):
    on_processors(6, monkeypatch)
    for operator in ("delta", "linear"):
        monkeypatch.setattr(f"seqmix.ops.{operator}.hopper.config.segment_length", lambda *sizes: 128)
    target.check(CASES[name](target.make))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("kind", ["mamba-wide", "gdn-wide", "kda-wide"])
def test_snapshots_are_stored_wherever_a_share_ends(target, kind, monkeypatch):
    """A packed sequence may have a spare chunk id, so that a share ends between its last token and its end."""
    lengths, kept = [65, 64, 192, 64], []
    places = dict(snapshot_counts=[[n // 2, n] for n in lengths], snapshot_slots=[[i, 4 + i] for i in range(4)])
    streams = Streams(target, kind, 4, 192, size=128, deferred=False, pages=12)
    for processors in (132, 9, 13) if target.device == "cpu" else (132, *range(4, 24)):
        on_processors(processors, monkeypatch)
        monkeypatch.setattr("seqmix.chunked.hopper.scheduler._SPLIT_MOST_TILES", 0)
        streams.memory.fill_(255)
        streams.done = [0] * 4
        streams.feed(lengths, **places)
        kept.append(streams.state.clone())
    assert all(torch.equal(x, kept[0]) for x in kept)


@over([target("hopper", "cpu", FP16), FP16_ON_GPU[1]])
def test_a_cta_group_sums_in_float16(target):
    target.check(target.make.delta_rule(1, 100, (1, 3), bounds=[0, 30, 100]))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("name", ["gdn-packed-slices", "linear-packed"])
def test_boundaries_that_fall_leave_no_block_waiting(target, name, monkeypatch, unchecked):
    on_processors(4, monkeypatch)
    case = CASES[name](target.make)
    results = target.evaluate(case.with_(cu_seqlens=target.make.boundaries([400, 90, 9999, -5, 200])))
    assert results["out"].isnan().all()
