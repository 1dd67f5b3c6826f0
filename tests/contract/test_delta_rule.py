import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.runtime import hardware
from seqmix.verify import compare
from tests.support.targets import ALL, BF16, FP16, FP16_ON_GPU, HALVES, MAIN, ON_GPU, large, over, target

GATES = [None, "head", "channel"]
over_gates = pytest.mark.parametrize("gate", GATES)
IN_BF16 = [target("triton", "cpu", BF16), target("hopper", "cpu", BF16), target("eager", "cpu", BF16), *ON_GPU]
IN_FP16 = [*(target(backend, "cpu", FP16) for backend in ("eager", "triton", "hopper")), *FP16_ON_GPU]
SMALL = dict(heads=(1, 1), sizes=(64, 64))


@over(ALL)
@over_gates
def test_matches_the_definition(target, gate):
    target.check(target.make.delta_rule(2, 130, (1, 2), (128, 128), gate=gate, state=True))


@over(HALVES)
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize("formula", ["softplus", "bounded"])
def test_fused_inputs_in_a_packed_batch(target, gate, formula):
    options = dict(gate=gate, formula=formula, beta_logits=True, beta_scale=2, state=True, scale=0.3)
    target.check(target.make.delta_rule(1, 140, (2, 4), (32, 48), bounds=[2, 2, 72, 72, 73, 135, 135], **options))


@over(MAIN)
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize(
    "sizes", [(8, 8), (100, 100), (128, 64), (64, 128), (96, 192), (192, 64), (256, 256), (256, 512)], ids=str
)
def test_head_sizes(target, gate, sizes):
    target.check(target.make.delta_rule(1, 65, (1, 1), sizes, gate=gate, state=True, normalize_qk=False))


@over(ON_GPU)
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize("formula", [None, "softplus", "bounded"])
@pytest.mark.parametrize("size", [64, 128])
def test_full_tiles_with_fused_inputs_and_both_strengths_of_decay(target, gate, formula, size):
    options = dict(gate=gate, formula=formula, beta_logits=True, state=True, bounds=[0, 130, 131, 300])
    case = target.make.delta_rule(1, 300, (2, 4), (size, size), **options)
    case["log_decay"][:, 150:] = case["log_decay"][:, 150:] + 4 if formula else case["log_decay"][:, 150:] * 8
    target.check(case)


@over(MAIN)
@pytest.mark.parametrize("heads", [(2, 2), (1, 3), (1, 4), (1, 5), (1, 6)], ids=str)
def test_grouped_heads(target, heads):
    target.check(target.make.delta_rule(1, 100, heads, bounds=[0, 30, 100]))


@over([*ON_GPU, FP16_ON_GPU[1]])
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("bounds", [None, [0, 9000, 9037, 9037, 9548, 11000]], ids=["dense", "packed"])
def test_a_full_gpu_matches_eager(target, gate, bounds):
    case = target.make.delta_rule(
        *((1, 11000) if bounds else (10, 1000)), (8, 16), (128, 128), gate=gate, state=True, bounds=bounds
    )
    got, want = target.evaluate(case), compare.evaluate(case.with_(backend="eager"), dtype=torch.float32)
    for name in want:
        target.close(got[name], want[name])


@over(MAIN)
@over_gates
def test_recomputing_gives_the_same_gradients(target, gate):
    case = target.make.delta_rule(**SMALL, gate=gate)
    saved, recomputed = target.evaluate(case), target.evaluate(case.with_(recompute=True))
    assert all(torch.equal(saved[name], recomputed[name]) for name in saved)


