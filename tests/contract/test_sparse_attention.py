"""Sparse attention and its step."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.ops.sparse import routes
from seqmix.ops.sparse.hopper import gathered, scattering
from seqmix.ops.sparse.triton.by_block import inverting
from seqmix.verify import compare, oracle, steps
from tests.contract.test_latent import Latent
from tests.support.serving import doubled
from tests.support.targets import HALVES, MAIN, ON_GPU, ON_HOPPER, over


@pytest.fixture(params=["gathered", "masked", "by block"], ids=lambda name: name.replace(" ", "-"))
def route(request, target, monkeypatch):
    """Each route that can serve a call, whatever its shapes."""
    wanted, has_blocks = request.param, target.backend != "eager" and target.dtype.itemsize == 2
    if not {"gathered": True, "masked": target.backend == "hopper", "by block": has_blocks}[wanted]:
        pytest.skip("it does not have that route")
    monkeypatch.setattr(routes, "choose", lambda p, *_: wanted if routes.serves(p, wanted) else "gathered")
    monkeypatch.setattr(inverting, "_MOST_CHUNK_BYTES", 2**17)
    monkeypatch.setattr(scattering, "_MOST_SQUARE_BYTES", 2**19)
    monkeypatch.setattr(gathered, "_MOST_SPLIT_WAVES", 0)


FAMILIES = {
    "token": dict(lengths=(9, 300), heads=(72, 1), sizes=(576, 512), count=130, latent=True, sinks=True),
    "pairs": dict(
        lengths=(7, 400),
        heads=(256, 2),
        sizes=(328, 200),
        count=330,
        latent=True,
        return_lse=True,
        bounds=[1, 3, 6],
        bounds_k=[0, 1, 400],
    ),
    "expanded": dict(lengths=(140, 200), heads=(2, 2), sizes=(192, 128), count=50, return_lse=True),
    "glm": dict(lengths=(12, 200), heads=(8, 1), sizes=(512, 512), count=5, block=16, latent=True),
    "qwen4": dict(lengths=(70, 150), heads=(4, 2), sizes=(256, 256), count=20, block=4, sinks=True),
    "m3": dict(lengths=(40, 400), heads=(4, 2), sizes=(128, 128), groups=2, count=2, block=128),
    "blocks": dict(
        batch=2,
        lengths=(30, 90),
        heads=(12, 2),
        sizes=(40, 24),
        groups=3,
        count=4,
        block=24,
        messy=True,
        sinks=True,
        return_lse=True,
    ),
    "one-block": dict(lengths=(150, 20), heads=(1, 1), count=1, block=32, causal=False),
    "wide": dict(lengths=(20, 100), heads=(2, 1), sizes=(512, 512), count=30),
    "messy": dict(batch=2, lengths=(30, 1100), heads=(6, 2), groups=3, count=40, block=3, messy=True),
    "not-causal": dict(lengths=(70, 20), count=7, causal=False, messy=True, return_lse=True),
    "more-queries": dict(lengths=(70, 20), count=7, return_lse=True),
    "packed": dict(lengths=(100, 300), bounds=[3, 70, 70, 98], bounds_k=[0, 140, 150, 290], count=3, block=24),
    "ranges": dict(batch=2, lengths=(70, 200), count=3, block=32, ranges=True, messy=True),
}


@over(HALVES)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_definition(target, family, route):
    target.check(target.make.sparse_attention(**FAMILIES[family]))


@over(MAIN)
def test_the_widest_heads(target):
    target.check(target.make.sparse_attention(1, (3, 40), (2, 1), (576, 512), count=20))


@over(ON_HOPPER)
def test_large_totals_are_summed_a_part_of_the_channels_at_a_time(target, monkeypatch):
    monkeypatch.setattr(scattering, "_L2_BYTES", 0)
    target.check(target.make.sparse_attention(1, (3, 90), (128, 1), (576, 512), count=70, latent=True))


@over(MAIN)
@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 200)), min_size=2, max_size=4), st.integers(1, 9))
def test_random_boundaries(target, route, bounds, count):
    queries, keys = (sorted(side) for side in zip(*bounds))
    options = dict(bounds=queries, bounds_k=keys, count=count, block=16, messy=True)
    target.check(target.make.sparse_attention(1, (40, 200), (2, 1), **options), floor=0.1)


@over(MAIN)
def test_picking_every_key_is_attention(target, route):
    case = target.make.sparse_attention(lengths=(70, 70), count=70, backend=target.backend)
    target.close(case(), seqmix.attention(case["q"], case["k"], case["v"], causal=True))


@over(MAIN)
def test_order_and_repeats_change_nothing(target, route):
    case = target.make.sparse_attention(lengths=(20, 300), count=70, backend=target.backend)
    indices = case["indices"]
    again = torch.cat([indices.flip(3), indices * 0 - 1, indices[..., ::3]], 3)
    target.close(case(indices=again), case())


@over(MAIN)
@pytest.mark.parametrize(("latent", "block"), [(False, 1), (True, 1), (False, 16)])
def test_nan_in_a_key_that_nobody_picks_reaches_nothing(target, route, latent, block):
    options = dict(groups=2, count=max(20 // block, 4), block=block, latent=latent, backend=target.backend)
    case = target.make.sparse_attention(1, (70, 200), (4, 2), (96, 64), **options)
    indices = case["indices"]
    indices.masked_fill_(indices % 2 == torch.arange(2, device=target.device)[:, None], -1)
    want = compare.evaluate(case)
    is_odd = torch.arange(200, device=target.device) // block % 2 == 1
    for name in "kv":
        case[name][:, ~is_odd, 0], case[name][:, is_odd, 1] = torch.nan, torch.inf
    for name, got in compare.evaluate(case).items():
        target.close(got, want[name])


@over(MAIN)
@pytest.mark.parametrize("index", [-2, 50, 2**40])
def test_an_index_out_of_range(target, route, index, request):
    case = target.make.sparse_attention(
        1, (70, 800), (4, 2), groups=2, count=6, block=16, return_lse=True, backend=target.backend
    )
    (want, _), indices = case(), case["indices"].long()
    indices[0, 33, 1, 5] = index
    if target.device == "cpu":
        with pytest.raises(ValueError, match=r"^indices .*indices\[0, 33, 1, 5\]"):
            case(indices=indices)
    request.getfixturevalue("unchecked")
    found = compare.evaluate(case.with_(indices=indices))
    assert all(x[0, 33, 2:].isnan().all() for x in (found["out"], found["extra"].mT, found["d_q"]))
    found["out"][0, 33, 2:] = want[0, 33, 2:]
    target.close(found["out"], want)


@over(MAIN)
@pytest.mark.parametrize("latent", [False, True])
def test_deterministic_gradients_are_accurate_at_any_size_and_keep_nan(target, latent):
    case = target.make.sparse_attention(1, (40, 90), (4, 1), (96, 64), latent=latent, deterministic=True)
    target.check(case)
    case = case.with_(backend=target.backend)
    tiny = compare.evaluate(case, lambda **arguments: case(**arguments) * 2.0**-70)
    target.close(tiny["d_k"] * 2.0**70, compare.expected(case)["d_k"])
    case["q"][0, 30] = torch.nan
    is_nan = compare.evaluate(case)["d_k"].isnan().all(3).flatten()
    assert is_nan.nonzero().flatten().tolist() == case["indices"][0, 30, 0].tolist()


@over(MAIN)
def test_a_deterministic_sequence_does_not_depend_on_its_batch(target):
    case = target.make.sparse_attention(1, (30, 200), count=70, deterministic=True, backend=target.backend)
    batch = {name: torch.cat([case[name].flip(1) * 9, case[name]]) for name in "qkv"}
    batch["indices"] = case["indices"].expand(2, -1, -1, -1)
    in_batch = compare.evaluate(case.with_(**batch), lambda **arguments: case(**arguments)[1:])
    for name, alone in compare.evaluate(case).items():
        assert torch.equal(in_batch[name][-1:], alone), name


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@over(MAIN)
@pytest.mark.parametrize("values", ["view", "detached", "reversed", "leaf", "retained"])
def test_values_that_lie_in_the_keys_get_their_own_gradient_wherever_it_shows(target, values):
    case, found = target.make.sparse_attention(1, (9, 40), sizes=(96, 64)), []
    for function, dtype in ((seqmix.sparse_attention, target.dtype), (oracle.sparse_attention, torch.float64)):
        row = case["k"][0, :, 0].to(dtype).requires_grad_()
        k, v = row[None, :, None], row[None, :, None, :64]
        v = {"detached": v.detach(), "reversed": Reversed.apply(v), "leaf": v.detach().requires_grad_()}.get(values, v)
        if values == "retained":
            v.retain_grad()
        options = {"backend": target.backend} if function is seqmix.sparse_attention else {}
        function(case["q"].to(dtype), k, v, case["indices"], **options).square().sum().backward()
        found.append([row.grad, *([v.grad] if values in ("leaf", "retained") else [])])
    for got, want in zip(*found):
        target.close(got, want)


def test_a_view_of_the_keys_is_read_once_also_under_autocast():
    q, row = torch.ones(1, 3, 2, 24), torch.ones(9, 24, requires_grad=True)
    given = q, row[None, :, None], row[None, :, None, :16], torch.zeros(1, 3, 1, 1, dtype=torch.int32)
    with torch.autocast("cpu"):
        tensors = seqmix.sparse_attention(*given).grad_fn.saved_tensors
    assert [x.shape[1] for x in tensors if x is not None].count(9) == 1


def picks_of(batch, count, block):
    """For each of a `Latent` batch's queries, some blocks of its sequence."""
    make, ends = batch.target.make, [n + new for n, new in zip(batch.lengths, batch.queries) for _ in range(new)]
    draws = torch.rand(1, len(ends), 1, count, generator=make.generator, device=make.device)
    return (draws * draws.new_tensor(ends)[:, None, None]).int() // block


