import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqmix
from seqmix.ops.attention.hopper import config
from seqmix.runtime import hardware
from seqmix.runtime.explain import plans_of
from seqmix.verify import compare
from seqmix.verify.cases import Maker
from tests.support.targets import ALL, BF16, FP16, FP16_ON_GPU, HALVES, HOPPER_SIZES, MAIN, ON_GPU, over, target

PACKED = dict(lengths=(300, 290), bounds=[1, 1, 150, 150, 160, 295], bounds_k=[0, 9, 200, 200, 200, 290])
CORE = {
    "causal": dict(batch=2, lengths=(300, 300), heads=(4, 2), sizes=(128, 128), causal=True),
    "everything": dict(
        **PACKED, heads=(4, 2), sizes=(40, 24), causal=True, window=100, softcap=3.0, alibi=True, sinks=True,
        dropout=0.25, blocks=(16, 32), mask_planes=(5, 4), return_lse=True,
    ),
    "all-that-hopper-serves": dict(
        **PACKED, heads=(4, 2), causal=True, window=100, softcap=3.0, sinks=True, dropout=0.25, blocks=(128, 128),
        mask_planes=(5, 4), return_lse=True,
    ),
}  # fmt: skip
FEATURES = {
    "full": dict(lengths=(130, 400), return_lse=True),
    "more-queries": dict(lengths=(300, 70), causal=True, return_lse=True),
    "more-keys": dict(lengths=(70, 441), causal=True),
    "window": dict(lengths=(520, 520), causal=True, window=300),
    "two-sided-window": dict(lengths=(200, 260), window=(17, 140)),
    "own-key-only": dict(window=(0, 0), sinks=True),
    "negative-scale": dict(lengths=(70, 300), scale=-0.2),
    "softcap": dict(lengths=(70, 300), softcap=1.5),
    "alibi": dict(batch=2, lengths=(140, 300), alibi=True),
    "dropout": dict(batch=2, lengths=(200, 200), dropout=0.1, causal=True),
    "packed": dict(**PACKED, heads=(3, 1), return_lse=True),
    "blocks": dict(batch=2, lengths=(500, 600), blocks=(128, 128), causal=True),
    "blocks-16x256": dict(lengths=(150, 600), heads=(4, 2), blocks=(16, 256), mask_planes=(4,)),
    "blocks-128x256": dict(lengths=(150, 600), heads=(4, 2), blocks=(128, 256), mask_planes=(4,)),
    "blocks-by-sequence": dict(batch=2, lengths=(200, 300), blocks=(128, 128), mask_planes=(2, 1), density=0.3),
    "blocks-48x80": dict(batch=2, lengths=(200, 300), blocks=(48, 80), mask_planes=(2, 1), density=0.3),
}


@over(ALL)
@pytest.mark.parametrize("name", CORE)
def test_matches_the_definition(target, name):
    target.check(target.make.attention(**CORE[name]))


@over(HALVES)
@pytest.mark.parametrize("name", FEATURES)
def test_features(target, name):
    target.check(target.make.attention(**FEATURES[name]))


@over(MAIN)
@pytest.mark.parametrize(
    "sizes", [(8, 8), (100, 100), (128, 64), (64, 128), (192, 128), (256, 256), (512, 320)], ids=str
)
def test_head_sizes(target, sizes):
    target.check(target.make.attention(lengths=(65, 200), heads=(2, 1), sizes=sizes, causal=True))


@over(MAIN)
@pytest.mark.parametrize(
    "sizes, ranged", [((56, 24), False), ((32, 72), True), ((50, 20), True), ((40, 136), False)], ids=str
)
def test_heads_that_start_within_a_sector_keep_to_their_own_channels(target, sizes, ranged):
    case = target.make.attention(lengths=(70, 150), heads=(3, 3), sizes=sizes, causal=True, holes=ranged)
    target.check(case)
    case = case.with_(backend=target.backend, deterministic=True)
    want = compare.evaluate(case)
    for x in case.floats.values():
        x[:, :, ::2] = torch.nan
    for name, got in compare.evaluate(case).items():
        assert torch.equal(got[:, :, 1], want[name][:, :, 1]), name


