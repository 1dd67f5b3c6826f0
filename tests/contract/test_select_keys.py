"""`select_keys`. On small integers every dtype's scores are exact, so the picks must be the definition's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.ops.select.triton import chunks
from seqmix.verify import oracle
from tests.support.serving import doubled
from tests.support.targets import HALVES, MAIN, ON_GPU, large, over


def exact(target, *sizes, **options):
    case = target.make.select_keys(*sizes, **options, backend=target.backend)
    return case.with_(**{name: x.round() for name, x in case.floats.items()})


def definition(case):
    return oracle.select_keys(**doubled(case.arguments))


FAMILIES = {
    "token": dict(lengths=(13, 1200), heads=64, size=128, count=300),
    "long": dict(lengths=(3, 11003), heads=8, size=32, count=2048, first=3, last=70),
    "few-heads": dict(batch=2, lengths=(37, 200), heads=12, size=72, count=64, weighted=False),
    "strided": dict(lengths=(150, 37), heads=16, count=9, stride=4),
    "unfinished-key": dict(lengths=(150, 38), heads=16, count=9, stride=4),
    "late-and-strided": dict(lengths=(10, 100), heads=4, size=256, count=9, stride=4, weighted=False),
    "m3": dict(lengths=(20, 900), heads=4, groups=4, count=3, pool=128, last=1, relu=False, weighted=False),
    "odd-pools": dict(lengths=(70, 70), heads=2, count=4, pool=3, first=1),
    "kolibri": dict(lengths=(20, 400), heads=12, count=40, first=4, last=8, confined=(3, 16), weighted=False),
    "groups": dict(lengths=(30, 90), heads=32, groups=2, count=17, confined=(30, 1)),
    "packed": dict(lengths=(100, 25), bounds=[2, 7, 7, 61, 98], count=5, stride=4),
    "ranges": dict(batch=2, lengths=(70, 200), count=8, ranges=True),
    "pooled-ranges": dict(batch=2, lengths=(70, 200), heads=1, count=3, pool=8, ranges=True),
    "all-win": dict(lengths=(30, 30), count=64),
    "no-keys": dict(lengths=(3, 0), count=2, stride=4),
    "no-queries": dict(lengths=(0, 9)),
}


@over(HALVES)
@pytest.mark.parametrize("family", FAMILIES)
def test_picks_what_the_definition_picks(target, family):
    case = exact(target, **FAMILIES[family])
    assert torch.equal(case(), definition(case))


@over(MAIN)
def test_a_chunk_of_queries_at_a_time(target, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RANKS", 1)
    case = exact(target, 2, (150, 150), confined=(2, 16))
    assert torch.equal(case(), definition(case))


@over(MAIN)
@settings(max_examples=10)
@given(st.sampled_from([1, 5, 4500]), st.integers(1, 40), st.sampled_from([1e-30, 1.0, 1e30]), st.integers(0, 9))
def test_ties_go_to_the_lower_index_and_nan_wins(target, keys, count, size, seed):
    choices = target.tensor([-torch.inf, -size, -0.0, 0.0, size, size * 1.01, torch.inf, torch.nan])
    chances = torch.tensor([9.0, 9, 9, 9, 1, 1, 0.01, 0.01]) ** (seed - 1)
    drawn = torch.multinomial(chances, keys, True, generator=torch.Generator().manual_seed(seed))
    k = torch.zeros(1, keys, 16, dtype=target.dtype, device=target.device)
    k[0, :, 0], q = choices[drawn], torch.eye(16).to(k)[None, :1, None]
    want = k[0, :, 0].cpu().sort(descending=True, stable=True).indices[:count].sort().values.tolist()
    got = seqmix.select_keys(q, k, count=count, relu=False, backend=target.backend)
    assert got.flatten().tolist() == want + [-1] * (count - len(want))


@over(MAIN)
def test_nan_in_a_key_that_a_query_does_not_see_changes_nothing(target):
    case = exact(target, 1, (100, 100), bounds=[0, 40, 100], count=9)
    want = case()
    case["k"][:, 30:40] = torch.nan
    got = case()
    assert torch.equal(got[:, :30], want[:, :30]) and torch.equal(got[:, 40:], want[:, 40:])
    assert (got[0, 30:39] == 30).any(2).all()


@over(MAIN)
@pytest.mark.parametrize("page_size", [None, 24])
@pytest.mark.parametrize("stride", [1, 4])
def test_on_a_cache(target, page_size, stride):
    whole, tokens, bounds = exact(target, 3, (9, 240), 16, count=30, stride=stride), [240, 9, 131], [0, 1, 8, 10]
    k, given = whole["k"].clone(), dict(lengths=torch.tensor(tokens, device=target.device))
    for own, n in zip(k, tokens):
        own[n // stride :] = torch.nan
    if page_size:
        order = torch.randperm(30, device=target.device)
        k, given["pages"] = k.view(30, page_size, -1)[order], order.argsort().view(3, 10)
    spans = [(i, slice(bounds[i + 1] - bounds[i])) for i in range(3)]
    given |= {name: torch.cat([whole[name][at] for at in spans])[None] for name in ("q", "weights")}
    got = whole(**given, k=k, cu_seqlens=target.make.boundaries(bounds))
    for i, own in spans:
        end = torch.arange(tokens[i] - own.stop + 1, tokens[i] + 1, device=target.device) // stride
        alone = {name: whole[name][i, None, own] for name in ("q", "weights")} | {"k": whole["k"][i, None]}
        want = definition(whole.with_(**alone, key_ranges=torch.stack([end * 0, end], 1)[None]))
        assert torch.equal(got[:, bounds[i] : bounds[i + 1]], want)


@over(MAIN)
def test_bad_lengths_pages_boundaries_and_picks(target, request):
    case = exact(target, 5, (1, 16), count=4, confined=(2, 1))
    pages = torch.tensor([[0, 1], [2, 9], [-1, -1], [3, 4], [0, 1]], device=target.device)
    lengths, picks = pages.new_tensor([20, 20, 20, 33, 20]), case["within"][0].clone()
    picks[4] = 20
    bad = {"pages": dict(pages=pages, lengths=lengths.clamp(max=20)), "lengths": dict(pages=pages, lengths=lengths)}
    for name, changes in (bad | {"within": dict(within=(picks, 1))}).items() if target.device == "cpu" else ():
        with pytest.raises(ValueError, match=f"^{name}"):
            case(**changes)
    request.getfixturevalue("unchecked")
    assert case(pages=pages, lengths=lengths, within=(picks, 1))[1:, 0, 0].tolist() == [
        [n] * 4 for n in (-2, -1, -2, -2)
    ]
    assert (exact(target, bounds=[0, 50, 20])() == -2).all()


@over(MAIN)
def test_compiles_and_maps(target, monkeypatch):
    monkeypatch.undo()  # Dynamo would trace the allocators that fill memory with NaN
    torch.compiler.reset()
    compiled = torch.compile(seqmix.select_keys, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((40, "default"), (50, "fail_on_recompile")):
        case = exact(target, 1, (length, length // 4), bounds=[0, 9, length], stride=4, count=3, confined=(2, 2))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(**case.arguments | {"q": case["q"].requires_grad_()}), case())
    q = torch.stack([case["q"], -case["q"]])
    assert torch.equal(torch.vmap(lambda q: case(q=q))(q)[1], case(q=q[1]))


@over(ON_GPU)
@large
def test_memory_is_linear_in_the_length(target):
    case = exact(target, 1, (40000, 40000), 8, 32, count=64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = case()
    assert torch.cuda.max_memory_allocated() - before < 2**29
    late = case.with_(q=case["q"][:, -9:], weights=case["weights"][:, -9:])
    assert torch.equal(got[:, -9:], definition(late)) and torch.equal(got, case())


@pytest.mark.parametrize(
    "change",
    [
        {"count": 0},
        {"groups": 3},
        {"first": 21},
        {"last": 21},
        {"pool": 0},
        {"stride": 1.5},
        {"within": 3},
        {"k": torch.ones(1, 70, 9)},
    ],
    ids=lambda x: next(iter(x)),
)
def test_bad_arguments_are_named(change):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} .*got "):
        MAIN[0].values[0].make.select_keys()(**change)
