"""Where no back end is forced, the hopper back end may leave a call, or one direction of it, to Triton."""

import pytest
import torch

import seqmix
from seqmix.runtime import backends, hardware
from seqmix.verify import compare
from tests.support import offline
from tests.support.targets import BF16, FP16, FP32, HOPPER_SIZES, ON_HOPPER, over, target

# The second sequence has no keys, and the first has queries that see none.
PACKED = dict(lengths=(200, 150), bounds=[0, 140, 150, 195], bounds_k=[0, 100, 100, 150], causal=True, return_lse=True)
OPTIONS = dict(dropout=0.25, softcap=3.0, sinks=True)
# On a GPU of two processors: a call, and the directions that Triton takes.
ROUTES = {
    "few-queries": (dict(lengths=(40, 600), heads=(2, 1), **OPTIONS), {"forward"}),
    "no-keys": (dict(lengths=(60, 1100), heads=(1, 1), bounds=[0, 20, 60], bounds_k=[0, 0, 1100]), {"forward"}),
    "few-keys": (dict(**PACKED, heads=(2, 1), **OPTIONS), {"backward"}),
    "wide-heads": (dict(lengths=(20, 300), heads=(2, 1), sizes=(256, 256)), set()),
    # Several waves of work tiles, which walk the group's heads in both directions.
    "large-group": (dict(lengths=(330, 330), heads=(3, 1), sizes=(192, 128), causal=True), set()),
    "tiny": (dict(lengths=(9, 9)), {"forward", "backward"}),
    "long": (dict(lengths=(70, 520), heads=(1, 1), sizes=(128, 128)), set()),
}  # fmt: skip


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "preferred", lambda names, x: names)


def explained(case):
    return seqmix.explain(getattr(seqmix, case.operator), **case.arguments)


@over(ON_HOPPER)
@pytest.mark.parametrize("name", ROUTES)
def test_attention_is_right_on_each_route(target, name, monkeypatch):
    options, expected = ROUTES[name]
    case = target.make.attention(**options)
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=2))
    found = explained(case)
    assert {name for name in backends.DIRECTIONS if getattr(found, name).backend == "triton"} == expected
    assert all("faster" in getattr(found, name).refused["hopper"] for name in expected)
    assert not compare.misses(compare.errors(case), target.dtype)


@over(ON_HOPPER)
def test_what_hopper_serves(target):
    """The other tests are skipped where it refuses, so this one keeps it from refusing more."""
    make = target.make
    options = dict(blocks=(128, 256), softcap=3.0, dropout=0.1, sinks=True, ranges="rows", holes=True, window=9)
    cases = [make.attention(sizes=sizes, bounds=[0, 70], deterministic=True, **options) for sizes in HOPPER_SIZES]
    options = dict(formula="bounded", state=True, bounds=[0, 70], beta_logits=True, deterministic=True)
    cases += [make.delta_rule(heads=(1, 3), gate=gate, **options) for gate in (None, "head", "channel")]
    for case in cases:
        for dtype in (BF16, FP16, FP32):
            found = explained(case.with_(**{name: case[name].to(dtype) for name in "qkv"}))
            reason = found.forward.refused.get("hopper", "")
            assert "bfloat16 or float16" in reason if dtype == FP32 else not reason


@over([target("hopper", "cpu", BF16), target("hopper", "cpu", FP16)])
@pytest.mark.parametrize(
    ("gate", "length", "options", "refused_in"),
    [
        ("channel", 1024, {}, (BF16, FP16)),
        ("channel", 64, {}, (FP16,)),
        ("channel", 2**15, {}, ()),
        ("channel", 1024, dict(deterministic=True), ()),
        ("channel", 1024, dict(backend="hopper"), ()),
        ("head", 1024, {}, ()),
    ],
)
def test_only_small_kda_calls_go_to_triton(target, gate, length, options, refused_in):
    found = explained(target.make.delta_rule(1, length, gate=gate, **options))
    assert found.forward.backend == found.backward.backend == ("triton" if target.dtype in refused_in else "hopper")


@pytest.mark.parametrize(
    ("tokens", "heads", "sizes", "picks", "block", "forward", "backward"),
    [
        (8192, (128, 1), (576, 512), 2048, 1, "sparse_attention_hopper_forward", "hopper_input_gradients"),
        (8192, (64, 1), (512, 512), 640, 1, "sparse_attention_hopper_forward", "sparse_attention_hopper_backward"),
        (8192, (16, 2), (256, 256), 512, 4, "seqmix_attention_hopper_forward", "hopper_key_gradients"),
        (4096, (64, 4), (128, 128), 16, 128, "seqmix_attention_hopper_forward", "seqmix_attention_hopper_backward"),
        (32768, (64, 4), (128, 128), 16, 128, "hopper_block_forward", "block_backward"),
    ],
)
def test_sparse_attention_takes_its_route_from_the_shapes(tokens, heads, sizes, picks, block, forward, backward):
    q, k = (torch.empty(1, tokens, n, sizes[0], dtype=BF16) for n in heads)
    v = k[..., : sizes[1]] if heads[1] == 1 else torch.empty_like(k)
    indices = torch.empty(1, tokens, 1, picks, dtype=torch.int32)
    with offline.planning_for("sm_90"):
        found = seqmix.explain(seqmix.sparse_attention, q, k, v, indices, block=block)
    assert any(name.endswith(forward) for name in found.forward.kernels)
    assert any(name.endswith(backward) for name in found.backward.kernels)
