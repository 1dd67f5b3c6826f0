"""Where no back end is forced, the hopper back end may leave a call, or one direction of it, to Triton."""

from unittest import mock

import pytest

from seqmix.runtime import backends
from seqmix.verify import compare
from tests.support.targets import BF16, FP16, ON_GPU, over, target

pytest.importorskip("triton")

from seqmix.ops.attention import hopper
from seqmix.ops.attention import triton as portable
from seqmix.ops.delta import hopper as delta_hopper
from seqmix.ops.delta.ops import OPERATOR as DELTA
from seqmix.runtime.triton import hardware

# The second sequence has no keys, and the first has queries that see none.
PACKED = dict(lengths=(200, 150), bounds=[0, 140, 150, 195], bounds_k=[0, 100, 100, 150], causal=True, return_lse=True)
OPTIONS = dict(dropout=0.25, softcap=3.0, sinks=True)
# On a GPU of two processors: a call, and the directions that Triton takes.
ROUTES = {
    "few-queries": (dict(lengths=(40, 600), heads=(2, 1), **OPTIONS), {"forward"}),
    "no-keys": (dict(lengths=(60, 1100), heads=(1, 1), bounds=[0, 20, 60], bounds_k=[0, 0, 1100]), {"forward"}),
    "few-keys": (dict(**PACKED, heads=(2, 1), **OPTIONS), {"backward"}),
    "wide-heads": (dict(lengths=(20, 300), heads=(2, 1), sizes=(256, 256)), {"backward"}),
    # Several waves of jobs, which walk the group's heads in both directions.
    "large-group": (dict(lengths=(330, 330), heads=(3, 1), sizes=(192, 128), causal=True), set()),
    "tiny": (dict(lengths=(9, 9)), {"forward", "backward"}),
    "long": (dict(lengths=(70, 520), heads=(1, 1), sizes=(128, 128)), set()),
}  # fmt: skip


@over([target("hopper", "cpu", BF16), ON_GPU[1]])
@pytest.mark.parametrize("name", ROUTES)
def test_attention_is_right_on_each_route(target, name, monkeypatch):
    options, expected = ROUTES[name]
    case = target.make.attention(**options)
    want = compare.expected(case)
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.H100._replace(processors=2))
    if target.device == "cpu":  # where only eager serves unasked
        monkeypatch.setattr(backends, "choose", lambda *arguments: hopper)
    spies = {direction: mock.Mock(wraps=getattr(portable, direction)) for direction in ("forward", "backward")}
    with mock.patch.multiple(portable, **spies):
        got = compare.evaluate(case)
    assert {direction for direction, spy in spies.items() if spy.called} == expected
    assert not compare.misses({name: compare.error(got[name], want[name]) for name in want}, target.dtype)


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
def test_only_small_kda_calls_go_to_triton(target, gate, length, options, refused_in, monkeypatch):
    monkeypatch.setattr(DELTA, "_run", lambda problem: [delta_hopper.unsupported(problem)])
    reason = target.make.delta_rule(1, length, gate=gate, **options)()
    assert (reason is not None) == (target.dtype in refused_in)