@over(HALVES)
@pytest.mark.parametrize(
    ("gate", "bounds", "group"),
    [("head", None, 4), (None, None, 1), ("head", [0, 0, 4200, 4200], 1), ("channel", None, 1)],
)
def test_a_long_sequence_is_split_exactly(target, gate, bounds, group, monkeypatch):
    length = (2100 if target.dtype == BF16 else 1100) * (3 if bounds else 1)
    if target.device == "cpu" and target.backend != "eager":  # they are slow, so they get short segments
        length = 400
        for module in ("ops.delta.hopper.config", "chunked.triton.config"):
            monkeypatch.setattr(f"seqmix.{module}.segment_length", lambda *sizes: 128)
    bounds = bounds and [0, 0, length - 70, length - 3]
    case = target.make.delta_rule(1, length, (1, group), (16, 16), gate=gate, state=True, bounds=bounds)
    # Writes and decay so weak that the first token still counts at the end.
    case = case.with_(beta=case["beta"] / 64, **({"log_decay": case["log_decay"] / 256} if gate else {}))
    target.check(case)


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("state", [False, True])
def test_segments_that_forget_beside_ones_that_remember(target, state, monkeypatch):
    monkeypatch.setattr("seqmix.ops.delta.hopper.config.segment_length", lambda *sizes: 64)
    case = target.make.delta_rule(1, 300, state=state)
    g = case["log_decay"] / 64
    g[:, 140] = -200
    target.check(case.with_(beta=case["beta"] / 8, log_decay=g))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize(("processors", "bounds"), [(2, None), (132, [3, 300])])
def test_chunks_of_every_method_are_prepared_ahead_of_a_split(target, processors, bounds, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=processors))
    monkeypatch.setattr("seqmix.ops.delta.hopper.config.segment_length", lambda *sizes: 192)
    case = target.make.delta_rule(1, 310, (2, 4), gate="channel", state=True, bounds=bounds)
    g = case["log_decay"] / 16
    g[:, 70:110, 1::2, 5], g[:, 200:250, 1:3, 70] = -3, -9
    target.check(case.with_(log_decay=g))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
def test_one_block_takes_mild_and_strong_chunks_in_turn(target, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=1))
    case = target.make.delta_rule(1, 260, gate="channel", state=True, bounds=[0, 130, 130, 257])
    case["log_decay"][:, 64:194, :, 70] *= 100
    target.check(case.with_(log_decay=case["log_decay"].to(BF16)))


@over([target("hopper", "cpu", BF16), target("hopper", "cpu", FP16), ON_GPU[1], FP16_ON_GPU[1]])
def test_decay_on_both_sides_of_each_change_of_method(target):
    """A chunk's pairs are found at once, by blocks or by levels. These gates sum to either side of each limit."""
    per_token = (128 / 64, 128 / 32, 120 / 16) if target.dtype == BF16 else (8 / 64, 8 / 32, 8 / 16)
    limits = [bits * math.log(2) * factor for bits in per_token for factor in (0.99, 1.01)]
    case = target.make.delta_rule(1, 64 * len(limits), gate="channel", state=True)
    g = case["log_decay"] / 1024
    g[..., ::3] = -torch.tensor(limits, device=g.device).repeat_interleave(64)[:, None, None]
    target.check(case.with_(log_decay=g))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
def test_a_steep_block_between_flat_ones_hides_nothing(target):
    """Tokens reach across any block whose own decay is slight, however steep the blocks on either side are."""
    case = target.make.delta_rule(1, 192, gate="channel", state=True)
    g = case["log_decay"] / 1024
    for first in (0, 63 - 15, 64 + 16, 128 + 32):
        g[:, first + (0 if first % 64 < 32 else 15)] = -82
    target.check(case.with_(log_decay=g))


@over(MAIN)
@over_gates
@settings(max_examples=4)
@given(st.lists(st.integers(0, 140), min_size=2, max_size=5))
def test_random_boundaries(target, gate, bounds):
    target.check(target.make.delta_rule(1, 140, (1, 2), (16, 16), gate=gate, state=True, bounds=sorted(bounds)))


