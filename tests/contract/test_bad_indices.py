"""What a GPU cannot refuse gives NaN in what it affects, and leaves the rest of the call right."""

import pytest
import torch

from seqmix.runtime import slots as host
from seqmix.verify import steps
from tests.support.serving import LAST, RECURRENT, SHORT, Paged, Served
from tests.support.targets import MAIN, over

pytestmark = pytest.mark.usefixtures("unchecked")
BRIEF = [2, 32, 33, 33, 35, 38]  # just long enough for a prefill's kernels
over_kinds = pytest.mark.parametrize("kind", ["conv", "kda", "mamba"])
over_lengths = pytest.mark.parametrize("bounds", [BRIEF, SHORT], ids=["prefill", "decode"])
NO_SNAPSHOTS = dict(snapshot_counts=[[1]] * 5)
# Changes to a `Served` batch, and the sequences that they spoil.
BAD_PLACES = {
    "slot": (dict(slots=[16, 1, 0, -1, 2]), [0]),
    "initial-slot": (dict(initial_slots=[3, 2**40, 0, 3, -1]), [1]),
    "written-twice": (dict(slots=[0, 1, 0, -1, 0]), [0, 4]),
    "read-by-another": (dict(initial_slots=[3, 1, 0, 3, 1]), [1, 4]),
    "snapshot-slot": (NO_SNAPSHOTS | dict(snapshot_slots=[[-1], [99], [99], [99], [-1]]), [1]),
    "snapshot-of-another": (NO_SNAPSHOTS | dict(snapshot_slots=[[2], [-1], [-1], [-1], [-1]]), [0, 4]),
    "snapshot-in-own-slot": (NO_SNAPSHOTS | dict(snapshot_slots=[[0], [-1], [-1], [-1], [-1]]), [0]),
}


def check_spoiled(served, out, spoiled, before):
    for sequence, slot in zip((0, 1, 4), LAST):
        own = out[:, served.bounds[sequence] : served.bounds[sequence + 1]]
        if sequence in spoiled:
            assert own.isnan().all()
            assert torch.equal(served.pool[slot].nan_to_num(), before[slot])
        else:
            served.target.close(own, served.definition(sequence)[0])


@over(MAIN)
@over_kinds
@over_lengths
def test_a_sequence_with_a_bad_slot_gives_nan_and_stores_nothing(target, kind, bounds):
    for places, spoiled in BAD_PLACES.values():
        served = Served(target, kind, bounds)
        before = served.pool.nan_to_num()
        check_spoiled(served, served.step(**places), spoiled, before)


@over(MAIN)
@over_kinds
def test_bad_slots_of_drafts(target, kind):
    for token_slots, spoiled in (
        ([9, 9, 4, 5, 77, 6, 7, 9, 9, 8, -1, 8, 9, 9], [0]),
        ([9, 9, 4, 5, -1, 6, 7, 9, 9, 7, -1, 8, 9, 9], [1, 4]),
    ):
        served = Served(target, kind, SHORT)
        before = served.pool.nan_to_num()
        check_spoiled(served, served.step(token_slots=[token_slots]), spoiled, before)


@over(MAIN)
@over_kinds
@pytest.mark.parametrize("most_compared", [1024, 0], ids=["in-the-kernel", "in-a-launch"])
def test_shared_slots_in_a_dense_batch(target, kind, most_compared, monkeypatch):
    monkeypatch.setattr(host, "_MOST_COMPARED", most_compared)
    case = RECURRENT[kind](target.make, 1, state=True)
    step = steps.as_step(case.with_(backend=target.backend))
    step = step.with_(**{name: x.repeat_interleave(4, 0) for name, x in step.floats.items() if x.dim() > 2})
    want = step(state=step["state"].clone())
    for places, spoiled in (
        (dict(slots=[0, 2, 2, 3]), [1, 2]),
        (dict(slots=[0, 1, 2, 3], initial_slots=[0, 3, 2, 3]), [1, 3]),
        (dict(initial_slots=[1, 1, 2, 9]), [0, 1, 3]),
    ):
        state = step["state"].clone()
        out = step(state=state, **{name: torch.tensor(x, device=target.device) for name, x in places.items()})
        right = [i for i in range(4) if i not in spoiled]
        assert out[spoiled].isnan().all()
        assert torch.equal(out[right], want[right])
        assert torch.equal(state[spoiled], step["state"][spoiled])


