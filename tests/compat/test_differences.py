"""Where the packages are more lenient than seqmix, or round elsewhere, their callers get what the packages give."""

import pytest
import torch
import torch.nn.functional as F

from seqmix.compat import causal_conv1d, fla, flash_attn, mamba_ssm, rotary
from seqmix.compat.fla import modules
from seqmix.compat.flash_attn import blocks, first_release
from seqmix.verify import oracle
from seqmix.verify.cases import Maker

assert_close = torch.testing.assert_close


@pytest.fixture
def make():
    return Maker(torch.float64)


def test_mamba_gates_before_it_rounds_to_float16():
    x, z = torch.full((1, 64, 1, 8), 50.0).half(), torch.full((1, 64, 1, 8), -5.0).half()
    B, dt, A = torch.full((1, 64, 1, 16), 4.0).half(), torch.ones(1, 64, 1).half(), torch.tensor([-0.02])
    ungated, states = oracle.linear_attention(
        B.double(), B.double(), x.double(), beta=dt.double(), A=A.double(), scale=1.0, return_state=True
    )
    want = (ungated * F.silu(z.double())).half()
    assert ungated.max() > torch.finfo(torch.float16).max
    assert_close(mamba_ssm.mamba_chunk_scan_combined(x, dt, A, B, B, 64, z=z), want)
    with torch.autocast("cpu", torch.float16):
        assert_close(mamba_ssm.mamba_chunk_scan_combined(x, dt, A, B, B, 64, z=z), want)
    token = x[:, 0], 0 * dt[:, 0, :, None].expand(1, 1, 8), A.expand(1, 8, 16), B[:, 0], B[:, 0]
    assert_close(mamba_ssm.selective_state_update(states.mT.float().contiguous(), *token, z=z[:, 0]), want[:, -1])


def test_the_dtypes_of_returned_states():
    x, dt = torch.ones(1, 9, 1, 8).bfloat16(), torch.ones(1, 9, 1)
    wanted = dict(cu_seqlens=torch.tensor([0, 4, 9]), return_final_states=True, return_varlen_states=True)
    _, final, by_sequence = mamba_ssm.mamba_chunk_scan_combined(x, dt, -torch.ones(1), x, x, 64, **wanted)
    assert (final.dtype, by_sequence.dtype) == (torch.float32, torch.bfloat16)
    assert fla.chunk_hgrn(x[:, :, 0], -x[:, :, 0], output_final_state=True)[1].dtype == torch.bfloat16


@torch.no_grad()
@pytest.mark.parametrize(("bounds", "in_place"), [([0, 1, 2, 3], True), ([0, 2, 2, 3], False)])
def test_flas_convolution_decodes_a_packed_batch_in_place(make, bounds, in_place):
    layer, x, cache = modules.ShortConvolution(6, 4).double(), make.normal(1, 3, 6), make.normal(3, 6, 4)
    before, bounds = cache.clone(), torch.tensor(bounds)
    want = modules.causal_conv1d(x, layer.weight[:, 0], None, None, before, True, "silu", cu_seqlens=bounds)
    assert_close(layer(x, None, None, cache, True, bounds, None), want)
    assert torch.equal(cache, want[1] if in_place else before)


def test_generating_with_gradients_on(make):
    def state(*shape):
        return make.normal(*shape).requires_grad_() * 1

    x, weight, q = make.normal(2, 6).requires_grad_(), make.normal(6, 4), make.normal(2, 1, 2, 8)
    steps = {
        lambda s: causal_conv1d.causal_conv1d_update(x, s, weight): state(2, 6, 4),
        lambda s: causal_conv1d.causal_conv1d_update(x, s, weight, cache_seqlens=torch.tensor([1, 2])): state(2, 6, 4),
        lambda s: modules.causal_conv1d_update(x, s, weight=weight)[0]: state(2, 6, 4),
        lambda s: mamba_ssm.selective_state_update(s, x, x.abs(), -weight.abs(), x[:, :4], x[:, 2:]): state(2, 6, 4),
        lambda s: flash_attn.flash_attn_with_kvcache(q, s[0], s[1], q, q, cache_seqlens=3): state(2, 2, 5, 2, 8),
    }
    for step, tracked in steps.items():
        plain = tracked.detach().clone()
        assert torch.equal(step(tracked), step(plain))
        assert torch.equal(tracked, plain)


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 1, lambda x: torch.stack([x, x]).unbind()[1]])
def test_rotary_in_place_under_autograd(make, source):
    x, cos, sin = (y.requires_grad_() for y in (make.normal(2, 5, 3, 8), make.normal(5, 2), make.normal(5, 2)))
    want, d_out = rotary.apply_rotary_emb(x, cos, sin), make.normal(2, 5, 3, 8)
    d_want = torch.autograd.grad(want, (x, cos), d_out)
    got = rotary.apply_rotary_emb(given := source(x), cos, sin, inplace=True)
    assert got.data_ptr() == given.data_ptr()
    assert_close((got, *torch.autograd.grad(got, (x, cos), d_out)), (want, *d_want))


