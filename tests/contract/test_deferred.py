"""Deferred states, and drafts in all the forms that the steps take."""

import pytest
import torch

import seqmix
from seqmix.chunked.pending import split_wide, widened
from seqmix.verify import oracle
from tests.support.serving import LAST, LONG, SHORT, Served, doubled, over_recurrent
from tests.support.streams import KINDS, Streams
from tests.support.targets import HALVES, MAIN, ON_GPU, over

EAGER = MAIN[0].values[0]


@over(HALVES)
@pytest.mark.parametrize("kind", KINDS)
def test_decoding_across_folds_beside_prefills(target, kind):
    streams = Streams(target, kind, 2, 70)
    for counts in ([1, 30], [4, 4], [4, 0], [3, 3], [1, 1], [2, 2], [26, 1], [1, 6], [1, 1]):
        streams.feed(counts)
    streams.check(streams.fold())


@over(MAIN[:2] + ON_GPU[:1])
def test_a_token_does_not_write_the_state(target):
    streams = Streams(target, "gdn", 1, 20)
    streams.feed([5])
    before = streams.state.clone()
    for _ in range(3):
        streams.feed([1])
    assert torch.equal(streams.state[-1], before[-1])


@over(MAIN)
@pytest.mark.parametrize(("kind", "drafts"), [("gdn", 3), ("kda", 7), ("mamba", 3)])
def test_rejected_drafts_only_move_a_count(target, kind, drafts):
    streams, accepted, most = Streams(target, kind, 2, 60, drafts=drafts), [1, 1], drafts + 1
    streams.feed([9, 5])
    for counts, kept in [([most, most], [most, 1]), ([most, 2], [3, 2]), ([most, most], [most, 2])] * 2:
        streams.feed(counts, kept, accepted=accepted)
        accepted = kept
    streams.check(streams.fold(accepted=accepted))


@over(MAIN)
@pytest.mark.parametrize("kind", ["gdn", "mamba"])
def test_a_sequence_goes_on_from_a_snapshot_or_another_slot(target, kind):
    streams = Streams(target, kind, 2, 60)
    streams.feed([3, 3])
    streams.feed([30, 1], snapshot_counts=[[7], [1]], snapshot_slots=[[1], [2]])
    streams.done[0] = 10
    streams.feed([2, 2], initial_slots=[1, 2])
    streams.slots, old = [3, 4], streams.slots
    streams.feed([1, 8], initial_slots=old)
    streams.check(streams.fold())


@over(MAIN)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("counts", [[1, 1], [30, 1]], ids=["decode", "prefill"])
def test_bytes_that_no_step_wrote_give_nan(target, counts):
    streams = Streams(target, "gdn", 2, 40)
    streams.feed([2, 2])
    streams.slots[0], before = 1, streams.memory[1].clone()
    assert streams.feed(counts)[0, : counts[0]].isnan().all()
    assert torch.equal(streams.memory[1], before)
    assert streams.fold()[0].isnan().all()
    streams.done[0] = 1
    streams.out[0] = streams.case(return_state=False)[0]
    streams.check()


@over(MAIN)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("count", "accepted"), [(2, 2), (2, 0), (5, 1)])
def test_drafts_that_do_not_fit_give_nan(target, count, accepted):
    streams = Streams(target, "mamba", 1, 40)
    streams.feed([2])
    before = streams.memory.clone()
    assert streams.feed([count], accepted=[accepted]).isnan().all()
    assert torch.equal(streams.memory, before)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda s: dict(pending=s.pools["pending"][:, 16:]), "pending_bytes"),
        (lambda s: dict(pending=s.pools["pending"].view(torch.int8)), "pending"),
        (lambda s: dict(pending=s.memory[:, : s.pools["pending"].shape[1]]), "pending must not share"),
        (lambda s: dict(deterministic=True), "pending_bytes"),
        (lambda s: dict(deterministic=True, pending=None), "deterministic"),
        (lambda s: dict(slots=[0]), "pending must be zeros"),
        (lambda s: dict(accepted=[2]), "accepted"),
        (lambda s: dict(accepted=[1], pending=None), "accepted"),
        (lambda s: dict(token_slots=[[1]]), "token_slots"),
        (lambda s: dict(fold=True), "fold"),
    ],
)
def test_bad_arguments_leave_the_slots_as_they_were(change, name):
    streams = Streams(EAGER, "gdn", 1, 9)
    streams.feed([2])
    before = streams.memory.clone()
    with pytest.raises((ValueError, TypeError), match=name):
        streams.feed([1], **change(streams))
    assert torch.equal(streams.memory, before)


