"""Each step gives what the definition gives for the whole sequence, and touches only its own slots."""

import pytest
import torch

import seqmix
from seqmix.verify import oracle, steps
from tests.support.targets import HALVES, MAIN, ON_GPU, over

TIME = ("x", "q", "k", "v", "beta", "log_decay", "dt", "B", "C", "z")
RECURRENT = {
    "selective": lambda make: make.selective_scan((3, 4, 40), state=True),
    "conv": lambda make: make.causal_conv((3, 4, 300), state=True),
    "dilated-conv": lambda make: make.causal_conv((3, 4, 20), 7, state=True, dilation=3),
    "delta": lambda make: make.delta_rule(3, 4, (1, 1), (96, 40), gate=None, state=True, normalize_qk=False),
    "gdn": lambda make: make.delta_rule(3, 4, (1, 2), (128, 128), state=True, formula="softplus", beta_logits=True),
    "kda": lambda make: make.delta_rule(3, 4, (2, 2), (24, 16), gate="channel", state=True, formula="bounded"),
}
over_recurrent = pytest.mark.parametrize("kind", RECURRENT)


def doubled(arguments):
    return {n: x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for n, x in arguments.items()}


def tokens(case, span):
    return {name: x[:, span] if name in TIME else x for name, x in case.arguments.items()}


def definition(case, length):
    return getattr(oracle, case.operator)(**doubled(tokens(case, slice(length))))


def step(target, case, span, **options):
    arguments = {
        n: x for n, x in tokens(case, span).items() if n not in ("initial_state", "return_state", "cu_seqlens")
    }
    return getattr(seqmix, f"{case.operator}_step")(**arguments, **options, backend=target.backend)


@over(HALVES)
@over_recurrent
def test_steps_match_the_whole_sequence(target, kind):
    case = RECURRENT[kind](target.make)
    state = case["initial_state"].clone()
    out = torch.cat([step(target, case, span, state=state) for span in (slice(1), slice(1, 1), slice(1, 4))], 1)
    for got, want in zip((out, state), definition(case, 4)):
        target.close(got, want)


@over(MAIN)
@over_recurrent
def test_a_transposed_pool_with_padding_and_a_state_per_token(target, kind):
    case = RECURRENT[kind](target.make)
    pool = case["initial_state"].new_ones(9, *case["initial_state"].mT.shape[1:]).mT
    pool[[4, 2]] = case["initial_state"][[0, 2]]
    slots = torch.tensor([4, -1, 2], device=target.device)
    token_slots = torch.tensor([[4, 5, -1, 6], [8, 8, 8, 8], [0, 1, 3, 7]], device=target.device, dtype=torch.int32)
    out = step(target, case, slice(4), state=pool, slots=slots, token_slots=token_slots)
    target.close(out[::2], definition(case, 4)[0][::2])
    assert (out[1] == 0).all()
    assert (pool[8] == 1).all()
    assert torch.equal(pool[2], case["initial_state"][2])
    for sequence, token in ((0, 0), (0, 1), (0, 3), (2, 0), (2, 3)):
        target.close(pool[token_slots[sequence, token]], definition(case, token + 1)[1][sequence])


@over(MAIN)
def test_a_convolution_state_may_keep_more_tokens(target):
    case = RECURRENT["conv"](target.make)
    state = torch.cat([case["initial_state"][:, :1] * 9, case["initial_state"]], 1)
    target.close(step(target, case, slice(2), state=state), definition(case, 2)[0])
    assert torch.equal(state, torch.cat([case["initial_state"][:, 1:], case["x"][:, :2]], 1))


@over(MAIN)
@over_recurrent
def test_a_slot_past_the_pool_changes_nothing(target, kind):
    case = RECURRENT[kind](target.make)
    memory = case["initial_state"].clone()
    options = dict(state=memory[:1], slots=torch.tensor([1, 2, 2**40], device=target.device))
    if target.device == "cpu":
        with pytest.raises(ValueError, match="slots"):
            step(target, case, slice(1), **options)
    else:
        assert step(target, case, slice(1), **options).isnan().all()
    assert torch.equal(memory, case["initial_state"])