@over([MAIN[1], ON_GPU[0]])
@pytest.mark.parametrize("sizes", [(80, 72), (88, 96), (136, 160), (184, 128), (24, 144), (264, 384)], ids=str)
@pytest.mark.parametrize(
    "more",
    [{}, dict(ranges="rows", holes=True, softcap=5.0, alibi=True), dict(ranges="rows", holes=True)],
    ids=["plain", "masked", "ranged"],
)
def test_heads_in_two_parts(target, sizes, more):
    target.check(target.make.attention(1, (70, 270), (2, 2), sizes, causal=True, **more))


@over(MAIN)
@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200)), min_size=2, max_size=4),
    st.integers(-1, 150),
    st.integers(-1, 150),
)
def test_random_boundaries_and_windows(target, bounds, left, right):
    queries, keys = (sorted(side) for side in zip(*bounds))
    case = target.make.attention(lengths=(200, 200), heads=(1, 1), bounds=queries, bounds_k=keys, window=(left, right))
    target.check(case, floor=0.1)


@over([target("triton", "cpu", BF16), *ON_GPU, *FP16_ON_GPU])
@pytest.mark.parametrize("name", ["causal", "full", "dropout", "blocks"])
def test_errors_are_near_those_of_plain_pytorch(target, name):
    case = target.make.attention(**(CORE | FEATURES)[name])
    got, want, plain = target.evaluate(case), compare.expected(case), compare.expected(case, None)
    for result in want:
        factor = 3 if result.startswith("d_") else 2
        assert (
            compare.error(got[result], want[result]).largest
            <= factor * compare.error(plain[result], want[result]).largest
        )


@over(MAIN)
def test_a_slope_per_sequence(target):
    case = target.make.attention(**PACKED)
    target.check(case.with_(alibi_slopes=target.make.normal(5, 2, wide=True).sigmoid() / 8))


@over(MAIN)
def test_no_keys(target):
    found = target.evaluate(target.make.attention(lengths=(4, 0), return_lse=True))
    assert (found["out"] == 0).all()
    assert (found["d_q"] == 0).all()
    assert (found["extra"] == -torch.inf).all()


@over(MAIN)
def test_empty_blocks_are_never_read(target):
    """The first 128 keys are masked for all, and the first 128 queries see nothing."""
    blocks = torch.ones(4, 4, dtype=torch.bool, device=target.device)
    blocks[0], blocks[:, 0] = False, False
    case = target.make.attention(lengths=(441, 441), block_mask=seqmix.BlockMask(blocks))
    want = compare.expected(case)
    case["k"][:, :128], case["v"][:, :128] = torch.nan, torch.nan
    got = target.evaluate(case)
    for name in want:
        target.close(got[name], want[name])
    assert (got["out"][:, :128] == 0).all()
    assert (got["d_q"][:, :128] == 0).all()


@over(MAIN)
def test_causal_masks_align_at_the_end(target):
    case = target.make.attention(lengths=(2, 5), causal=True, backend=target.backend)
    out = case(q=case["q"] * 0, v=target.tensor(range(5))[None, :, None, None].expand_as(case["v"]))
    assert out[0, :, 0, 0].tolist() == [1.5, 2]


@over(MAIN)
def test_very_low_scores_are_not_masked_ones(target):
    case = target.make.attention(lengths=(8, 8), backend=target.backend)
    out = case(q=torch.full_like(case["q"], 64), k=torch.full_like(case["k"], -64))
    target.close(out, case["v"].double().mean(1, keepdim=True))


@over([target("eager", "cpu", FP16), target("triton", "cpu", FP16), *FP16_ON_GPU])
def test_padded_keys_in_the_backward(target):
    case = target.make.attention(lengths=(1, 1))
    found = target.evaluate(case.with_(q=torch.full_like(case["q"], 4), k=torch.full_like(case["k"], -4)))
    assert torch.equal(found["out"], case["v"])
    assert found["d_q"].abs().max() < 1e-5
    assert found["d_k"].abs().max() < 1e-5


@over(MAIN)
def test_a_loss_on_the_log_sum_exp_alone(target):
    case = target.make.attention(lengths=(3, 8), return_lse=True, backend=target.backend)
    q = torch.zeros_like(case["q"], requires_grad=True)
    lse = case(q=q)[1]
    lse.sum().backward()
    target.close(lse, math.log(8))
    target.close(q.grad, case["k"].double().mean(1, keepdim=True) / 8)


