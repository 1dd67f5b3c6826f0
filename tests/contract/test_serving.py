"""The steps on ragged batches: prefills beside decodes, on pools and paged caches."""

import pytest
import torch

import seqmix
from seqmix.runtime import backends, hardware
from tests.support.serving import LAST, LONG, SHORT, Paged, Served, over_recurrent
from tests.support.targets import BF16, HALVES, MAIN, ON_GPU, over, target

FP8 = torch.float8_e4m3fn


@over(HALVES)
@over_recurrent
@pytest.mark.parametrize("bounds", [LONG, SHORT], ids=["prefill", "decode"])
def test_a_ragged_batch_on_a_pool(target, kind, bounds):
    served = Served(target, kind, bounds, BF16 if target.dtype == BF16 else torch.float32)
    served.check(served.step(), LAST)


@over(MAIN)
@over_recurrent
@pytest.mark.parametrize("segment", [0, 128])
def test_snapshots_at_any_count(target, kind, segment, monkeypatch):
    for module in ("ops.delta.hopper", "ops.linear.hopper", "chunked.triton"):
        monkeypatch.setattr(f"seqmix.{module}.config.segment_length", lambda *sizes: segment)
    served = Served(target, kind, LONG)
    counts = [[128, 3, 130, 200], [1, 9, 9, 9], [1] * 4, [5] * 4, [128, 64, 127, 0]]
    slots = [[4, 5, 6, 7], [8, -1, -1, -1], [9] * 4, [9] * 4, [10, 11, 12, -1]]
    stored = {slot: (i, count) for i in (0, 1, 4) for slot, count in zip(slots[i], counts[i]) if slot >= 0}
    served.check(served.step(snapshot_counts=counts, snapshot_slots=slots), LAST | stored)


@over(MAIN)
@over_recurrent
def test_packed_drafts_keep_a_state_per_token(target, kind):
    served = Served(target, kind, SHORT)
    token_slots = [[9, 9, 4, 5, -1, 6, 1, 9, 9, 7, -1, 8, 9, 9]]
    served.check(served.step(token_slots=token_slots), {4: (0, 1), 5: (0, 2), 6: (0, 4), 1: (1,), 7: (4, 1), 8: (4, 3)})


@over(MAIN)
@over_recurrent
@pytest.mark.parametrize("strided", [False, True])
def test_out_takes_the_output(target, kind, strided):
    served = Served(target, kind, SHORT)
    like = served.case["x" if kind in ("conv", "selective") else "v"]
    out = like.new_empty(*like.shape[:-1], like.shape[-1] + strided)[..., : like.shape[-1]]
    version = out._version
    assert served.step(out=out) is out
    assert out._version > version
    served.check(out, LAST)


@over_recurrent
@pytest.mark.parametrize(
    ("places", "name"),
    [
        (dict(slots=[0, 0, 5, -1, 2]), "slots"),
        (dict(initial_slots=[2, 1, 0, 0, 0]), "initial_slots"),
        (dict(initial_slots=[16, 1, 0, 0, 0]), "initial_slots"),
        (dict(snapshot_counts=[[5]] * 5), "snapshot_slots"),
        (dict(snapshot_counts=[[5]] * 5, snapshot_slots=[[7], [-1], [-1], [-1], [-1]]), "snapshot_counts"),
        (dict(snapshot_counts=[[1]] * 5, snapshot_slots=[[0], [-1], [-1], [-1], [-1]]), "snapshot_slots"),
        (dict(out=[1.0]), "out"),
    ],
)
def test_bad_places_leave_the_pool_as_it_was(kind, places, name):
    served = Served(MAIN[0].values[0], kind, SHORT)
    before = served.pool.nan_to_num()
    with pytest.raises(ValueError, match=name):
        served.step(**places)
    assert torch.equal(served.pool.nan_to_num(), before)


MIXED = dict(queries=[1, 150, 0, 5, 17], lengths=[300, 234, 9, 60, 3])


@over(HALVES)
@pytest.mark.parametrize(
    ("page_size", "start", "options"),
    [
        (16, 0, dict(sizes=(128, 128))),
        (384, 2, dict(sinks=True, window=100)),
        (24, 2, dict(holes=True, softcap=3.0)),
        (128, 0, dict(sizes=(256, 256))),
        (3, 0, dict(sizes=(40, 24), alibi=True)),
        (8, 0, dict(sizes=(40, 24))),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else None,
)
def test_prefills_beside_decodes(target, page_size, start, options):
    paged = Paged(target, **MIXED, page_size=page_size, **options)
    starts = torch.full_like(paged.given["lengths"], start) if start else None
    paged.check(*paged.step(starts=starts), start)
    totals = paged.given["lengths"] + paged.given["cu_seqlens"].diff()
    paged.check(
        *paged.step(
            starts=starts, k=None, v=None, lengths=totals, out=paged.given["q"][..., :1] * paged.case["v"][0, 0, 0]
        ),
        start,
    )


@over(MAIN)
@pytest.mark.parametrize("queries", [[1, 0, 3, 1, 8], [0] * 19 + [20]], ids=["drafts", "one-among-empty"])
def test_packed_short_queries(target, queries):
    paged = Paged(target, queries, [300] * len(queries), 64)
    paged.check(*paged.step())


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
def test_long_queries_run_on_the_hopper_kernel(target, monkeypatch):
    monkeypatch.setattr(backends, "preferred", lambda names, x: names)
    for queries, hopper in ((MIXED["queries"], True), ([1] * 5, False)):
        kernels = seqmix.explain(
            seqmix.attention_step, **Paged(target, queries, MIXED["lengths"], 16).given
        ).forward.kernels
        assert ("seqmix_attention_hopper_forward" in kernels) == hopper
        assert "seqmix_attention_step" in kernels


@over(HALVES)
@pytest.mark.parametrize("has_fp8", [True, False])
def test_a_cache_in_8_bits(target, has_fp8, monkeypatch):
    if not has_fp8:
        monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(arch=80))
    paged = Paged(target, **MIXED, page_size=16)
    scales = {"k": torch.tensor([0.003, 40.0], device=target.device), "v": 0.25}

    def quantized(name, x):
        return (x.float() / torch.as_tensor(scales[name], device=x.device).view(-1, 1)).clamp(-448, 448).to(FP8)

    whole = Paged(target, [0] * 5, [n + count for n, count in zip(*MIXED.values())], 384)
    for name in "kv":
        paged.given[f"{name}_cache"] = quantized(name, paged.given[f"{name}_cache"])
        exact = quantized(name, paged.case[name]).float() * torch.as_tensor(scales[name], device=target.device).view(
            -1, 1
        )
        paged.case = paged.case.with_(**{name: exact})
    paged.check(*paged.step(k_scale=scales["k"], v_scale=scales["v"]))
    stored = paged.given["k_cache"].view(torch.uint8)[paged.given["pages"]].flatten(1, 2)
    for own, keys, n in zip(stored, whole.case["k"], whole.lengths):
        assert torch.equal(own[:n], quantized("k", keys[:n]).view(torch.uint8))