def sparse_step(batch, indices, block=1, **changes):
    return seqmix.sparse_attention_step(**batch.given | batch.options | changes, indices=indices, block=block)


def check_step(batch, results, indices, block=1, sequences=None):
    for i, (first, end) in enumerate(pairwise(batch.bounds)):
        k = batch.rows[i, None, : batch.lengths[i] + end - first]
        own = dict(q=batch.given["q"][:, first:end], k=k, v=k[..., : batch.size], indices=indices[:, first:end])
        out, lse = oracle.sparse_attention(**doubled(batch.options | own), block=block)
        if sequences is None or i in sequences:
            batch.target.close(results[0][:, first:end], out)
            batch.target.close(results[1][..., first:end], lse)


@over(HALVES)
@pytest.mark.parametrize(
    ("block", "options"),
    [(1, dict(heads=(72, 1), sinks=True)), (16, dict(sizes=(160, 128), fp8=0.5, page_size=7))],
    ids=["tokens", "blocks-in-fp8"],
)
def test_a_step_on_a_latent_cache(target, block, options):
    batch = Latent(target, [1, 0, 3], [500, 9, 40], **options)
    indices = picks_of(batch, 300 // block, block)
    check_step(batch, sparse_step(batch, indices, block), indices, block)


@over(MAIN)
@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn], ids=["16-bit", "fp8"])
def test_a_step_on_separate_keys_and_values(target, dtype):
    case = target.make.sparse_attention(3, (2, 512), (8, 2), (128, 128), groups=2, count=3, block=128)
    case = case.with_(backend=target.backend, **{x: case[x].to(dtype or target.dtype).to(target.dtype) for x in "kv"})
    target.close(steps.on_pages(case, 16, dtype)(), compare.expected(case)["out"])
    assert not compare.misses(steps.errors(case), target.dtype)


