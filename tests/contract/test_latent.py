"""Steps on a cache whose values are its keys' first channels."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.verify import oracle, steps
from tests.support.serving import doubled
from tests.support.targets import HALVES, MAIN, ON_GPU, over

FP8 = torch.float8_e4m3fn


class Latent:
    """A packed step on shuffled pages, which hold each sequence's first `lengths` rows and NaN elsewhere."""

    def __init__(self, target, queries, lengths, heads=(16, 1), sizes=(576, 512), page_size=16, fp8=None, **options):
        self.target, self.queries, self.lengths, self.size = target, queries, lengths, sizes[1]
        width = max(n + count for n, count in zip(lengths, queries)) // page_size + 1
        make, count = target.make, len(queries)
        self.rows = make.normal(count, width * page_size, heads[1], sizes[0])
        if fp8:  # the scale, a power of two
            self.rows = (self.rows / fp8).to(FP8).to(target.dtype) * fp8
        cache = self.rows.clone()
        for own, n in zip(cache, lengths):
            own[n:] = torch.nan
        order = torch.randperm(count * width, generator=make.generator, device=target.device)
        cache = cache.view(-1, page_size, *cache.shape[2:])[order]
        cache = (cache / fp8).to(FP8) if fp8 else cache
        k = torch.cat([own[n : n + new] for own, n, new in zip(self.rows, lengths, queries)])[None]
        self.bounds, table = [0, *accumulate(queries)], order.argsort().view(count, -1).int()
        self.options = {"causal": True, "return_lse": True} | options
        if options.get("sinks"):
            self.options["sinks"] = make.normal(heads[0], wide=True) + 2
        self.given = dict(
            q=make.normal(1, heads[0], sum(queries), sizes[0]).transpose(1, 2), k=k, v=k[..., : self.size],
            k_cache=cache, v_cache=cache[..., : self.size], pages=table, lengths=table.new_tensor(lengths),
            cu_seqlens=table.new_tensor(self.bounds), k_scale=fp8, backend=target.backend,
        )  # fmt: skip

    def step(self, **changes):
        return seqmix.attention_step(**self.given | self.options | changes)

    def check(self, results=None, sequences=None):
        out, lse = results or self.step()
        for i, (first, end) in enumerate(pairwise(self.bounds)):
            if first == end or (sequences is not None and i not in sequences):
                continue
            keys = slice(int(self.given["starts"][i]) if "starts" in self.given else 0, self.lengths[i] + end - first)
            own = dict(q=self.given["q"][:, first:end], k=self.rows[i, None, keys])
            own["v"] = own["k"][..., : self.size]
            if "key_mask" in self.given:
                own["key_mask"] = self.given["key_mask"][i, None, keys]
            want_out, want_lse = oracle.attention(**doubled(self.options | own))
            self.target.close(out[:, first:end], want_out)
            self.target.close(lse[..., first:end], want_lse)


CASES = {
    "deepseek": dict(queries=[1, 1], lengths=[400, 70], heads=(128, 1), page_size=64, scale=192**-0.5),
    "drafts": dict(queries=[3, 2, 0], lengths=[190, 63, 5], heads=(40, 1), sinks=True),
    "mixed": dict(queries=[1, 37, 1], lengths=[300, 0, 0], heads=(8, 1), sizes=(320, 256), page_size=1),
    "no-rope": dict(queries=[2], lengths=[500], heads=(4, 1), sizes=(512, 512), window=128, sinks=True, softcap=2.0),
    "fp8": dict(queries=[1, 2], lengths=[330, 17], fp8=0.25),
    "fp8-narrow": dict(queries=[5], lengths=[100], heads=(6, 2), sizes=(160, 128), fp8=2.0, softcap=3.0),
    "minicpm": dict(queries=[1], lengths=[200], heads=(40, 1), sizes=(288, 256), page_size=24),
    "odd": dict(queries=[4, 1], lengths=[90, 200], heads=(9, 3), sizes=(424, 40), causal=False),
    "tiny": dict(queries=[2], lengths=[700], heads=(4, 1), sizes=(24, 16)),
}


@over(HALVES)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_definition(target, name):
    Latent(target, **CASES[name]).check()


