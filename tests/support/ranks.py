"""One rank of the distributed tests. Each also computes the whole on its own, and compares its part.

A part is an operator, "layers" or "meta". On a GPU the parts are separate tests, so that they compile side by side.
"""

import copy
import functools
import os
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import seqmix
from seqmix import distributed, nn
from seqmix.compat import fla
from seqmix.compat.fla.modules import causal_conv1d
from seqmix.compat.fla.ranks import build_cp_context
from seqmix.verify import compare
from seqmix.verify.cases import Maker

LENGTH, PART = 160, None
PER_TOKEN = "q", "k", "v", "beta", "log_decay", "gates", "inputs", "x", "dt", "B", "C", "z"
# Even and uneven shards, one shorter than a convolution, and empty ones.
SPLITS = {1: [(160,)], 2: [(80, 80), (159, 1), (0, 160)], 3: [(48, 64, 48), (79, 1, 80), (96, 0, 64)]}
# Sequences that pass through a shard, end at a cut, are empty, and leave tokens over.
PACKINGS = [None, [0, 30, 150, 160], [2, 48, 48, 80, 81, 97, 155]]
PADDED = [0, 30, 150, -1, 0]


def calls(make, bounds, state=False):
    return [case for case in all_calls(make, bounds, state) if PART in (None, "compiled", case.operator)]


def all_calls(make, bounds, state):
    batch = 1 if bounds else 2

    def slow(case, name):  # a memory longer than a shard
        return case.with_(**{name: case[name] / 32})

    sizes, both = (128, 128) if make.device.type == "cuda" else (8, 12), dict(bounds=bounds, state=state)
    yield slow(make.delta_rule(batch, LENGTH, (1, 2), sizes, **both), "log_decay")
    yield make.delta_rule(batch, LENGTH, (2, 2), (16, 32), gate="channel", formula="softplus", **both)
    yield make.linear_attention(batch, LENGTH, (1, 2), sizes, gate="dt", skip="head", **both)
    yield slow(make.linear_attention(batch, LENGTH, (2, 2), (16, 32), gate="channel", **both), "log_decay")
    yield slow(make.scan((batch, LENGTH, 16), log_gates=True, **both), "gates")
    scan = make.scan((batch, LENGTH, 2, 8), reverse=True, **both)
    yield scan.with_(gates=scan["gates"] ** 0.1)
    yield make.causal_conv((batch, LENGTH, 16), dilation=1 + state, **both)
    yield slow(make.selective_scan((batch, LENGTH, 6), 4, **both), "A")
    if not bounds:  # sequences begin at a cut, beside one, and nowhere in a shard
        numbered = slow(make.selective_scan((batch, LENGTH, 6), 4, restarts=[48, 80, 159], **both), "A")
        yield numbered
        conv = make.causal_conv((batch, LENGTH, 16), **both)
        yield conv.with_(seq_idx=numbered["seq_idx"] % 2, return_state=False)
    if state:
        yield make.attention(batch, (LENGTH, LENGTH), (4, 4), bounds=bounds, ranges="runs", holes=True)
        return
    yield make.attention(batch, (LENGTH, LENGTH), (8, 4), bounds=bounds, causal=True, sinks=True, return_lse=True)
    yield make.attention(batch, (LENGTH, LENGTH), (6, 1), bounds=bounds, alibi=True, blocks=(64, 64), mask_planes=(6,))


def shard(x, lengths):
    return x.split(lengths, 1)[dist.get_rank()]


def summed(x):
    dist.all_reduce(
        total := x.to("cuda" if dist.get_backend() == "nccl" else "cpu", torch.float64, copy=True).contiguous()
    )
    return total.to(x.device)


def check_operator(case, lengths, wrap=lambda function: function, **more):
    """Every rank's loss has the whole final state in it, so each takes a share of its weight."""
    leaves = {name: x.detach().requires_grad_() for name, x in case.floats.items()}
    own = {name: shard(x, lengths) if name in PER_TOKEN else x for name, x in leaves.items()}
    results, by_token = [], [True, case.operator == "attention"]
    for found in (wrap(getattr(distributed, case.operator))(**case.arguments | own | more), case(**leaves)):
        results.append([found[0], found[1].mT if by_token[1] else found[1]] if isinstance(found, tuple) else [found])
    got, want = results
    weights = [Maker(x.dtype, x.device).normal(*x.shape) for x in want]
    own_weights = [shard(x, lengths) if cut else x / len(lengths) for x, cut in zip(weights, by_token)]
    d_got = torch.autograd.grad(got, list(leaves.values()), own_weights)
    d_want = torch.autograd.grad(want, list(leaves.values()), weights)
    own_want = [shard(x, lengths) if cut else x for x, cut in zip(want, by_token)]
    errors = {f"result {i}": compare.error(x, y) for i, (x, y) in enumerate(zip(got, own_want))}
    errors |= {f"d_{name}": compare.error(summed(x), y) for name, x, y in zip(leaves, d_got, d_want)}
    assert not compare.misses(errors, want[0].dtype), (case.operator, lengths, case["cu_seqlens"], errors)