@over(MAIN)
def test_a_step_needs_only_the_pages_that_it_picks(target, request):
    batch = Latent(target, [1] * 4, [100] * 4, sizes=(96, 64))
    indices, pages = picks_of(batch, 30, 1).clamp(min=16), batch.given["pages"]
    pages[:, 0] = -1
    check_step(batch, sparse_step(batch, indices), indices)
    indices[0, 1, 0, 3] = 15
    if target.device == "cpu":
        with pytest.raises(ValueError, match="^pages"):
            sparse_step(batch, indices)
    request.getfixturevalue("unchecked")
    pages[2], batch.given["lengths"][3] = -1, 112
    out, lse = sparse_step(batch, indices)
    check_step(batch, (out, lse), indices, sequences=[0])
    assert out[:, [1, 3]].isnan().all() and (out[:, 2] == 0).all()


@over(ON_GPU)
def test_a_graph_holds_selection_and_attention(target):
    batch = Latent(target, [1] * 5, [3000] * 5, heads=(128, 1), page_size=64)
    index = target.make.select_keys(5, (1, 3008), 64, 128, count=256, backend=target.backend)
    lengths, own_pages = batch.given["lengths"], torch.arange(5 * 47, device=target.device).view(5, 47)

    def run():
        picks = index(k=index["k"].view(-1, 64, 128), lengths=lengths + 1, pages=own_pages).transpose(0, 1)
        return picks, sparse_step(batch, picks, k=None, v=None, lengths=lengths + 1)

    batch.step(), run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picks, results = run()
    batch.lengths = [0, 100, 255, 256, 3000]
    lengths.copy_(torch.tensor(batch.lengths))
    graph.replay()
    assert torch.equal(picks, run()[0])
    assert (picks >= 0).sum(3).flatten().tolist() == [1, 101, 256, 256, 256]
    check_step(batch, results, picks)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("indices", lambda case: case["indices"].float()),
        ("indices", lambda case: case["indices"][:, 1:]),
        ("indices", lambda case: case["indices"].expand(-1, -1, 3, -1)),
        ("indices", lambda case: None),
        ("block", lambda case: 0),
        ("key_ranges", lambda case: torch.zeros(1, 70, 3, dtype=torch.long)),
    ],
)
def test_bad_arguments_are_named(name, change):
    case = MAIN[0].values[0].make.sparse_attention()
    with pytest.raises((TypeError, ValueError), match=f"^{name} .*got "):
        case(**{name: change(case)})
