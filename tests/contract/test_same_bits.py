"""Deterministic steps give the bits of the training forward, however a sequence is cut and batched."""

import random
from itertools import accumulate

import pytest
import torch

import seqmix
from seqmix.runtime import hardware
from tests.support.streams import Streams
from tests.support.targets import BF16, FP16_ON_GPU, MAIN, ON_GPU, ON_HOPPER, over, target

EXACT = [target("eager", "cpu", BF16), *ON_HOPPER]
over_kinds = pytest.mark.parametrize("kind", ["gdn", "kda", "mamba"])


@over(EXACT)
@pytest.mark.parametrize(("kind", "later"), [("gdn", 1), ("mamba", 1), *[("kda", n) for n in (1, 3, 100)]])
@pytest.mark.parametrize("earlier", [0.1, 2])
def test_later_tokens_change_no_earlier_bit(target, kind, earlier, later):
    """KDA's later gates decide which of its three methods a chunk takes."""
    heads = (8, 8) if target.device == "cuda" else (1, 1)
    if kind == "mamba":
        case = target.make.linear_attention(1, 128, heads, gate="head", state=True)
    else:
        case = target.make.delta_rule(1, 128, heads, gate="head" if kind == "gdn" else "channel", state=True)
    gates = -torch.rand_like(case["log_decay"])
    case = case.with_(log_decay=gates * earlier, backend=target.backend, deterministic=True, return_state=False)
    changed = {name: case[name].clone() for name in ("k", "v", "log_decay")}
    changed["k"][:, 85:] = changed["k"][:, :43]
    changed["v"][:, 85:] *= 300.7
    changed["log_decay"][:, 85:] = gates[:, 85:] * 2 * later
    assert torch.equal(case(**changed)[:, :85], case()[:, :85])


@over(EXACT)
@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba", "delta", "lightning"])
def test_decoding_and_prefills_across_edges(target, kind):
    streams = Streams(target, kind, 2, 140, deterministic=True)
    for counts in ([62, 3], [1, 1], [1, 1], [1, 1], [70, 0], [1, 58], [1, 1]):
        streams.feed(counts)
    streams.check(streams.fold())


@over(ON_HOPPER)
@pytest.mark.parametrize("kind", ["gdn-wide", "kda-wide", "mamba-wide"])
def test_a_cta_replays_one_head_after_another(target, kind, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=2))
    streams = Streams(target, kind, 2, 70, size=128, deterministic=True)
    for counts in ([62, 3], [1, 1], [1, 1], [1, 1]):
        streams.feed(counts)
    streams.check(streams.fold())


@over(EXACT)
@over_kinds
def test_drafts_and_snapshots_across_an_edge(target, kind):
    streams, accepted = Streams(target, kind, 2, 140, deterministic=True), [1, 1]
    streams.feed([135, 59], snapshot_counts=[[61, 128], [1, 1]], snapshot_slots=[[1, 2], [-1, -1]])
    streams.done[0] = 128
    streams.feed([1, 1], initial_slots=[2, streams.slots[1]])
    streams.check()
    streams.done[0], streams.slots[0] = 61, 1
    for kept in ([4, 2], [2, 4], [1, 1]):
        streams.feed([4, 4], kept, accepted=accepted)
        accepted = kept
    streams.check(streams.fold(accepted=accepted))


@over(EXACT)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("packed", [False, True])
def test_padding_gives_zeros_and_a_bad_slot_nan(target, packed):
    streams = Streams(target, "gdn", 4, 9, deterministic=True)
    streams.feed([2] * 4)
    before = streams.memory[:-1].clone()
    out = streams.feed([1] * 4, packed=packed, slots=[7, -1, 0, 99]).flatten(0, 1)
    assert (out[1] == 0).all()
    assert out[2:].isnan().all()
    assert torch.equal(streams.memory[:-1], before)
    streams.done[1:] = 2, 2, 2
    streams.check()


@over(ON_HOPPER)
def test_an_engines_padding_slot_leaves_decoding_in_place(target):
    streams = Streams(target, "mamba", 3, 70, deterministic=True)
    streams.feed([62, 3, 5])
    before, places = streams.memory[5].clone(), dict(slots=streams.integers(streams.slots), padding_slot=5)
    token = {name: x[:, :1] for name, x in streams.tokens.items()}
    route = seqmix.explain(
        seqmix.linear_attention_step, **streams.options | streams.pools | token | places | streams.exact
    )
    assert "seqmix_chunked_append" in route.forward.kernels
    for _ in range(3):
        assert (streams.feed([1] * 3, **places)[2] == 0).all()
    assert torch.equal(streams.memory[5], before)
    streams.done[2] = 5
    streams.check()