def check_operators(device, splits):
    make = Maker(torch.bfloat16 if device == "cuda" else torch.float64, device)
    for lengths in splits:
        for bounds in PACKINGS:
            for case in (*calls(make, bounds), *calls(make, bounds, state=True)):
                check_operator(case, list(lengths))


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def check_compiled(device, splits):
    """With an empty shard too, and with the lengths given or exchanged."""
    make = Maker(torch.bfloat16 if device == "cuda" else torch.float64, device)
    for lengths, bounds, state, given in ((splits[0], None, False, True), (splits[-1], PACKINGS[2], True, False)):
        for case in calls(make, bounds, state):
            check_operator(case, list(lengths), compiled, shard_lengths=list(lengths) if given else None)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        for case in (make.scan((2, LENGTH, 4)), make.causal_conv((1, LENGTH, 4), bounds=PACKINGS[1])):
            if PART in (None, "compiled", case.operator):
                check_operator(case, list(splits[-1]), lambda f: compiled(f, "inductor"), shard_lengths=splits[-1])


def check_order(device, lengths):
    """Ranks must run their collectives in one order, though Inductor schedules each rank's graph in its own way."""
    case = Maker(torch.float64, device).scan((2, LENGTH, 4))
    gates, inputs = (x.requires_grad_() for x in (case["gates"] ** 0.1, case["inputs"]))

    def both_ways(scan, a, x, **more):
        ahead = checkpoint(scan, a, x, **more, use_reentrant=False)
        return scan(a, 2 * x, reverse=True, **more) * scan(a, x.sin(), **more) + ahead

    def split(a, x):
        return both_ways(distributed.scan, a, x, shard_lengths=lengths)

    def check_chain(graph, example):
        collectives = [node for node in graph.graph.nodes if "_after" in str(node.args[1:2])]
        assert len(collectives) == 3
        for before, node in pairwise(collectives):
            assert node.args[2].args[0] is before
        return make_boxed_func(graph)

    want = both_ways(seqmix.scan, gates, inputs)
    d_want = torch.autograd.grad(want.square().sum(), (gates, inputs))
    for backend in (aot_autograd(fw_compiler=check_chain, bw_compiler=check_chain), "inductor"):
        with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
            got = compiled(split, backend)(shard(gates, lengths), shard(inputs, lengths))
            d_got = torch.autograd.grad(got.square().sum(), (gates, inputs))
        torch.testing.assert_close(got, shard(want, lengths))
        torch.testing.assert_close([summed(x) for x in d_got], list(d_want))


def check_boundaries(device, lengths):
    """A padded tail means empty sequences, and on a GPU bad boundaries give NaN."""
    for case in calls(Maker(torch.bfloat16 if device == "cuda" else torch.float64, device), PADDED, state=True):
        check_operator(case, lengths)
        own = {name: shard(x, lengths) for name, x in case.floats.items() if name in PER_TOKEN}
        own["cu_seqlens"] = case["cu_seqlens"].new_tensor([0, 150, 30, 160, 160])
        with mock.patch("seqmix.runtime.sequences.check_boundaries"):  # as on a GPU
            out = getattr(distributed, case.operator)(**case.arguments | own, shard_lengths=lengths)
        assert (out[0] if isinstance(out, tuple) else out).isnan().all()


def check_graphs(device, lengths):
    for case in calls(Maker(torch.bfloat16, device), PACKINGS[1]):
        own = {name: shard(x, lengths) for name, x in case.floats.items() if name in PER_TOKEN}
        run = functools.partial(getattr(distributed, case.operator), **case.arguments | own, shard_lengths=lengths)
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = run()
        case["cu_seqlens"][1] = 77
        graph.replay()
        torch.testing.assert_close(captured, run(), rtol=0, atol=0)


