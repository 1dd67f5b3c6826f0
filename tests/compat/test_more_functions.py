"""fla's linear attention, mamba-ssm, the first releases' interfaces and the helpers, against their definitions."""

import pytest
import torch
import torch.nn.functional as F

import seqmix
from seqmix.compat import causal_conv1d, fla, fla_2024, flash_attn, mamba_ssm
from seqmix.compat.fla import modules
from seqmix.compat.flash_attn import blocks, first_release, padding
from seqmix.verify import oracle
from seqmix.verify.cases import Maker

assert_close = torch.testing.assert_close


@pytest.fixture
def make():
    return Maker(torch.float64)


@pytest.mark.parametrize(
    ("function", "gate", "keyword"),
    [
        (fla.chunk_gla, "channel", "g"),
        (fla.fused_recurrent_gla, "channel", "gk"),
        (fla.chunk_simple_gla, "head", "g"),
        (fla.fused_chunk_simple_gla, "constant", "g_gamma"),
        (fla.fused_recurrent_simple_gla, "head", "g"),
    ],
)
def test_gla(make, function, gate, keyword):
    case = make.linear_attention(1, 40, (2, 2), (8, 12), gate=gate, beta=False, state=True, bounds=[0, 9, 40])
    options = {keyword: case["log_decay"], "initial_state": case["initial_state"], "cu_seqlens": case["cu_seqlens"]}
    got = function(case["q"], case["k"], case["v"], output_final_state=True, **options)
    assert_close(got, oracle.linear_attention(**case.arguments))


def test_lightning_in_both_directions(make):
    case = make.linear_attention(1, 40, (4, 4), (8, 12), gate=None, beta=False, state=True, bounds=[0, 9, 40])
    case = case.with_(log_decay=-2 * 0.75 * torch.arange(4.0).double())
    arguments = case["q"], case["k"], case["v"], 1, 4, None, case["initial_state"], True
    assert_close(fla.chunk_lightning_attn(*arguments, case["cu_seqlens"]), oracle.linear_attention(**case.arguments))
    out, state = fla.fused_recurrent_lightning_attn(*arguments, True, case["cu_seqlens"])
    own = {name: case[name][:, :9].flip(1) for name in "qkv"} | {"initial_state": case["initial_state"][:1]}
    assert_close(
        (out[:, :9].flip(1), state[:1]), oracle.linear_attention(**case.arguments | own | {"cu_seqlens": None})
    )


def test_hgrn_and_softmax_attention(make):
    case = make.scan(log_gates=True, state=True)
    assert_close(
        fla.chunk_hgrn(case["inputs"], case["gates"], case["initial_state"], True), oracle.scan(**case.arguments)
    )
    case = make.attention(heads=(4, 2), causal=True, window=5, sinks=True)
    got = fla.parallel_attn(case["q"], case["k"], case["v"], window_size=5, sink_bias=case["sinks"])
    assert_close(got, oracle.attention(**case.arguments))


@torch.no_grad()
@pytest.mark.parametrize("bounds", [None, [0, 70, 70, 150]])
def test_intermediate_states(make, bounds):
    case = make.delta_rule(1 if bounds else 2, 150, (1, 2), (8, 12), state=True, bounds=bounds)
    out, final, entering = fla.chunk_gated_delta_rule(
        *(case[name] for name in ("q", "k", "v", "log_decay", "beta")), None, case["initial_state"].mT, True, True,
        state_v_first=True, cu_seqlens=case["cu_seqlens"], return_intermediate_states=True,
    )  # fmt: skip
    assert_close((out, final.mT), oracle.delta_rule(**case.arguments))
    tokens = slice(70, 134) if bounds else slice(128)
    own = {name: x[-1:] if name == "initial_state" else x[-1:, tokens] for name, x in case.floats.items()}
    assert entering.shape[:2] == ((1, 4) if bounds else (2, 3))
    assert_close(entering[-1:, -1].mT, oracle.delta_rule(**case.arguments | own | {"cu_seqlens": None})[1])
    assert_close(entering[0, 0].mT, case["initial_state"][0])


def test_flas_convolution_keeps_a_whole_window(make):
    case = make.causal_conv((2, 9, 6))
    x, parameters = case["x"], dict(weight=case["weight"], bias=case["bias"], activation="swish")
    first, state = modules.causal_conv1d(x[:, :5], **parameters, output_final_state=True)
    assert_close(state, x[:, 1:5].mT)
    second, state = modules.causal_conv1d(x[:, 5:8], **parameters, initial_state=state, output_final_state=True)
    last, state = modules.causal_conv1d_update(x[:, 8:], state, **parameters)
    assert_close((torch.cat([first, second, last], 1), state), (oracle.causal_conv(**case.arguments), x[:, 5:].mT))
    states = causal_conv1d.causal_conv1d_varlen_states(x[0], torch.tensor([0, 2, 9]), 3)
    assert_close(states.mT, torch.stack([F.pad(x[0, :2], (0, 0, 1, 0)), x[0, 6:]]))


def test_fla_of_2024(make):
    case = make.delta_rule(2, 40, (3, 3), (8, 8), gate=None, state=True, normalize_qk=False)
    tensors = [case[name].transpose(1, 2) for name in ("q", "k", "v", "beta")]
    for function, chunk in ((fla_2024.chunk_delta_rule, [32]), (fla_2024.fused_recurrent_delta_rule, [])):
        out, state = function(*tensors, *chunk, case["initial_state"], True)
        assert_close((out.transpose(1, 2), state), oracle.delta_rule(**case.arguments))
    with pytest.warns(UserWarning, match="compat.fla_2024"):
        fla.chunk_delta_rule(*tensors, 32)