def cached(target, queries, page_size, lengths, **options):
    """A case of attention over 600 keys, and a step's arguments for each sequence's first `lengths`, then NaN."""
    case = target.make.attention(len(lengths), (queries, 600), (4, 2), causal=True, return_lse=True, **options)
    arguments = {n: x for n, x in case.arguments.items() if not n.startswith("cu_seqlens")}
    order = torch.randperm(len(lengths) * 600 // page_size, device=target.device)
    for name in "kv":
        cache = case[name].clone()
        arguments[name] = torch.stack([case[name][i, n : n + queries] for i, n in enumerate(lengths)])
        for i, n in enumerate(lengths):
            cache[i, n:] = torch.nan
        arguments[f"{name}_cache"] = cache.view(-1, page_size, *cache.shape[2:])[order]
    table = order.argsort().view(len(lengths), -1)
    arguments |= {"slots": table[:, 0]} if page_size == 600 else {"pages": table}
    return case, arguments | {"lengths": torch.tensor(lengths, device=target.device), "backend": target.backend}


@over(HALVES)
@pytest.mark.parametrize(
    ("queries", "page_size", "start", "options"),
    [
        (1, 600, 0, dict(sizes=(128, 128))),
        (3, 24, 2, dict(sizes=(40, 24), window=300, softcap=3.0, alibi=True, sinks=True)),
        (19, 1, 0, dict(sizes=(16, 16))),
    ],
    ids=["contiguous", "paged", "many-queries"],
)
def test_attention_step(target, queries, page_size, start, options):
    lengths = [start, 600 - queries, 70]
    case, arguments = cached(target, queries, page_size, lengths, **options)
    starts = torch.full_like(arguments["lengths"], start) if start else None
    out, lse = seqmix.attention_step(**arguments, starts=starts)
    again = seqmix.attention_step(
        **arguments | {"k": None, "v": None, "lengths": arguments["lengths"] + queries}, starts=starts
    )
    target.close(again[0], out)
    for i, n in enumerate(lengths):
        own = {"q": case["q"][i, None], **{name: case[name][i, None, start : n + queries] for name in "kv"}}
        for got, want in zip((out[i, None], lse[i, None]), oracle.attention(**doubled(case.arguments | own))):
            target.close(got, want)


@over(MAIN)
def test_attention_step_with_a_key_mask(target):
    case = target.make.attention(2, (3, 300), (2, 1), (512, 512), causal=True, window=200, holes=True, alibi=True)
    step = steps.as_step(case.with_(backend=target.backend))
    for name in ("k_cache", "v_cache"):
        step[name][~case["key_mask"]] = torch.nan
    target.close(step(), oracle.attention(**doubled(case.arguments)))


@over(MAIN)
def test_a_full_cache_stays_as_it_was(target):
    _, arguments = cached(target, 2, 600, [598, 598])
    arguments["lengths"] += torch.tensor([1, -999], device=target.device)
    before = arguments["k_cache"].nan_to_num()
    if target.device == "cpu":
        with pytest.raises(ValueError, match="lengths"):
            seqmix.attention_step(**arguments)
    else:
        assert seqmix.attention_step(**arguments)[0].isnan().all()
    assert torch.equal(arguments["k_cache"].nan_to_num(), before)


@over(MAIN)
def test_attention_padding_slots_give_zeros(target):
    _, arguments = cached(target, 1, 600, [5, 9])
    before = arguments["v_cache"].nan_to_num()
    assert (seqmix.attention_step(**arguments | {"slots": arguments["slots"] * 0 - 1})[0] == 0).all()
    assert torch.equal(arguments["v_cache"].nan_to_num(), before)


@over(ON_GPU)
def test_steps_replay_in_a_graph(target):
    cases = [RECURRENT[kind](target.make) for kind in ("conv", "gdn")]
    _, arguments = cached(target, 1, 24, [5, 300])

    def run(states, arguments):
        outs = [step(target, case, slice(1), state=state) for case, state in zip(cases, states)]
        outs.append(seqmix.attention_step(**arguments)[0])
        arguments["lengths"] += 1
        return outs

    copy = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    states, twins = ([case["initial_state"].clone() for case in cases] for _ in range(2))
    want, graph = [run(twins, copy) for _ in range(3)][-1], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = run(states, arguments)
    for _ in range(3):
        graph.replay()
    assert all(map(torch.equal, got, want))


@over(MAIN)
@pytest.mark.parametrize("kind", ["conv", "gdn", "attention"])
def test_steps_compile_and_still_update_in_place(target, kind, monkeypatch):
    monkeypatch.undo()  # Dynamo would trace the allocators that fill memory with NaN
    whole = RECURRENT.get(kind, lambda make: make.attention(2, (3, 40), causal=True))(target.make)
    plain, compiled = (steps.as_step(whole.with_(backend=target.backend)) for _ in range(2))
    function = torch.compile(getattr(seqmix, plain.operator), fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(function(**compiled.arguments), plain())
    for name, x in plain.floats.items():
        assert torch.equal(compiled[name], x)
