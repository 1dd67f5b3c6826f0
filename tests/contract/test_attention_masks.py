"""`key_ranges` and `key_mask`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seqmix.ops.attention.hopper import config
from seqmix.verify import compare
from tests.support.targets import BF16, HALVES, MAIN, ON_GPU, over, target

PACKED = dict(lengths=(300, 290), bounds=[1, 1, 150, 150, 160, 295], bounds_k=[0, 9, 200, 200, 200, 290])
CASES = {
    "each-row-its-own": dict(batch=2, lengths=(150, 300), ranges="rows", return_lse=True),
    "runs": dict(lengths=(400, 700), heads=(2, 1), sizes=(128, 128), ranges="runs"),
    "key-mask": dict(batch=2, lengths=(200, 520), heads=(1, 1), holes=True, causal=True),
    "packed": dict(**PACKED, ranges="runs", holes=True),
    "blocks": dict(lengths=(300, 520), heads=(1, 1), ranges="runs", holes=True, blocks=(128, 128)),
    "everything": dict(
        **PACKED, heads=(4, 2), sizes=(40, 24), ranges="rows", holes=True, causal=True, window=100, softcap=3.0,
        alibi=True, sinks=True, dropout=0.25, blocks=(16, 32), mask_planes=(5, 4), return_lse=True,
    ),
    "all-that-hopper-serves": dict(
        **PACKED, heads=(4, 2), ranges="rows", holes=True, causal=True, window=100, softcap=3.0, sinks=True,
        dropout=0.25, blocks=(128, 128), mask_planes=(5, 4), return_lse=True,
    ),
    "192-channels": dict(lengths=(140, 200), heads=(2, 1), sizes=(192, 192), ranges="rows", holes=True),
    "256-and-128-channels": dict(lengths=(140, 200), heads=(2, 1), sizes=(256, 128), holes=True),
}  # fmt: skip


def ranges_of(target, firsts, ends):
    return torch.stack(torch.broadcast_tensors(torch.as_tensor(firsts), torch.as_tensor(ends)), -1)[None].to(
        target.device
    )


@over(HALVES)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_definition(target, name):
    target.check(target.make.attention(**CASES[name]))


@over(MAIN)
@settings(max_examples=8)
@given(st.integers(1, 200), st.integers(1, 300), st.integers(0, 1000), st.booleans())
def test_random_ranges(target, queries, keys, seed, causal):
    make = target.make
    make.generator.manual_seed(seed)
    target.check(make.attention(1, (queries, keys), (1, 1), ranges="runs", holes=True, causal=causal), floor=0.1)


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128)], ids=str)
def test_only_the_queries_with_short_ranges_take_turns(target, sizes, monkeypatch):
    """Tiles of queries that span few keys, many and none, which each get their dQ in another way."""
    monkeypatch.setattr(config, "_MOST_ORDERED_KEYS", 270)
    token = torch.arange(500)
    reach = torch.tensor([200, 500, 0, 20])[token // 64 % 4]
    case = target.make.attention(2, (500, 500), (2, 1), sizes, holes=True)
    target.check(case.with_(key_ranges=ranges_of(target, token + 1 - reach, token + 1).expand(2, -1, -1)))


@over(MAIN)
def test_ranges_spell_the_other_options(target):
    case, token = target.make.attention(1, (300, 300), (1, 1)), torch.arange(300)
    firsts = torch.maximum(token - 99, 130 * (token >= 130))
    got = target.evaluate(case.with_(key_ranges=ranges_of(target, firsts, token + 1).int()))
    want = target.evaluate(case.with_(causal=True, window=100, cu_seqlens=target.make.boundaries([0, 130, 300])))
    for name in want:
        target.close(got[name], want[name])


@over(MAIN)
def test_empty_reversed_and_huge_ranges(target):
    firsts, ends = [3, 5, -(2**62), 2**62, 2**32], [3, 2, 2**62, 2**63 - 1, 2**32 + 4]
    case = target.make.attention(1, (5, 9), key_ranges=ranges_of(target, firsts, ends), return_lse=True)
    target.check(case)
    assert (target.evaluate(case)["out"].abs().sum((0, 2, 3)) > 0).tolist() == [False, False, True, False, False]


@over(MAIN)
@pytest.mark.parametrize("hidden_by", ["key_mask", "key_ranges"])
def test_the_nan_of_a_key_that_nobody_sees_stays_out(target, hidden_by):
    case, key, query = target.make.attention(1, (140, 400), (2, 1)), torch.arange(400), torch.arange(140)
    hidden = ((key < 3) | ((key >= 150) & (key < 333)) | (key >= 399)).to(target.device)
    ranges = ranges_of(target, torch.where(query % 3 == 0, 3, 333), torch.where(query % 3 == 0, 150, 399))
    case = case.with_(**{hidden_by: ~hidden[None] if hidden_by == "key_mask" else ranges})
    want = compare.expected(case)
    case["k"][:, hidden], case["v"][:, hidden] = torch.nan, torch.inf
    got = target.evaluate(case)
    for name in want:
        target.close(got[name], want[name])


@over(MAIN)
def test_tiles_outside_the_ranges_are_skipped_in_both_directions(target):
    """The middle queries and keys see only each other, so their NaN spreads unless whole tiles are left out."""
    token = torch.arange(384)
    middle = (token >= 128) & (token < 256)
    case = target.make.attention(1, (384, 384), (1, 1), key_ranges=ranges_of(target, 128 * middle, 128 + 128 * middle))
    want, outside = compare.expected(case), ~middle.to(target.device)
    for name in "qkv":
        case[name][:, 128:256] = torch.nan
    for name, got in target.evaluate(case).items():
        target.close(got[:, outside], want[name][:, outside])


@over(MAIN)
def test_masks_in_other_strides(target):
    case = target.make.attention(2, (70, 70), ranges="rows", holes=True)
    shared = case["key_ranges"][:1].mT.contiguous().mT.expand(2, -1, -1)
    target.check(case.with_(key_ranges=shared, key_mask=case["key_mask"].T.contiguous().T))