@over(ON_GPU[:1])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_holds_a_step_through_many_folds(target, deterministic):
    if deterministic and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    streams = Streams(
        type(target)(None, "cuda", target.dtype), "gdn", 40, 150, size=128, pages=41, deterministic=deterministic
    )
    streams.feed(list(range(1, 41)))
    streams.feed([1] * 40)
    tokens, slots = {name: x[:, :1].clone() for name, x in streams.tokens.items()}, streams.integers(streams.slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = seqmix.delta_rule_step(**streams.options | tokens | streams.pools | streams.exact, slots=slots)
    for _ in range(70):
        at = torch.arange(40), torch.tensor(streams.done)
        for name, x in tokens.items():
            x[:, 0] = streams.tokens[name][at]
        graph.replay()
        streams.out[at], streams.done = out[:, 0], [n + 1 for n in streams.done]
    streams.check(streams.fold())


@pytest.mark.wide
def test_a_compiled_step_updates_both_pools():
    streams, compiled = (
        Streams(EAGER, "gdn", 1, 9),
        torch.compile(seqmix.delta_rule_step, fullgraph=True, backend="aot_eager"),
    )
    pools = {name: torch.zeros_like(x) for name, x in streams.pools.items()}
    for t in range(3):
        streams.out[:, t : t + 1] = compiled(
            **streams.options | pools | {n: x[:, t : t + 1] for n, x in streams.tokens.items()}
        )
    streams.done = [3]
    streams.check()


def test_a_compiled_step_takes_views_of_one_tensor_only_in_one_dtype():
    streams = Streams(EAGER, "gdn", 1, 9)
    (_, heads, keys, values), size = streams.pools["state"].shape, streams.pools["pending"].shape[1]
    shape = heads, values, keys
    wide = torch.zeros(1, *widened(shape, torch.float32, size))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(wide, tokens, dtype):
        pools = split_wide(wide, shape, size)
        pending = pools["pending"] if dtype is None else pools["pending"].view(dtype)
        return seqmix.delta_rule_step(**streams.options | tokens | pools | {"pending": pending})

    with pytest.raises(Exception, match="pending must have the dtype of state"):
        step(wide, streams.tokens, torch.uint8)
    for t in range(3):
        streams.out[:, t : t + 1] = step(wide, {n: x[:, t : t + 1] for n, x in streams.tokens.items()}, None)
    streams.done = [3]
    streams.check()


@over(MAIN)
@over_recurrent
@pytest.mark.parametrize("bounds", [LONG, SHORT], ids=["prefill", "decode"])
def test_booleans_and_a_padding_slot(target, kind, bounds):
    served = Served(target, kind, bounds)
    served.pool[0] = served.initial[0]
    served.check(served.step(slots=[0, 1, 0, 9, 2], initial_slots=[True] * 4 + [False], padding_slot=9), LAST)


@over(MAIN)
@pytest.mark.parametrize("deferred", [False, True])
def test_a_padding_slot_in_a_dense_batch(target, deferred):
    streams = Streams(target, "gdn", 3, 9, deferred=deferred)
    streams.feed([2] * 3)
    before = streams.memory[0].clone()
    assert (streams.feed([1] * 3, slots=[0, streams.slots[1], 0], padding_slot=0)[::2] == 0).all()
    assert torch.equal(streams.memory[0], before)
    streams.done[::2] = 2, 2
    streams.check()


@over(MAIN[:2] + ON_GPU[:1])
@pytest.mark.parametrize("kind", ["gdn", "mamba"])
def test_a_table_of_drafts(target, kind):
    streams, accepted = Streams(target, kind, 2, 30, deferred=False), [1, 1]
    table = streams.integers([[7, 6], [0, 1], [2, 3]]).T
    streams.feed([5, 2])
    for counts, kept in (([3, 3], [3, 1]), ([2, 3], [1, 2]), ([1, 0], [1, 0])):
        streams.feed(counts, kept, slots=table, accepted=accepted)
        accepted = kept
    streams.check()
    if target.device == "cpu":
        with pytest.raises(ValueError, match="accepted"):
            streams.feed([4, 1], slots=table, accepted=[1, 1])


@over(MAIN[:2] + ON_GPU[:1])
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("dilation", [1, 2])
def test_the_convolution_keeps_drafts_in_its_slot(target, dilation):
    case = target.make.causal_conv((2, 20, 40), dilation=dilation)
    x, reach = case["x"], (case["weight"].shape[1] - 1) * dilation
    options = {n: case[n] for n in ("weight", "bias", "activation", "dilation")} | {"backend": target.backend}
    want, state = (
        oracle.causal_conv(**doubled(case.arguments | {"return_state": True}))[0],
        x.new_zeros(2, reach + 2, 40),
    )
    seqmix.causal_conv_step(x[:, :5], **options, state=state[:, :reach])
    done, accepted = [5, 5], [1, 1]
    for kept in ([3, 1], [2, 3], [1, 1]):
        drafts = torch.stack(
            [torch.cat([x[i, at : at + k], x[i, : 3 - k]]) for i, (at, k) in enumerate(zip(done, kept))]
        )
        out = seqmix.causal_conv_step(drafts, **options, state=state, accepted=torch.tensor(accepted, device=x.device))
        for i, (at, k) in enumerate(zip(done, kept)):
            target.close(out[i, :k], want[i, at : at + k])
        done, accepted = [at + k for at, k in zip(done, kept)], kept
    before = state.clone()
    out = seqmix.causal_conv_step(x[:, :1], **options, state=state, accepted=torch.tensor([4, 0], device=x.device))
    assert out.isnan().all()
    assert torch.equal(state, before)