@over(IN_BF16)
@pytest.mark.parametrize(("gate", "factor"), [(None, 1), ("head", 1), ("head", 60), ("channel", 1), ("channel", 60)])
def test_error_bounds_in_bfloat16(target, gate, factor):
    case = target.make.delta_rule(1, 256, (4, 4) if gate != "head" else (2, 4), (128, 128), gate=gate)
    case = case.with_(backend=target.backend, **({"log_decay": case["log_decay"] * factor} if gate else {}))
    found = {name: error.whole for name, error in compare.errors(case).items()}
    assert found.pop("out") <= (0.005 if gate == "channel" else 0.004)
    assert max(found.values()) <= 0.0055, found


@over([target("eager", "cpu", BF16), *ON_GPU])
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize(("beta", "bounds"), [(0.99, (0.020, 0.0225)), (1.98, (0.04125, 0.045))])
def test_error_bounds_with_nearly_equal_keys(target, gate, beta, bounds):
    """On the benchmark's 32 heads, with their range of decays. The bounds are 1.25 times the errors on an H100."""
    case = target.make.delta_rule(1, 256, (16, 32) if gate == "head" else (32, 32), (128, 128), gate=gate)
    k = case["k"][:, :1] + 0.05 * case["k"]
    case = case.with_(backend=target.backend, k=k, beta=torch.full_like(case["beta"], beta))
    # The definition keeps a state per token, gigabytes at this size. In float64, eager matches it to 1e-11.
    want = compare.evaluate(case.with_(backend="eager"), dtype=torch.float64)
    found = {name: compare.error(x, want[name]).whole for name, x in compare.evaluate(case).items()}
    assert found.pop("out") <= bounds[0]
    assert max(found.values()) <= bounds[1], found


@over(HALVES)
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize("g", [-30.0, -100.0])
def test_strong_decay(target, gate, g):
    # The final state sees only each sequence's last token, so it takes several to make the errors typical ones.
    case = target.make.delta_rule(6, 75, **SMALL, gate=gate, state=True, normalize_qk=False)
    case = case.with_(log_decay=torch.full_like(case["log_decay"], g))
    target.check(case, floor=1e-6)
    own = (case["q"].double() * case["k"]).sum(-1, keepdim=True) * case["beta"][..., None] * case["v"]
    own /= case["q"].shape[3] ** 0.5
    target.close(case(backend=target.backend)[0], own)


@over(HALVES)
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize("reset", [-1e6, -torch.inf])
def test_resets_beside_weak_decay(target, gate, reset):
    case = target.make.delta_rule(4, 150, **SMALL, gate=gate, state=True, normalize_qk=False)
    g = torch.full_like(case["log_decay"], -0.01)
    g[:, 5], g[:, 64:84] = reset, reset
    target.check(case.with_(log_decay=g))


@over(HALVES)
@over_gates
def test_beta_at_and_near_zero(target, gate):
    case = target.make.delta_rule(length=72, **SMALL, gate=gate, state=True, normalize_qk=False)
    target.check(case.with_(beta=target.tensor([0, 1e-6, 0.06, 0.07, 1, 2]).repeat(12).view(1, 72, 1)))


@over(HALVES)
@pytest.mark.parametrize("beta", [0.99, 1.0, 1.99])
def test_repeated_keys(target, beta):
    case = target.make.delta_rule(length=128, **SMALL, gate=None, normalize_qk=False, scale=1, backend=target.backend)
    key = torch.zeros_like(case["k"])
    key[..., 0] = 1
    case = case.with_(q=key, k=key, beta=torch.full_like(case["beta"], beta))
    # Near beta = 2 the recurrence barely forgets, so each token's rounding lasts for the whole sequence.
    bound = target.tolerance * (128**0.5 if beta > 1 else 2)
    assert compare.error(case(), case["v"] if beta == 1 else compare.expected(case)["out"]).whole <= bound


