"""The steps on ragged batches: prefills beside decodes, on pools and paged caches."""

from itertools import pairwise

import pytest
import torch

import seqmix
from seqmix.runtime import backends, hardware
from seqmix.verify import oracle
from tests.support.targets import BF16, HALVES, MAIN, ON_GPU, over, target

FP8 = torch.float8_e4m3fn
# A prefill, a decode, an empty sequence, padding, and a prefill from zero. Two tokens at each end are in no sequence.
LONG, SHORT = [2, 202, 203, 203, 240, 368], [2, 6, 7, 7, 9, 12]
RECURRENT = {
    "conv": lambda make, n, **more: make.causal_conv((1, n, 40), dilation=2, **more),
    "gdn": lambda make, n, **more: make.delta_rule(1, n, (1, 2), (96, 136), formula="softplus", **more),
    "kda": lambda make, n, **more: make.delta_rule(1, n, (1, 1), (32, 32), gate="channel", **more),
    "mamba": lambda make, n, **more: make.linear_attention(1, n, (1, 3), (32, 80), gate="step", skip="head", **more),
    "gla": lambda make, n, **more: make.linear_attention(1, n, (1, 1), (32, 32), gate="channel", beta=False, **more),
}
over_recurrent = pytest.mark.parametrize("kind", RECURRENT)


def doubled(arguments):
    return {n: x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for n, x in arguments.items()}


class Served:
    """A packed case, and a transposed pool of NaN that holds its first two initial states in slots 3 and 1."""

    def __init__(self, target, kind, bounds, dtype=torch.float32):
        self.target, self.bounds = target, bounds
        self.case = RECURRENT[kind](target.make, bounds[-1] + 2, state=True, bounds=bounds)
        self.initial = self.case["initial_state"].to(dtype)
        self.initial[4] = 0
        self.pool = self.initial.new_full((16, *self.initial.mT.shape[1:]), torch.nan).mT
        self.pool[[3, 1]] = self.initial[:2]

    def step(self, **places):
        given = {n: x for n, x in self.case.arguments.items() if n not in ("initial_state", "return_state")}
        places = dict(slots=[0, 1, 0, -1, 2], initial_slots=[3, 1, 0, 3, -1]) | places
        given |= {name: torch.as_tensor(x, device=self.target.device) for name, x in places.items()}
        return getattr(seqmix, f"{self.case.operator}_step")(**given, state=self.pool, backend=self.target.backend)

    def definition(self, sequence, count=None):
        start, end = self.bounds[sequence : sequence + 2]
        own = {n: x[:, start:end][:, :count] for n, x in self.case.floats.items() if x.dim() > 2}
        own |= dict(initial_state=self.initial[sequence, None], cu_seqlens=None)
        return getattr(oracle, self.case.operator)(**doubled(self.case.arguments | own))

    def check(self, out, stored):
        """`stored` maps each slot that was written to its sequence and count."""
        expected = torch.zeros_like(out, dtype=torch.float64)
        for sequence in (0, 1, 4):
            expected[:, self.bounds[sequence] : self.bounds[sequence + 1]] = self.definition(sequence)[0]
        self.target.close(out, expected)
        assert (out[expected == 0] == 0).all()
        for slot, place in stored.items():
            self.target.close(self.pool[slot], self.definition(*place)[1][0])
        assert torch.equal(self.pool[3], self.initial[0])
        assert self.pool[[n for n in range(16) if n not in (3, *stored)]].isnan().all()


LAST = {0: (0,), 1: (1,), 2: (4,)}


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
    like = served.case["x" if kind == "conv" else "v"]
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


class Paged:
    """Sequences of 384 keys. A shuffled cache holds each one's first `lengths`, and NaN elsewhere."""

    def __init__(self, target, queries, lengths, page_size, **options):
        self.target, self.queries, self.lengths = target, queries, lengths
        self.case = target.make.attention(len(queries), (384, 384), (4, 2), causal=True, return_lse=True, **options)
        order = torch.randperm(len(queries) * 384 // page_size, device=target.device)
        self.bounds = torch.tensor([1, *queries]).cumsum(0).tolist()
        self.given = {n: x for n, x in self.case.arguments.items() if n != "cu_seqlens_k"}
        for name in "qkv":
            parts = [x[n : n + count] for x, n, count in zip(self.case[name], lengths, queries)]
            self.given[name] = torch.cat([parts[0].new_full((1, *parts[0].shape[1:]), torch.nan), *parts])[None]
        for name in "kv":
            cache = self.case[name].clone()
            for own, n in zip(cache, lengths):
                own[n:] = torch.nan
            self.given[f"{name}_cache"] = cache.view(-1, page_size, *cache.shape[2:])[order]
        table = order.argsort().view(len(queries), -1).int()
        self.given |= {"slots": table[:, 0]} if page_size == 384 else {"pages": table}
        self.given |= dict(lengths=table.new_tensor(lengths), cu_seqlens=table.new_tensor(self.bounds))

    def step(self, **changes):
        return seqmix.attention_step(**self.given | {"backend": self.target.backend} | changes)

    def check(self, out, lse, start=0):
        assert (out[:, 0] == 0).all()
        for i, ((first, end), n) in enumerate(zip(pairwise(self.bounds), self.lengths)):
            own = {name: self.case[name][i, None, n if name == "q" else start : n + end - first] for name in "qkv"}
            if "key_mask" in self.given:
                own["key_mask"] = self.given["key_mask"][i, None, start : n + end - first]
            want_out, want_lse = oracle.attention(**doubled(self.case.arguments | own))
            self.target.close(out[:, first:end], want_out)
            self.target.close(lse[..., first:end], want_lse)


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


@over(MAIN)
def test_a_full_cache_and_stray_pages_touch_nothing_else(target, monkeypatch):
    monkeypatch.setattr("seqmix.ops.attention.problem.Step.check_values", lambda step: None)  # as on a GPU
    paged = Paged(target, [40, 1, 40, 1], [100] * 4, 16)
    paged.given["lengths"][:2] = 384
    paged.given["pages"][2:] = torch.tensor([[2**30], [-7]])
    before = paged.given["k_cache"].nan_to_num()
    out, _ = paged.step()
    assert out[:, 1:42].isnan().all()
    assert (out[:, 42:] == 0).all()
    assert torch.equal(paged.given["k_cache"].nan_to_num(), before)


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
