"""The operators as citizens of PyTorch: registration, autocast, checkpointing and compilation."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqmix
from seqmix.runtime.operator import Operator
from seqmix.verify import compare, registry
from seqmix.verify.cases import Case, Maker
from tests.support.samples import over_operators, sample
from tests.support.targets import BF16, FP64, MAIN, ON_GPU, HopperMaker, over


@pytest.fixture
def poisoned_memory():
    """Dynamo would trace the patched allocators."""


def with_every_option(make, operator, length=20):
    bounds, on_hopper = [0, 7, 7, length - 1], isinstance(make, HopperMaker)
    sizes = (16, 8) if on_hopper else (4, 3)
    if operator == "attention":
        options = dict(window=9, softcap=5.0, sinks=True, return_lse=True, scale=0.5)
        options |= dict(blocks=(128, 128)) if on_hopper else dict(blocks=(16, 16), alibi=True)
        return make.attention(1, (length, length), (2, 1), sizes, bounds=bounds, causal=True, **options)
    if operator in ("sparse", "latent"):
        options = dict(bounds=bounds, count=3, block=2, sinks=True, return_lse=True, latent=operator == "latent")
        return make.sparse_attention(1, (length, length), (2, 1), sizes, **options)
    if operator == "indexer":
        return make.indexer_loss(1, length, (2, 1), 4, index_heads=2, index_size=4, count=3, bounds=bounds)
    if operator == "mamba":
        return make.linear_attention(1, length, (1, 2), sizes, gate="dt", skip="head", state=True, bounds=bounds)
    if operator == "scan":
        return make.scan((1, length, 3), state=True, bounds=bounds, log_gates=True, reverse=True)
    if operator == "conv":
        return make.causal_conv((1, length, 5), state=True, bounds=bounds)
    if operator == "norm":
        return make.gated_rms_norm((1, length, 2, 5))
    if operator == "beta":
        return make.beta_sigmoid((length, 3), 2.0)
    options = dict(formula="softplus", beta_logits=True, beta_scale=2.0, state=True, bounds=bounds)
    return make.delta_rule(1, length, (1, 2), sizes, gate="channel" if operator == "kda" else "head", **options)


over_all = pytest.mark.parametrize(
    "operator", ["attention", "sparse", "indexer", "gated-delta", "kda", "mamba", "scan", "beta", "conv", "norm"]
)


def opcheck(case):
    with mock.patch.object(Operator, "__call__", autospec=True, side_effect=Operator.__call__) as spy:
        case(**{name: x.requires_grad_() for name, x in case.floats.items()})
    registered, problem = spy.call_args.args
    problem = registered.flatten(problem)
    assert set(torch.library.opcheck(registered.op, problem).values()) == {"SUCCESS"}
    with torch.no_grad():
        problem = [x.detach() if isinstance(x, torch.Tensor) else x for x in problem]
        outputs = registered.op(*problem)
        grads = [torch.ones_like(x) for x in outputs[: registered.results]]
        arguments = (outputs[registered.first_kept :], grads, *problem)
        torch.library.opcheck(registered.backward_op, arguments, test_utils=("test_schema", "test_faketensor"))


@over(MAIN)
@over_all
def test_opcheck(target, operator):
    opcheck(with_every_option(target.make, operator).with_(backend=target.backend))


@over(MAIN[:1])
@pytest.mark.parametrize("operator", ["attention", "scan"])
def test_opcheck_on_dense_transposed_inputs(target, operator):
    case = sample("attention", target) if operator == "attention" else target.make.scan(state=True)
    opcheck(case.with_(**{name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in case.floats.items()}))


@over_all
def test_gradcheck(operator):
    case = with_every_option(Maker(FP64), operator, 9)
    names = [name for name in case.floats if name not in registry.entry(case.operator).constants]
    leaves = [case[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(lambda *xs: case(**dict(zip(names, xs))), leaves, fast_mode=True)


@over(MAIN)
@over_all
def test_compiles_whole_and_once(target, operator):
    torch.compiler.reset()
    function = getattr(seqmix, with_every_option(target.make, operator).operator)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((130, "default"), (150, "fail_on_recompile")):
        case = with_every_option(target.make, operator, length).with_(backend=target.backend)
        with torch.compiler.set_stance(stance):
            got = compare.evaluate(case, compiled)
        for name, want in compare.evaluate(case).items():
            target.close(got[name], want)


@over(MAIN)
def test_a_view_of_the_keys_compiles(target):
    torch.compiler.reset()
    case = with_every_option(target.make, "latent").with_(backend=target.backend)
    others = {name: x for name, x in case.arguments.items() if name not in ("q", "k", "v", "sinks")}

    def model(q, k, sinks, **unused):
        return seqmix.sparse_attention(q, k, k[..., : case["v"].shape[3]], sinks=sinks, **others)

    got = compare.evaluate(case, torch.compile(model, fullgraph=True, backend="aot_eager"))
    for name, want in compare.expected(case).items():
        target.close(got[name], want)


def test_a_graph_does_not_rely_on_its_inputs_being_views_of_each_other():
    torch.compiler.reset()
    case, compiled = with_every_option(Maker(), "latent"), torch.compile(seqmix.sparse_attention, backend="aot_eager")
    compiled(**case.arguments)
    apart = case.with_(v=torch.randn_like(case["k"])[..., : case["v"].shape[3]])
    torch.testing.assert_close(compiled(**apart.arguments), apart())


@pytest.mark.wide
@over([MAIN[0], *ON_GPU])
def test_inductor_with_one_tensor_in_several_roles(target):
    def model(x):
        y = seqmix.attention(x, x, x, causal=True) + seqmix.scan(x.sigmoid(), x)
        return seqmix.delta_rule(y, y, y, seqmix.beta_sigmoid(x[..., 0]), -x[..., 1].abs(), normalize_qk=True)

    torch.compiler.reset()
    case = Case("", {"x": target.make.normal(2, 70, 2, 64)})
    # Probing the CPU's vector instructions would take most of the test's time.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        got = compare.evaluate(case, torch.compile(model, fullgraph=True, dynamic=True))
    want = compare.evaluate(case, model)
    for name in want:
        assert compare.error(got[name], want[name]).whole < 2 * target.tolerance


@over(MAIN)
@over_operators
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, operator, reentrant):
    case, grads = sample(operator, target, 40), []
    for wrap in (lambda f, *xs: f(*xs), lambda f, *xs: checkpoint(f, *xs, use_reentrant=reentrant)):
        leaves = [x.clone().requires_grad_() for x in case.floats.values()]
        wrap(lambda *xs: case(**dict(zip(case.floats, xs)))[0], *leaves).square().sum().backward()
        grads.append([x.grad for x in leaves])
    for got, want in zip(*grads):
        target.close(got, want)


@over([MAIN[0], *ON_GPU])
@pytest.mark.parametrize("operator", ["attention", "gated-delta"])
def test_autocast_narrows_q_k_and_v_alone(target, operator):
    case = sample(operator, target, bounds=[0, 70])
    narrow = case.with_(**{name: case[name].to(BF16) for name in "qkv"})
    want = compare.evaluate(narrow)
    with torch.autocast(target.device, BF16):
        got = compare.evaluate(narrow.with_(q=narrow["q"].float(), k=narrow["k"].float()))
    assert (got["out"].dtype, got["extra"].dtype, got["d_q"].dtype) == (BF16, torch.float32, torch.float32)
    assert torch.equal(got["out"], want["out"])
    assert torch.equal(got["d_v"], want["d_v"])


@over(MAIN[:1])
@over_operators
def test_second_derivatives_are_refused(target, operator):
    case = sample(operator, target)
    x = next(iter(case.floats.values())).requires_grad_()
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(case()[0].sum(), x, create_graph=True)
