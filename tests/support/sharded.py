"""One rank of the tests of DTensors. With four ranks, the mesh cuts both the batch and the heads."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import seqmix
from seqmix.verify import compare, steps
from seqmix.verify.cases import Maker

QKV, STATES = dict(q=2, k=2, v=2), dict(initial_state=1)


def calls(make):
    """Each case, with the axis of the heads in those arguments that are to be cut along it. The rest stay plain."""
    options = dict(causal=True, sinks=True, alibi=True, return_lse=True)
    yield make.attention(2, (20, 20), (4, 2), **options, holes=True, blocks=(16, 16), mask_planes=(4,)), QKV
    yield make.attention(2, (20, 20), (4, 1), **options), dict(q=2, sinks=0)
    yield make.attention(1, (20, 20), (4, 2), bounds=[0, 7, 20]), QKV
    yield make.delta_rule(2, 20, (2, 4), (16, 16), formula="softplus", state=True), QKV | STATES
    yield make.delta_rule(2, 20, (2, 2), (16, 16), gate="channel", formula="softplus", state=True), QKV | dict(beta=2)
    yield make.linear_attention(2, 20, (1, 4), (16, 16), gate="dt", skip="head", state=True), dict(v=2) | STATES
    yield make.selective_scan((2, 20, 8), 4, state=True), dict(x=2, dt=2) | STATES
    yield make.selective_scan((2, 20, 8), 4, groups=4, restarts=[9]), dict(x=2, B=2, A=0)
    yield make.scan((2, 20, 4, 3), state=True), dict(gates=2, inputs=2) | STATES
    yield make.causal_conv((2, 20, 8), state=True), dict(x=2, weight=0, initial_state=2)
    yield make.gated_rms_norm((2, 20, 4, 8)), dict(x=2, gate=2)
    yield make.gated_rms_norm((2, 20, 16)), dict(x=2, gate=2)
    yield make.gated_rms_norm((2, 20, 16)).with_(group_size=4), dict(x=2, gate=2, weight=0)
    yield make.beta_sigmoid((2, 20, 4)), dict(x=2)
    yield make.sparse_attention(2, (20, 20), (4, 2), groups=2, count=5, sinks=True, return_lse=True), QKV
    yield make.sparse_attention(2, (20, 20), (4, 1), (32, 16), count=5, latent=True), dict(q=2)
    yield make.select_keys(2, (20, 20), 4, count=5), dict(q=2, weights=2)
    yield make.indexer_loss(2, 20, (4, 2)), dict(q=2, k=2)


def placed(x, mesh, axes):
    if all(axis is None for axis in axes):
        return x
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim).redistribute(
        mesh, [Replicate() if axis is None else Shard(axis) for axis in axes]
    )


def on_shards(case, mesh, cuts, wrap=lambda function: function):
    """The operator, as a function of whole tensors."""

    def call(**arguments):
        own = {name: placed(x, mesh, [cut.get(name) for cut in cuts]) for name, x in arguments.items()}
        found = wrap(getattr(seqmix, case.operator))(**own)
        return tuple(x.full_tensor() for x in found) if isinstance(found, tuple) else found.full_tensor()

    return call


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def check_operators(make, mesh):
    for number, (case, heads) in enumerate(calls(make)):
        rows = {name: 0 for name in heads if case[name].dim() > 2 and case.arguments.get("cu_seqlens") is None}
        want = compare.evaluate(case)
        for cuts in [(rows, heads)] if mesh.ndim == 2 else [(cut,) for cut in (rows, heads) if cut]:
            for wrap in [[], [compiled]][: 1 + (number in (0, 3) and cuts[-1] is heads)]:
                got = compare.evaluate(case, on_shards(case, mesh, cuts, *wrap))
                errors = {name: compare.error(x, want[name]) for name, x in got.items()}
                assert not compare.misses(errors, make.dtype), (case.operator, cuts, errors)


def check_steps(make, mesh):
    for case, axes in (
        (make.attention(2, (1, 9), (4, 2), causal=True), QKV | dict(k_cache=2, v_cache=2)),
        (make.sparse_attention(2, (1, 9), (4, 2), count=5), QKV | dict(k_cache=2, v_cache=2)),
        (make.delta_rule(2, 1, (2, 4), (16, 16), state=True), QKV | dict(state=1)),
        (make.selective_scan((2, 1, 8), 4, state=True), dict(x=2, state=1)),
        (make.causal_conv((2, 1, 8), state=True), dict(x=2, state=2)),
    ):
        for cut in (axes, dict.fromkeys(axes, 0)):
            whole, step = steps.as_step(case), steps.as_step(case)
            own = {name: distribute_tensor(step[name], mesh, [Shard(axis)]) for name, axis in cut.items()}
            torch.testing.assert_close(step(**own).full_tensor(), whole())
            torch.testing.assert_close({name: x.full_tensor() for name, x in own.items()}, {n: whole[n] for n in own})


def check_errors(make, mesh):
    case = make.attention(2, (8, 8), (6, 3))
    q, k = case["q"], case["k"]
    for pattern, changes in (
        (r"^q must be placed as Replicate\(\) or Shard\(0\) or Shard\(2\), got Shard", dict(q=placed(q, mesh, [1]))),
        ("^q must be placed .*got Partial", dict(q=DTensor.from_local(q, mesh, [Partial()]))),
        (r"^k must be placed .*, as q is Shard", dict(q=placed(q, mesh, [0]), k=placed(k, mesh, [2]))),
        ("^k must divide evenly", dict(q=placed(q, mesh, [2]))),
    ):
        with pytest.raises(ValueError, match=pattern):
            case(**changes)
    step = steps.as_step(make.causal_conv((2, 1, 8), state=True))
    with pytest.raises(ValueError, match="^state is updated in place"):
        step(x=placed(step["x"], mesh, [2]))


def check_dropout(make, mesh):
    """With q = 0 and v = identity, the output shows which weights were kept."""
    v = placed(torch.eye(24, device=make.device)[None, :, None].repeat(1, 1, 2, 1), mesh, [2])
    torch.manual_seed(0)
    kept = seqmix.attention(v * 0, v, v, dropout=0.5).full_tensor() > 0
    assert 0.3 < (kept[:, :, 0] == kept[:, :, 1]).float().mean() < 0.7


def main(device):
    size, make = dist.get_world_size(), Maker(torch.float64 if device == "cpu" else torch.bfloat16, device)
    mesh = init_device_mesh(device, (2, 2) if size == 4 else (size,))
    check_operators(make, mesh)
    if size < 4:
        check_steps(make, mesh)
        check_dropout(make, mesh)
    if size == 2:
        check_errors(make, mesh)