def check_no_waiting(device, lengths):
    make = Maker(torch.bfloat16, device)
    for case in (*calls(make, PACKINGS[1]), *calls(make, None, state=True)):
        for bounds in {
            case["cu_seqlens"],
            case["cu_seqlens"] if case["cu_seqlens"] is None else case["cu_seqlens"].cpu(),
        }:
            own = {name: shard(x, lengths).requires_grad_() for name, x in case.floats.items() if name in PER_TOKEN}
            torch.cuda.set_sync_debug_mode("error")
            out = getattr(distributed, case.operator)(
                **case.arguments | own | {"cu_seqlens": bounds}, shard_lengths=lengths
            )
            torch.autograd.grad((out[0] if isinstance(out, tuple) else out).sum(), list(own.values()))
            torch.cuda.set_sync_debug_mode("default")


def check_isolation(device, lengths):
    """The first sequence crosses the first cut, and is NaN."""
    for case in calls(Maker(torch.bfloat16, device), [0, lengths[0] + 5, LENGTH]):
        own = {name: x.clone() for name, x in case.floats.items() if name in PER_TOKEN}
        for x in own.values():
            x[:, : lengths[0] + 5] = torch.nan
        own = {name: shard(x, lengths).requires_grad_() for name, x in own.items()}
        out = getattr(distributed, case.operator)(**case.arguments | own)
        out = out[0] if isinstance(out, tuple) else out
        clean = shard(torch.arange(LENGTH)[None] >= lengths[0] + 5, lengths)[0]
        assert all(x[:, clean].isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), list(own.values()))))


def check_traffic(device):
    """One all-gather each, of one size whatever the length."""
    make, size, sent = Maker(torch.float32, device), dist.get_world_size(), []
    for n in (10, 100):
        for case in (make.delta_rule(1, n, (1, 2), (8, 12)), make.scan((1, n, 5)), make.causal_conv((1, n, 6))):
            with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy:
                getattr(distributed, case.operator)(**case.arguments, shard_lengths=[n] * size)
            sent += [call.args[1].numel() for call in spy.call_args_list]
    assert sent == [2 * 8 * (8 + 12), 2 * 5, 3 * 6] * 2