@over(IN_FP16)
def test_a_state_beyond_the_range_of_float16(target):
    case = target.make.delta_rule(**SMALL, gate=None, state=True, normalize_qk=False, scale=2**-7)
    q, state = torch.zeros_like(case["q"]), torch.full_like(case["initial_state"], 2**17)
    q[..., 0] = 1
    out, final = case(q=q, beta=torch.zeros_like(case["beta"]), initial_state=state, backend=target.backend)
    assert (out == 1024).all()
    assert torch.equal(final, state)


def check_scaled(target, case, factors, loss):
    case = case.with_(**{name: (case[name].float() * f).to(case[name].dtype) for name, f in factors.items()})
    got = compare.evaluate(case, lambda **given: seqmix.delta_rule(**given, backend=target.backend).float() * loss)
    want = compare.evaluate(case, lambda **given: compare.oracle.delta_rule(**given) * loss, torch.float64)
    for name in want:
        # A result that underflows is held to the spacing of its dtype's smallest numbers, but may spoil no other.
        target.close(got[name], want[name], floor=torch.finfo(got[name].dtype).tiny)


# Factors on the arguments and on the loss, which take some value on the way to the results out of float16's range.
RANGES = {
    "large-state": (dict(initial_state=2**22, q=2**-8, beta=2**-10), 2**-8),
    "small-state": (dict(initial_state=2**-24, v=2**-10, q=2**12, beta=2**-10), 2**4),
    "small-scores": (dict(initial_state=2**-10, v=2**10, q=2**-8, k=2**-8), 1),
    "large-scores": (dict(initial_state=2**-10, v=2**-10, q=2**16, k=2**8, beta=2**-16), 2**4),
}


@over(IN_FP16)
@pytest.mark.parametrize("gate", GATES[1:])
@pytest.mark.parametrize("kind", RANGES)
def test_intermediates_beyond_the_range_of_float16(target, gate, kind):
    options = dict(gate=gate, state=True, normalize_qk=False, return_state=False)
    case = target.make.delta_rule(1, 70, (1, 2), (128, 128), **options)
    check_scaled(target, case.with_(beta=case["beta"].float()), *RANGES[kind])


@over(IN_BF16)
@pytest.mark.parametrize("factor", [2.0**-55, 2.0**55])
@pytest.mark.parametrize("names", [("v", "initial_state"), ("q",), ()], ids=["values", "queries", "loss"])
def test_kda_keeps_its_digits_over_a_wide_range_of_bfloat16(target, names, factor):
    case = target.make.delta_rule(1, 130, **SMALL, gate="channel", state=True, normalize_qk=False, return_state=False)
    # Almost 2^-128 per chunk: the strongest decay that the hopper back end factors around one point.
    case = case.with_(log_decay=torch.full_like(case["log_decay"], -1.38))
    check_scaled(target, case, dict.fromkeys(names, factor), 1 if names else factor)


@over(MAIN)
@over_gates
def test_a_loss_on_the_final_state_alone(target, gate):
    case = target.make.delta_rule(sizes=(64, 128), gate=gate, state=True, normalize_qk=False)
    got = compare.evaluate(case, lambda **arguments: seqmix.delta_rule(**arguments, backend=target.backend)[1])
    want = compare.evaluate(case, lambda **arguments: compare.oracle.delta_rule(**arguments)[1], torch.float64)
    for name in want:
        target.close(got[name], want[name])


@over(ON_GPU)
@large
def test_scratch_offsets_beyond_32_bits(target):
    case = target.make.delta_rule(1, 4100, (32, 32), (128, 128), bounds=range(4101), backend=target.backend)
    q, v = case["q"].requires_grad_(), case["v"].requires_grad_()
    out = case()
    together = out, *torch.autograd.grad(out.square().sum(), (q, v))
    solo = case(**{name: x[:, -1:] for name, x in case.floats.items()}, cu_seqlens=None)
    for got, want in zip(together, (solo, *torch.autograd.grad(solo.square().sum(), (q, v)))):
        target.close(got[:, -1], want[:, -1], floor=1e-6)