@over(MAIN)
def test_returned_probabilities_explain_the_output(target):
    case = target.make.attention(batch=2, causal=True, dropout=0.3, return_probs=True, backend=target.backend)
    out, weights, kept = case()
    target.close(weights.sum(-1), 1.0)
    target.close(out, torch.einsum("bhij,bjhd->bihd", weights * kept / 0.7, case["v"].float()))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("sizes", HOPPER_SIZES, ids=str)
def test_one_block_takes_job_after_job(target, sizes, monkeypatch):
    """With ragged tiles, and work tiles that have nothing to walk."""
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=1))
    options = dict(**PACKED, heads=(2, 1), sizes=sizes, causal=True, softcap=3.0, dropout=0.25, sinks=True)
    target.check(target.make.attention(**options))


@over([target("triton", "cpu", BF16), ON_GPU[0]])
@pytest.mark.parametrize("options", [{}, dict(dropout=0.3, sinks=True, return_lse=True)], ids=["plain", "options"])
def test_far_keys_do_not_magnify_rounding_in_the_slopes_gradient(target, options):
    case = target.make.attention(1, (3, 600), alibi=True, backend=target.backend, **options)
    assert compare.errors(case.with_(alibi_slopes=case["alibi_slopes"].float() / 512))["d_alibi_slopes"].whole < 1e-4


@over([target("triton", "cpu", BF16), target("hopper", "cpu", BF16), *ON_GPU])
def test_a_lone_keys_gradient_is_zero_up_to_the_rounding_of_the_output(target):
    """The backward reads the output as it was rounded, which dropout's factor makes inexact."""
    case = target.make.attention(1, (4, 1), (1, 1), dropout=0.1, backend=target.backend)
    k, d_out = case["k"].requires_grad_(), target.make.normal(1, 4, 1, 64)
    out = case()
    slack = (out * d_out).float().abs().sum(3, keepdim=True) * torch.finfo(BF16).eps / 2
    bound = (slack * case["q"].abs()).sum(1, keepdim=True) / 64**0.5
    assert (torch.autograd.grad(out, k, d_out)[0].abs() <= bound).all()


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize(
    "sizes", [(8, 8), (40, 24), (72, 72), (96, 96), (104, 104), (112, 120), (136, 136), (64, 256), (208, 80)], ids=str
)
def test_hoppers_other_head_sizes(target, sizes, monkeypatch):
    """As on long sequences: on taller tiles where there are any, and with dQ summed in no fixed order."""
    monkeypatch.setattr(config, "_FAR_KEYS", 0)
    monkeypatch.setattr(config, "_MOST_ORDERED_KEYS", 0)
    make = Maker(target.dtype, target.device)
    target.check(make.attention(1, (230, 230), (2, 1), sizes, bounds=[0, 205, 230], causal=True))


WIDE = {
    "gemma": ((512, 512), dict(causal=True)),
    "latent": ((576, 512), dict(causal=True, latent=True, sinks=True, return_lse=True)),
    "every-option": ((512, 512), dict(ranges="runs", holes=True, softcap=5.0, dropout=0.2, blocks=(128, 128))),
    "packed": ((320, 256), dict(bounds=[0, 1, 1, 140, 270], window=(40, 9))),
    "wide-keys": ((264, 8), dict(blocks=(128, 128), mask_planes=(2,))),
    "wide-values": ((40, 392), dict(causal=True)),
}


@over(MAIN)
@pytest.mark.parametrize("name", WIDE)
def test_heads_above_256(target, name):
    sizes, options = WIDE[name]
    target.check(target.make.attention(1, (270, 270), (2, 1), sizes, **options))


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize(("queries", "size"), [(390, 128), (700, 72), (130, 256)])
def test_hoppers_clusters_share_their_keys(target, queries, size, monkeypatch):
    monkeypatch.setattr(config, "_FAR_KEYS", 0)
    monkeypatch.setattr(config, "_LEAST_MULTICAST_WAVES", 0)
    case = target.make.attention(2, (queries, 270), (2, 1), (size, size), causal=False, sinks=True, return_lse=True)
    launches = plans_of(seqmix.attention, **case.arguments, backend="hopper")["forward"].plan.launches
    assert "MULTICASTS=1" in launches[-1].kernel.source.macros
    target.check(case)
