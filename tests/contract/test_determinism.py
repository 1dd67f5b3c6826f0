"""What `deterministic=True` promises."""

from itertools import accumulate

import pytest
import torch

from seqmix.verify import compare
from tests.support.samples import over_operators, per_token, repeating
from tests.support.targets import MAIN, ON_GPU, over

CALLS = {
    "attention": lambda make, n: make.attention(1, (n, n), (2, 1), (128, 128), causal=True),
    "gated-delta": lambda make, n: make.delta_rule(1, n, (1, 2), (128, 128)),
    "kda": lambda make, n: make.delta_rule(1, n, gate="channel"),
    "scan": lambda make, n: make.scan((1, n, 24), log_gates=True),
    "selective": lambda make, n: make.selective_scan((1, n, 6), 4, fused=False),
    "scan-time-last": lambda make, n: make.scan((1, 3, n), dim=2),
}


def with_gradients(case, pick, **changes):
    """The output and gradients, for a loss on the part that `pick` takes."""
    found = compare.evaluate(case.with_(**changes), lambda **arguments: pick(case(**arguments)))
    return {name: x if name == "out" else pick(x) for name, x in found.items() if name != "d_A"}


@over(MAIN)
@pytest.mark.parametrize("operator", CALLS)
def test_a_sequence_does_not_depend_on_its_batch(target, operator):
    # On a GPU, long enough for time to be split otherwise.
    length, others = (4800, 40) if target.device == "cuda" else (144, 1)
    case = CALLS[operator](target.make, length).with_(deterministic=True, backend=target.backend)
    time, alone = case.arguments.get("dim", 1), with_gradients(case, lambda x: x)

    batch = {name: torch.cat([x.flip(time)] * others + [x]) for name, x in per_token(case).items()}
    in_batch = with_gradients(case, lambda x: x[-1:], **batch)
    row = {name: torch.cat([x.narrow(time, 3, 37), x, x.flip(time)], time) for name, x in per_token(case).items()}
    bounds = target.make.boundaries([0, *accumulate([37, 0, length, length])])
    packed = with_gradients(case, lambda x: x.narrow(time, 37, length), **row, cu_seqlens=bounds)
    differing = [
        f"{name} {where}"
        for where, found in (("in a batch", in_batch), ("packed", packed))
        for name in alone
        if not torch.equal(found[name], alone[name])
    ]
    assert differing == []


@over(ON_GPU)
@over_operators
def test_results_repeat_bit_for_bit(target, operator):
    options = {} if operator in ("scan", "selective", "conv") else {"sizes": (128, 128)}
    case = repeating(
        operator, target, 1000, 40, **options, **({"deterministic": True} if operator == "attention" else {})
    )
    want = compare.evaluate(case)
    differences = [(got != want[name]).any() for _ in range(200) for name, got in compare.evaluate(case).items()]
    assert not torch.stack(differences).any()


@over(MAIN[:1])
@pytest.mark.parametrize("operator", CALLS)
def test_pytorchs_switch_has_the_same_effect(target, operator, monkeypatch):
    case, seen = CALLS[operator](target.make, 40), []
    monkeypatch.setattr("seqmix.runtime.operator.Operator.__call__", lambda self, p: seen.append(p) or (None, None))
    torch.use_deterministic_algorithms(True)
    try:
        case()
    finally:
        torch.use_deterministic_algorithms(False)
    case()
    assert [problem.deterministic for problem in seen] == [True, False]