def test_flas_norms(make):
    norm, x = modules.RMSNorm(8, zero_centered_weight=True, dtype=torch.float64), make.normal(3, 8)
    assert (norm.weight == 0).all()
    assert_close(norm(x), F.rms_norm(x, (8,), eps=1e-5))
    gated = modules.FusedRMSNormSwishGate(8, True, 1e-5, "cpu", torch.float64)
    assert_close(gated(x, x), F.rms_norm(x, (8,), eps=1e-5) * F.silu(x))


def test_flash_attns_backward_may_be_asked_for_some_gradients(make):
    (q, k, v, d_out), options = make.normal(4, 1, 9, 2, 8), (0.0, 0.3, True, -1, -1, 0.0, None, False)
    out, lse, _, _ = blocks._flash_attn_forward(q, k, v, *options)
    d_k, every = torch.empty_like(k), torch.empty(3, *k.shape, dtype=k.dtype)
    blocks._flash_attn_backward(d_out, q, k, v, out, lse, None, d_k, None, *options)
    blocks._flash_attn_backward(d_out, q, k, v, out, lse, *every, *options)
    assert torch.equal(d_k, every[1])


@pytest.mark.parametrize("gate", ["head", "channel"])
def test_a_beta_for_each_value_channel(make, gate):
    case = make.delta_rule(2, 9, (1, 2), (4, 3), gate=gate, formula="softplus", state=True)
    beta, function = make.normal(2, 9, 2, 3).sigmoid(), fla.fused_recurrent_gated_delta_rule
    function = function if gate == "head" else fla.fused_recurrent_kda
    given = {name: case[name] for name in ("q", "k", "v", "A_log", "dt_bias", "initial_state")}
    flags = dict(output_final_state=True, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True)
    got = function(**given, g=case["log_decay"], beta=beta, **flags)
    for channel in range(3):
        for own, want in zip(got, oracle.delta_rule(**case.arguments | {"beta": beta[..., channel]})):
            assert_close(own[..., channel], want[..., channel])


def packed_calls(make):
    (q, k, v), tables, g = make.normal(3, 12, 2, 8), make.normal(2, 12, 4), -make.normal(1, 12, 2).abs()
    mamba = q[None], g.abs(), -torch.ones(2), k[None], v[None], 64
    pages = torch.arange(4)[:, None] % 3
    return [
        lambda b: causal_conv1d.causal_conv1d_varlen_states(q[:, 0], b, 3),
        lambda b: rotary.apply_rotary_emb(q, *tables, cu_seqlens=b),
        lambda b: modules.RotaryEmbedding(8)(q[None], k[None], cu_seqlens=b)[0],
        lambda b: fla.fused_recurrent_simple_gla(q[None], k[None], v[None], g, reverse=True, cu_seqlens=b)[0],
        lambda b: mamba_ssm.mamba_chunk_scan_combined(*mamba, cu_seqlens=b, return_varlen_states=True)[1],
        lambda b: first_release.flash_attn_unpadded_func(q, k, v, b, b.clone(), None, None, 0.0, causal=True),
        lambda b: flash_attn.flash_attn_varlen_func(
            q, k.view(3, 4, 2, 8), v.view(3, 4, 2, 8), torch.tensor([0, 4, 12, 12, 12]), b, block_table=pages
        ),
    ]


def test_padded_and_bad_boundaries(make, monkeypatch):
    for call in packed_calls(make):
        want = call(torch.tensor([0, 3, 7, 7, 7]))
        assert want.isfinite().all()
        assert torch.equal(call(torch.tensor([0, 3, 7, -1, 0])), want)
        with pytest.raises(ValueError, match="cu_seqlens"):
            call(torch.tensor([0, 7, 3, 9, 9]))
        with monkeypatch.context() as as_on_a_gpu:
            as_on_a_gpu.setattr("seqmix.runtime.sequences.check_boundaries", lambda *given: None)
            as_on_a_gpu.setattr("seqmix.runtime.registration.Registered.check_values", lambda *given: None)
            assert call(torch.tensor([0, 7, 3, 9, 9])).isnan().all()