def check_flas_context(device):
    size, make = dist.get_world_size(), Maker(torch.float64, device)
    case, lengths = make.delta_rule(1, 60, (1, 2), (8, 12), bounds=[0, 7, 30, 40, 60]), [60 // size] * size
    context = build_cp_context(case["cu_seqlens"], dist.group.WORLD)
    own = [shard(case[name], lengths) for name in ("q", "k", "v", "log_decay", "beta")]
    out, _ = fla.chunk_gated_delta_rule(*own, use_qk_l2norm_in_kernel=True, cp_context=context)
    torch.testing.assert_close(out, shard(case(), lengths))
    case = make.causal_conv((1, 60, 4), bounds=[0, 7, 30, 40, 60], activation=None)
    out, _ = causal_conv1d(shard(case["x"], lengths), case["weight"], case["bias"], cp_context=context)
    torch.testing.assert_close(out, shard(case(), lengths))


def check_dropout(device):
    """With q = 0 and v = identity, the output shows which weights were kept."""
    size = dist.get_world_size()
    v = shard(torch.eye(24, device=device)[None, :, None].expand(1, 24, size, 24), [24 // size] * size)
    for function in (distributed.attention, compiled(distributed.attention)):
        torch.manual_seed(0)
        kept = function(v * 0, v, v, dropout=0.5) > 0
        assert 0.3 < (kept[:, :, 0] == kept[:, :, 1]).float().mean() < 0.7


def check_errors(device):
    make, layer = Maker(torch.float32, device), nn.RGLRU(8, 1).to(device)
    for name, case in (
        ("shard_lengths", make.scan().with_(shard_lengths=[37])),
        ("initial_state", make.delta_rule().with_(initial_state=make.normal(2, 1, 64, 64))),
        ("beta", make.delta_rule().with_(beta=make.normal(1, 69, 1))),
        ("cu_seqlens", make.causal_conv((1, 9, 4), bounds=[0, 100])),
        ("q", make.attention(heads=(1, 1))),
    ):
        with pytest.raises(ValueError, match=f"^{name} .*, got "):
            getattr(distributed, case.operator)(**case.arguments)
    with pytest.raises(ValueError, match="^cache"):
        layer(make.normal(1, 4, 8), cache=layer.new_cache(1), group=dist.group.WORLD)


def check_disagreement(device):
    """Every rank raises, so that none is left waiting."""
    rank, size, x = dist.get_rank(), dist.get_world_size(), torch.ones(1, 20, 4, device=device)
    for pattern, y, options in (
        ("dtype", x.half() if rank else x.bfloat16(), {}),
        ("shape", x[..., : 3 + bool(rank)], {}),
        ("options", x, {"reverse": rank == 0}),
        ("^cu_seqlens", x, {"cu_seqlens": torch.tensor([0, 5 + rank, 20])}),
        ("^shard_lengths", x, {"shard_lengths": [25 if rank else 20] + [20] * (size - 1)}),
    ):
        for function in (distributed.scan, compiled(distributed.scan))[: 2 if pattern == "dtype" else 1]:
            with pytest.raises(ValueError, match=pattern), mock.patch.dict(os.environ, SEQMIX_CHECK_RANKS="1"):
                function(y, y, **options)
    with pytest.warns(UserWarning, match="boundaries in the whole"):
        distributed.scan(x, x, cu_seqlens=torch.tensor([0, 5, 20]), shard_lengths=[20] * size)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        mixers = [kind(32, 2, key_size=16) for kind in (nn.DeltaNet, nn.GatedDeltaNet, nn.KimiDeltaAttention)]
        mixers += [nn.Mamba2(32, 2, head_size=16, state_size=8), nn.RGLRU(32, 2), nn.Attention(32, 4, key_heads=2)]
        mixers.append(nn.Mamba(32, channels=8, state_size=4))
        self.mixers = torch.nn.ModuleList(
            [*mixers, nn.LatentAttention(32, 4, latent_size=16, head_size=8, rotary_size=8)]
        )

    def forward(self, x, **layout):
        for mixer in self.mixers:
            x = x + checkpoint(mixer, x, **layout, use_reentrant=False)
        return x


def sharded(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.mixers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_layers(device, lengths):
    """Split in time, under wrappers that average the ranks' gradients."""
    torch.manual_seed(0)
    whole, x = Model().to(device, torch.float64), torch.randn(1, LENGTH, 32, dtype=torch.float64).to(device)
    wrappers = torch.nn.parallel.DistributedDataParallel, lambda model: sharded(model, device)
    for wrap, bounds in zip(wrappers, (torch.tensor(PACKINGS[1], device=device), None)):
        model = wrap(copy.deepcopy(whole))
        got, want = model(shard(x, lengths), cu_seqlens=bounds, group=dist.group.WORLD), whole(x, cu_seqlens=bounds)
        torch.testing.assert_close(got, shard(want, lengths))
        (got.square().sum() * len(lengths)).backward()
        for own, d_want in zip(model.parameters(), torch.autograd.grad(want.square().sum(), whole.parameters())):
            torch.testing.assert_close(own.grad.full_tensor() if hasattr(own.grad, "full_tensor") else own.grad, d_want)


def check_compiled_layers(device, lengths):
    torch.manual_seed(0)
    model, x = Model().to(device, torch.float64), torch.randn(1, LENGTH, 32, dtype=torch.float64).to(device)
    for bounds, given in ((torch.tensor(PACKINGS[1], device=device), None), (None, lengths)):
        got = compiled(model)(shard(x, lengths), cu_seqlens=bounds, group=dist.group.WORLD, shard_lengths=given)
        grads = (torch.autograd.grad(y.square().sum(), model.parameters()) for y in (got, model(x, cu_seqlens=bounds)))
        for own, want in zip(*grads):
            torch.testing.assert_close(summed(own), want)


def check_training_from_meta(device):
    with torch.device("meta"):
        model = sharded(Model(), device)
    for parameter in model.to_empty(device=device).parameters():
        parameter.detach().fill_(torch.nan)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    x, optimizer, losses = torch.randn(2, 40, 32, device=device), torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(5):
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]


def main(device, part=None):
    global PART
    PART, size, backend = part, str(dist.get_world_size()), dist.get_backend()
    splits = SPLITS[int(size)]
    if PART != "compiled":
        check_operators(device, splits)
    check_boundaries(device, list(splits[0]))
    if backend == "nccl":
        check_no_waiting(device, list(splits[0]))
        check_graphs(device, list(splits[0]))
    else:
        check_isolation(device, list(splits[0]))
    if (device, PART) == ("cpu", None):
        check_traffic(device)
        check_flas_context(device)
        check_dropout(device)
        check_errors(device)
        check_disagreement(device)
        check_layers(device, list(splits[1]))
    if (backend, PART) == ("nccl", "scan") or (device, size, PART) == ("cpu", "2", None):
        check_order(device, list(splits[0]))
    if PART == "compiled" or backend == "nccl":
        check_compiled(device, splits)
        if PART in ("compiled", "layers"):
            check_compiled_layers(device, list(splits[0]))
        if PART in ("compiled", "meta"):
            check_training_from_meta(device)