@over(ON_GPU[1:])
@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba", "gdn-wide", "kda-wide", "mamba-wide"])
@pytest.mark.parametrize("seed", range(3))
def test_random_cuts_of_random_batches(target, kind, seed):
    draw = random.Random(seed)
    count = (50, 3, 150)[seed]
    streams = Streams(target, kind, count, 700, size=128, pages=count, deterministic=True)
    if kind.startswith("kda"):
        streams.case["log_decay"].add_(torch.randn_like(streams.case["log_decay"][..., :1]) * 3 * seed)
    streams.feed([draw.randint(1, 200) for _ in range(count)])
    for _ in range(3):
        for _ in range(25):
            streams.feed([1] * count)
        streams.feed([draw.choice([0, 1, 1, 64 - at % 64, draw.randint(2, 140)]) for at in streams.done])
    trained = streams.case(backend=target.backend, deterministic=True, return_state=False)
    assert all(torch.equal(streams.out[i, :done], trained[i, :done]) for i, done in enumerate(streams.done))


@over(EXACT)
@pytest.mark.parametrize(
    ("size", "page_size", "options"),
    [(64, 16, dict(window=70)), (128, 64, dict(sinks=True)), (256, 0, {}), (256, 16, dict(softcap=20.0))],
)
def test_attention(target, size, page_size, options):
    count, length, draw = (12, 1024, random.Random(size)) if target.device == "cuda" else (2, 192, random.Random(0))
    case = target.make.attention(count, (length, length), (4, 2), (size, size), causal=True, **options)
    case = case.with_(deterministic=True, backend=target.backend, return_lse=False)
    trained, done = case(), [0] * count
    given = {name: x for name, x in case.arguments.items() if name != "cu_seqlens_k"}
    given |= {f"{x}_cache": torch.full_like(case[x], torch.nan).view(-1, page_size or length, 2, size) for x in "kv"}
    if page_size:
        given["pages"] = torch.randperm(len(given["k_cache"]), device=target.device).view(count, -1)
    for most in (length // 2, 1, length // 3, 1):
        counts = [draw.randint(max(most // 2, 1), most) for _ in done]
        pieces = [(i, slice(at, at + n)) for i, (at, n) in enumerate(zip(done, counts))]
        tokens = {x: torch.cat([case[x][piece] for piece in pieces])[None] for x in "qkv"}
        places = dict(lengths=target.make.boundaries(done), cu_seqlens=target.make.boundaries([0, *accumulate(counts)]))
        assert torch.equal(seqmix.attention_step(**given | tokens | places)[0], torch.cat([trained[x] for x in pieces]))
        done = [at + n for at, n in zip(done, counts)]


@over([MAIN[0], *EXACT[:1], ON_GPU[0]])
def test_the_convolution_and_the_norm(target):
    x, gate = torch.randn(2, 3, 90, 1000 if target.device == "cuda" else 43).to(target.device, target.dtype)
    weight, bias = torch.randn(x.shape[2], 5, device=x.device).split([4, 1], 1)
    options = dict(weight=weight, bias=bias[:, 0], activation="silu", backend=target.backend)
    state, cuts = x.new_zeros(3, 3, x.shape[2]), [1, 40, 1, 7, 41]
    stepped = [seqmix.causal_conv_step(y, **options, state=state, deterministic=True) for y in x.split(cuts, 1)]
    assert torch.equal(torch.cat(stepped, 1), seqmix.causal_conv(x, **options))
    for before_gate in (False, True):
        norm = dict(weight=bias[:, 0], norm_before_gate=before_gate, backend=target.backend)
        pieces = [seqmix.gated_rms_norm(x[1, t].clone(), gate[1, t].clone(), **norm) for t in range(30)]
        assert torch.equal(torch.stack(pieces), seqmix.gated_rms_norm(x, gate, **norm)[1, :30])


@over([MAIN[1], ON_GPU[0], FP16_ON_GPU[1]])
def test_a_back_end_that_cannot_promise_it_says_so(target):
    streams = Streams(target, "gdn", 1, 9, deterministic=True)
    with pytest.raises(ValueError, match="rounding depends on later tokens|only in bfloat16"):
        streams.feed([1])


def test_pools_that_would_round_are_refused():
    streams = Streams(EXACT[0].values[0], "gdn", 1, 9, deterministic=True)
    with pytest.raises(ValueError, match="state must be torch.float32"):
        streams.feed([1], state=streams.state.bfloat16())
    with pytest.raises(ValueError, match="state must hold"):
        seqmix.causal_conv_step(
            torch.ones(1, 1, 2), torch.ones(2, 2), state=torch.ones(1, 1, 2).half(), deterministic=True
        )
