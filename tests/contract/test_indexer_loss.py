"""The indexer's loss."""

import pytest

import seqmix
from seqmix.verify import compare
from tests.support.targets import HALVES, MAIN, over

FAMILIES = {
    "token": dict(length=20, heads=(72, 1), size=576, index_heads=64, index_size=128, count=9),
    "blocks": dict(batch=2, heads=(4, 2), stride=4, block=4, weighted=False, index_size=256),
    "entries": dict(stride=4, bounds=[1, 30, 30, 69]),
    "packed-blocks": dict(stride=4, block=4, bounds=[1, 30, 30, 69], deterministic=True),
    "pools": dict(heads=(4, 2), groups=2, index_heads=2, pool=16, block=16, count=2, relu=False, weighted=False),
    "ranges": dict(batch=2, ranges=True),
}


@over(HALVES)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_definition(target, family):
    target.check(target.make.indexer_loss(**FAMILIES[family]))


@over(MAIN)
def test_the_mean_is_over_the_tokens_in_a_sequence_and_trains_only_the_indexer(target):
    case = target.make.indexer_loss(bounds=[5, 30, 65])
    case = case.with_(**{name: x.requires_grad_() for name, x in case.floats.items()}, backend=target.backend)
    (mean := case(reduction="mean")).backward()
    target.close(mean, case().sum() / 60)
    assert [name for name, x in case.floats.items() if x.grad is not None] == ["index_q", "index_k", "weights"]


@over(MAIN)
def test_an_indexer_that_equals_the_one_head_has_no_loss(target):
    q, k = target.make.normal(1, 50, 1, 32) / 4, target.make.normal(1, 50, 1, 32)
    indices = seqmix.select_keys(q, k[:, :, 0], count=9, relu=False)
    lse = seqmix.sparse_attention(q, k, k, indices, scale=1.0, return_lse=True)[1]
    options = dict(q=q, k=k, lse=lse, relu=False, backend=target.backend)
    assert abs(seqmix.indexer_loss(q, k[:, :, 0], None, indices, scale=1.0, **options)) < 1e-5
    assert seqmix.indexer_loss(q, k[:, :, 0], None, indices, scale=2.0, **options) > 1e-2


@over(MAIN)
@pytest.mark.usefixtures("unchecked")
def test_an_index_out_of_range_gives_nan(target):
    case = target.make.indexer_loss().with_(backend=target.backend)
    case["indices"][0, 9, 0, 0] = 70
    found = compare.evaluate(case)
    assert found["out"].isnan().nonzero().tolist() == [[0, 9, 0]] and found["d_index_q"][0, 9].isnan().all()