@over(MAIN)
@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 400)), min_size=1, max_size=5).filter(lambda x: x[0][0]),
    st.sampled_from([(1, 1), (12, 1), (70, 1), (20, 2)]),
    st.sampled_from([1, 7, 64]),
    st.sampled_from([None, (0, 0), (90, 3)]),
    st.booleans(),
)
def test_random_batches(target, sequences, heads, page_size, window, causal):
    queries, lengths = zip(*sequences)
    Latent(target, queries, lengths, heads, (96, 64), page_size, window=window, causal=causal, sinks=True).check()


@over(MAIN)
def test_a_dense_batch_on_a_contiguous_cache(target):
    case = target.make.attention(3, (2, 200), (32, 1), (576, 512), causal=True, latent=True, backend=target.backend)
    step = steps.as_step(case)
    target.close(step(), oracle.attention(**doubled(case.with_(backend=None).floats), causal=True))
    assert torch.equal(step["k_cache"], case["k"])


@over(MAIN)
def test_more_sequences_than_a_block_has_threads(target):
    queries = [int(i % 97 == 0) for i in range(600)]
    Latent(target, queries, [i % 150 for i in range(600)], (4, 1), (24, 16)).check()


@over(MAIN)
def test_starts_and_a_key_mask_hide_nan(target):
    batch = Latent(target, [1, 2], [300, 150], sizes=(160, 128), page_size=1)
    batch.given["starts"] = batch.given["lengths"] // 3
    batch.given["key_mask"] = target.make.normal(*batch.given["pages"].shape) < 1
    position = torch.arange(batch.given["pages"].shape[1], device=target.device)
    hidden = ~batch.given["key_mask"] | (position < batch.given["starts"][:, None])
    batch.given["k_cache"][batch.given["pages"][hidden]] = torch.nan
    batch.check()


@over(MAIN)
@pytest.mark.usefixtures("unchecked")
def test_bad_pages_and_lengths_give_nan_and_padding_zeros(target):
    batch = Latent(target, [1] * 5, [600, 600, 20, 20, 20], sizes=(160, 128))
    batch.given["pages"][0, 30], batch.given["pages"][2], batch.given["lengths"][3] = 10**6, -1, -5
    out, lse = batch.step()
    assert out[:, [0, 3]].isnan().all() and lse[..., [0, 3]].isnan().all()
    assert (out[:, 2] == 0).all()
    batch.check((out, lse), sequences=(1, 4))


@over(MAIN)
def test_one_row_cannot_be_stored_at_two_scales(target):
    batch = Latent(target, [1], [20], sizes=(96, 64), fp8=0.5)
    before = batch.given["k_cache"].view(torch.uint8).clone()
    with pytest.raises(ValueError, match="^v_scale"):
        batch.step(v_scale=2.0)
    assert torch.equal(batch.given["k_cache"].view(torch.uint8), before)
    scales = torch.tensor([0.5, 0.5, 2.0], device=target.device)
    batch.check(batch.step(k_scale=scales[0], v_scale=scales[1]))
    if target.device == "cpu":
        with pytest.raises(ValueError, match="^v_scale"):
            batch.step(k_scale=scales[0], v_scale=scales[2])
    else:
        assert batch.step(k_scale=scales[0], v_scale=scales[2])[0].isnan().all()


@over(MAIN)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_and_still_appends(target, compiler, monkeypatch):
    monkeypatch.undo()  # Dynamo would trace the allocators that fill memory with NaN
    batch = Latent(target, [1, 1], [70, 9], sizes=(96, 64))
    others = {
        name: x for name, x in (batch.given | batch.options).items() if name not in ("k", "v", "k_cache", "v_cache")
    }

    def step(k, cache):
        return seqmix.attention_step(k=k, v=k[..., :64], k_cache=cache, v_cache=cache[..., :64], **others)

    torch.compiler.reset()
    batch.check(torch.compile(step, fullgraph=True, backend=compiler)(batch.given["k"], batch.given["k_cache"]))
    batch.check(batch.step(k=None, v=None, lengths=batch.given["lengths"] + 1))


@over(ON_GPU)
def test_a_graph_follows_the_lengths(target):
    batch = Latent(target, [1] * 40, [3000] * 40, heads=(128, 1), page_size=64)
    batch.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = batch.step(k=None, v=None, lengths=batch.given["lengths"] + 1)
    batch.lengths = [3000 if i == 7 else i * i for i in range(40)]
    batch.given["lengths"].copy_(torch.tensor(batch.lengths))
    graph.replay()
    batch.check(results)
