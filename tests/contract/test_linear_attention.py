import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.runtime import hardware
from seqmix.verify import compare
from tests.support.targets import ALL, BF16, HALVES, MAIN, ON_GPU, known_miss, needs_gpu, over, target

GATES = [None, "constant", "head", "channel", "step"]
over_gates = pytest.mark.parametrize("gate", GATES)
IN_BF16 = [*(target(backend, "cpu", BF16) for backend in ("eager", "triton", "hopper")), *ON_GPU]


@over(ALL)
@over_gates
def test_matches_the_definition(target, gate):
    beta, skip = gate not in (None, "constant"), "head" if gate == "dt" else None
    target.check(target.make.linear_attention(2, 140, (1, 2), (128, 64), gate=gate, beta=beta, skip=skip, state=True))


@over(HALVES)
@pytest.mark.parametrize(("softplus", "limit"), [(True, (0.1, 0.7)), (False, (0, torch.inf)), (True, None)])
def test_mambas_step_and_skip_in_a_packed_batch(target, softplus, limit):
    options = dict(gate="dt", skip="channel", dt_softplus=softplus, dt_limit=limit, state=True, scale=1.0)
    case = target.make.linear_attention(1, 240, (2, 6), (32, 80), bounds=[2, 2, 172, 172, 173, 235, 235], **options)
    target.check(case)


@over(MAIN)
@pytest.mark.parametrize("gate", ["head", "channel"])
@pytest.mark.parametrize("sizes", [(8, 8), (100, 100), (128, 80), (128, 128), (64, 256), (256, 64)], ids=str)
def test_head_sizes(target, gate, sizes):
    target.check(target.make.linear_attention(1, 65, (1, 1), sizes, gate=gate, state=True))


@over(MAIN)
@pytest.mark.parametrize(("keys", "segment"), [(256, 0), (200, 128)])
def test_wide_keys_in_a_packed_batch(target, keys, segment, monkeypatch):
    monkeypatch.setattr("seqmix.ops.linear.hopper.config.segment_length", lambda *sizes: segment)
    options = dict(gate="dt", skip="head", state=True, bounds=[0, 270, 270, 300])
    target.check(target.make.linear_attention(1, 300, (1, 2), (keys, 64), **options))


@over(MAIN)
@pytest.mark.parametrize("processors", [2, 132])
def test_many_heads_share_q_and_k(target, processors, monkeypatch):
    """With few processors, a job sums a whole group, and the backward takes half of the heads at a time."""
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=processors))
    target.check(target.make.linear_attention(2, 130, (2, 8), (16, 16), gate="dt", skip="head", state=True))


@over(ON_GPU)
@pytest.mark.parametrize(("heads", "size"), [((8, 64), 64), ((1, 48), 64), ((8, 8), 128)], ids=str)
@pytest.mark.parametrize("bounds", [None, [0, 9000, 9037, 9037, 9548, 11000]], ids=["dense", "packed"])
def test_a_full_gpu_matches_eager(target, heads, size, bounds):
    shape = (1, 11000) if bounds else (10, 1000)
    case = target.make.linear_attention(*shape, heads, (128, size), gate="dt", skip="head", state=True, bounds=bounds)
    got, want = target.evaluate(case), compare.evaluate(case.with_(backend="eager"), dtype=torch.float32)
    for name in want:
        target.close(got[name], want[name])


@over(MAIN)
def test_recomputing_gives_the_same_gradients(target):
    case = target.make.linear_attention(length=140, gate="dt")
    saved, recomputed = target.evaluate(case), target.evaluate(case.with_(recompute=True))
    assert all(torch.equal(saved[name], recomputed[name]) for name in saved)


@over(HALVES)
@pytest.mark.parametrize(("gate", "packed"), [(None, False), ("head", True), ("channel", False)])
def test_a_long_sequence_is_split_exactly(target, gate, packed, monkeypatch):
    for module in ("ops.linear.hopper.config", "chunked.triton.config"):
        monkeypatch.setattr(f"seqmix.{module}.segment_length", lambda *sizes: 128)
    bounds = [0, 0, 330, 397] if packed else None
    case = target.make.linear_attention(1, 400, (1, 1), (16, 16), gate=gate, state=True, bounds=bounds)
    target.check(case.with_(log_decay=case["log_decay"] / 16) if gate else case)


@over(MAIN)
@pytest.mark.parametrize("gate", ["constant", "channel"])
@settings(max_examples=4)
@given(st.lists(st.integers(0, 270), min_size=2, max_size=5))
def test_random_boundaries(target, gate, bounds):
    target.check(target.make.linear_attention(1, 270, (1, 2), (16, 16), gate=gate, state=True, bounds=sorted(bounds)))


@over(IN_BF16)
@pytest.mark.parametrize(("gate", "factor"), [(None, 1), ("head", 1), ("head", 60), ("channel", 1), ("channel", 60)])
@pytest.mark.parametrize("batch", [1, pytest.param(8, marks=needs_gpu)])
def test_errors_in_bfloat16_are_within_the_delta_rules(target, gate, factor, batch):
    case = target.make.linear_attention(batch, 256, (2, 4), (128, 128), gate=gate)
    case = case.with_(backend=target.backend, **({"log_decay": case["log_decay"] * factor} if gate else {}))
    found = {name: error.whole for name, error in compare.errors(case).items()}
    assert found.pop("out") <= 0.0035
    if (target.backend, target.device, gate, factor, batch) == ("hopper", "cuda", "head", 60, 1):
        gates = found.pop("d_log_decay")  # plain PyTorch errs by 0.022
        assert max(found.values()) <= 0.0041, found
        known_miss(gates, bound=0.0041, measured=0.0049)
    assert max(found.values()) <= 0.0041, found


@over(HALVES)
@pytest.mark.parametrize("gate", ["head", "channel"])
@pytest.mark.parametrize("reset", [-30.0, -1e6, -torch.inf])
def test_resets_beside_weak_decay(target, gate, reset):
    case = target.make.linear_attention(2, 150, gate=gate, state=True)
    g = torch.full_like(case["log_decay"], -0.01)
    g[:, 5], g[:, 64:84] = reset, reset
    target.check(case.with_(log_decay=g))


@over(HALVES)
def test_beta_of_any_size_and_sign(target):
    case = target.make.linear_attention(length=72, state=True)
    target.check(case.with_(beta=target.tensor([0, 1e-6, -0.06, 0.07, -30, 50]).repeat(12).view(1, 72, 1)))


@over(MAIN)
@over_gates
def test_a_loss_on_the_final_state_alone(target, gate):
    one_rate = (target.backend, target.device, gate) == ("triton", "cuda", "constant")
    check_the_final_state_alone(target, target.make.linear_attention(gate=gate, state=True), one_rate)


@over(MAIN)
def test_a_loss_on_the_final_states_of_several_rates(target):
    check_the_final_state_alone(target, target.make.linear_attention(heads=(1, 4), gate="constant", state=True))


def check_the_final_state_alone(target, case, one_rate=False):
    got = compare.evaluate(case, lambda **given: seqmix.linear_attention(**given, backend=target.backend)[1])
    want = compare.evaluate(case, lambda **given: compare.oracle.linear_attention(**given)[1], torch.float64)
    for name in want.keys() - {"d_log_decay"} if one_rate else want:
        target.close(got[name], want[name])
    if one_rate:  # plain PyTorch errs by 0.025
        known_miss(compare.error(got["d_log_decay"], want["d_log_decay"]).whole, bound=0.01, measured=0.014)