@over(MAIN)
@over_kinds
def test_a_snapshot_outside_its_sequence_is_nan(target, kind):
    served = Served(target, kind, BRIEF)
    served.pool[4:8] = 1
    counts, slots = [[31, 0], [-3, 1], [1, 1], [1, 1], [2**40, 1]], [[4, 5], [6, 8], [-1, -1], [-1, -1], [7, -1]]
    served.check(served.step(snapshot_counts=counts, snapshot_slots=slots), LAST | {8: (1, 1)})


@over(MAIN)
@over_kinds
@over_lengths
def test_the_boundaries_of_a_step(target, kind, bounds):
    served = Served(target, kind, bounds)
    before = served.pool.nan_to_num()
    assert served.step(cu_seqlens=[*bounds[:3], 1, *bounds[4:]]).isnan().all()
    assert torch.equal(served.pool.nan_to_num(), before)
    for tail in (-1, 0):
        served = Served(target, kind, bounds)
        places = dict(slots=[0, 1, 0, -1, 2, 0, 0], initial_slots=[3, 1, 0, 3, -1, 0, 0])
        served.check(served.step(cu_seqlens=[*bounds, tail, tail], **places), LAST)


@over(MAIN)
def test_a_full_cache_and_stray_pages_touch_nothing_else(target):
    paged = Paged(target, [40, 1, 40, 1, 40, 1], [100] * 6, 16)
    paged.given["lengths"][:2] = 384
    paged.given["pages"][2:] = torch.tensor([[2**30], [2**30], [-7], [-1]])
    before = paged.given["k_cache"].nan_to_num()
    out, _ = paged.step()
    assert out[:, 1:83].isnan().all()
    assert (out[:, 83:] == 0).all()
    assert torch.equal(paged.given["k_cache"].nan_to_num(), before)


@over(MAIN)
@pytest.mark.parametrize("page", [-1, 2**20])
def test_a_missing_page_gives_nan_only_if_it_is_in_use(target, page):
    paged = Paged(target, [40, 1, 40, 1], [200] * 4, 16, window=100)
    want, _ = paged.step()
    paged.given["pages"][:2, 9] = paged.given["pages"][2:, 5] = paged.given["pages"][2:, 20] = page
    out, lse = paged.step()
    assert out[:, 1:42].isnan().all()
    assert lse[..., 1:42].isnan().all()
    assert torch.equal(out[:, 42:], want[:, 42:])


@over(MAIN)
def test_two_new_keys_in_one_place_give_nan(target):
    paged = Paged(target, [1, 1, 1, 20], [70, 70, 71, 70], 16)
    want, _ = paged.step()
    paged.given["pages"][1, 4] = paged.given["pages"][0, 4]
    out, _ = paged.step()
    assert out[:, 1:3].isnan().all()
    assert torch.equal(out[:, 3:], want[:, 3:])


@over(MAIN)
def test_the_boundaries_of_attentions_step(target):
    paged = Paged(target, [40, 1, 0, 0], [100] * 4, 16)
    before = paged.given["k_cache"].nan_to_num()
    assert all(x.isnan().all() for x in paged.step(cu_seqlens=paged.given["lengths"].new_tensor([1, 41, 9, 42, 42])))
    assert torch.equal(paged.given["k_cache"].nan_to_num(), before)
    paged.check(*paged.step(cu_seqlens=paged.given["lengths"].new_tensor([1, 41, 42, -1, 0])))