def test_only_flas_layers_convert():
    with pytest.raises(TypeError, match="^layer must"):
        fla.convert_layer(seqmix.nn.DeltaNet(8, 1))


def mamba_arguments(case):
    tensors = case["v"], case["beta"], case["A"], case["k"], case["q"], 64
    return tensors, dict(D=case["D"], dt_bias=case["dt_bias"], dt_softplus=True)


def test_mambas_scan_in_a_packed_batch(make):
    case = make.linear_attention(1, 40, (2, 4), (8, 12), gate="dt", skip="channel", bounds=[0, 9, 40], scale=1.0)
    (tensors, options), z = mamba_arguments(case), make.normal(1, 40, 4, 12)
    out, final, states = mamba_ssm.mamba_chunk_scan_combined(
        *tensors, **options, z=z, seq_idx=(torch.arange(40) >= 9)[None].int(), cu_seqlens=case["cu_seqlens"],
        dt_limit=(0.1, 0.5), return_final_states=True, return_varlen_states=True,
    )  # fmt: skip
    want, finals = oracle.linear_attention(**case.arguments, dt_limit=(0.1, 0.5), return_state=True)
    assert_close((out, final.mT, states.mT), (want * F.silu(z), finals[1:], finals))


@pytest.mark.parametrize("expanded", [True, False])
def test_mambas_update(make, expanded):
    case = make.linear_attention(2, 1, (2, 4), (8, 12), gate="dt", skip="head", state=True, scale=1.0)
    dt, A = case["beta"][:, 0, :, None].expand(2, 4, 12), case["A"][:, None, None].expand(4, 12, 8)
    D, bias = (case[name][:, None].expand(4, 12) for name in ("D", "dt_bias"))
    state, A = case["initial_state"].mT.contiguous(), A if expanded else A.contiguous()
    out = mamba_ssm.selective_state_update(
        state, case["v"][:, 0], dt, A, case["k"][:, 0], case["q"][:, 0], D, None, bias, True
    )
    assert_close((out[:, None], state.mT), oracle.linear_attention(**case.arguments))


def test_mambas_split_form_is_its_layer(make):
    layer, x = seqmix.nn.Mamba2(8, 4, head_size=6, state_size=5, groups=2).double(), make.normal(2, 20, 8)
    out = mamba_ssm.mamba_split_conv1d_scan_combined(
        layer.inputs(x), layer.conv.weight, layer.conv.bias, layer.dt_bias, -layer.A_log.exp(), layer.D, 64,
        rmsnorm_weight=layer.norm_weight, rmsnorm_eps=layer.eps, outproj_weight=layer.out.weight, headdim=6, ngroups=2,
        norm_before_gate=False,
    )  # fmt: skip
    assert_close(out, layer(x))


def test_flash_attention_1_masks_from_the_top_left(make):
    case = make.attention(1, (12, 20), bounds=[0, 7, 12], bounds_k=[0, 3, 20])
    q, k, v = (case[name][0] for name in "qkv")
    out = flash_attn.flash_attn_unpadded_func(
        q, k, v, case["cu_seqlens"], case["cu_seqlens_k"], 7, 17, 0.0, causal=True
    )
    for queries, keys in ((slice(7), slice(3)), (slice(7, 12), slice(3, 20))):
        own = [x.transpose(0, 1) for x in (q[queries], k[keys], v[keys])]
        assert_close(out[queries], F.scaled_dot_product_attention(*own, is_causal=True).transpose(0, 1))


def test_a_converted_block_mask(make):
    qkv, bounds, mask = make.normal(512, 3, 1, 8), torch.tensor([0, 512]), make.normal(32, 2) > 0
    assert first_release.convert_blockmask(torch.tensor([[1, 1], [0, 1]])).tolist() == [[1, -1], [2, 7]]
    converted = first_release.convert_blockmask(mask)
    got = flash_attn.flash_blocksparse_attn_func(qkv, bounds, converted, 0.0, 512, convert_mask=False)
    assert torch.equal(got, flash_attn.flash_blocksparse_attn_func(qkv, bounds, mask, 0.0, 512))


def test_varlen_on_a_paged_cache(make):
    case = make.attention(1, (12, 32), (4, 2), bounds=[0, 1, 12], bounds_k=[0, 16, 29], causal=True)
    k, v = (case[name].view(4, 8, 2, 64).flip(0) for name in "kv")
    bounds, table = (case["cu_seqlens"], case["cu_seqlens_k"]), torch.tensor([[3, 2], [1, 0]])
    out = flash_attn.flash_attn_varlen_func(case["q"][0], k, v, *bounds, 11, 16, causal=True, block_table=table)
    assert_close(out[None], oracle.attention(**case.arguments))


def test_blocks_of_keys_add_up_to_the_whole_backward(make):
    leaves, d_out = [make.normal(1, 20, 2, 8).requires_grad_() for _ in "qkv"], make.normal(1, 20, 2, 8)
    (q, k, v), options, parts = leaves, (0.0, 0.3, False, -1, -1, 0.0, None), []
    out, lse, _, _ = blocks._flash_attn_forward(q, k, v, *options, False)
    for keys in (slice(7), slice(7, 20)):
        own = q, k[:, keys], v[:, keys]
        parts.append([torch.empty_like(x) for x in own])
        blocks._flash_attn_backward(d_out, *own, out, lse, *parts[-1], *options, False)
    d_q, d_k, d_v = zip(*parts)
    want = torch.autograd.grad(seqmix.attention(q, k, v, scale=0.3), leaves, d_out)
    assert_close((sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1)), want)


def test_unpadding_rows_of_several_sequences(make):
    x = make.normal(2, 4, 3)
    packed, indices, bounds, longest = padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    x[0, 3] = 0
    assert torch.equal(padding.pad_input(packed, indices, 2, 4), x)
