from unittest import mock

import pytest
import torch

import seqmix
from seqmix.compat import accelerated_scan, causal_conv1d, fla, flash_attn
from seqmix.verify import oracle
from seqmix.verify.cases import Maker

assert_close = torch.testing.assert_close


@pytest.fixture
def make():
    return Maker(torch.float64)


def test_accelerated_scan(make):
    case = make.scan((2, 3, 50), dim=2)
    for function in (accelerated_scan.scan, accelerated_scan.parallel_scan):
        assert_close(function(case["gates"], case["inputs"]), oracle.scan(**case.arguments))


def test_fla_delta_rule(make):
    case = make.delta_rule(gate=None, state=True, bounds=[0, 9, 70], scale=0.5)
    got = fla.chunk_delta_rule(
        *[case[n] for n in ("q", "k", "v", "beta")], 0.5, case["initial_state"], True, True, case["cu_seqlens"]
    )
    assert_close(got, oracle.delta_rule(**case.arguments))


@pytest.mark.parametrize(("gate", "formula"), [("head", "softplus"), ("channel", "softplus"), ("channel", "bounded")])
def test_fla_gated_rules_with_everything_fused(make, gate, formula):
    case = make.delta_rule(
        1, 40, (1, 2), (8, 12), gate=gate, formula=formula, state=True, beta_logits=True, beta_scale=2
    )
    function = fla.chunk_kda if gate == "channel" else fla.chunk_gated_delta_rule
    out, state = function(
        *[case[name] for name in ("q", "k", "v", "log_decay", "beta")], None, case["initial_state"].mT, True, True,
        use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True, state_v_first=True, use_gate_in_kernel=True,
        A_log=case["A_log"], dt_bias=case["dt_bias"].flatten(), chunk_size=32, cu_seqlens_cpu=None,
        **({"lower_bound": -2.0} if formula == "bounded" else {}),
    )  # fmt: skip
    assert_close((out, state.mT), oracle.delta_rule(**case.arguments))


def test_fla_defaults_and_refusals(make):
    case = make.delta_rule(normalize_qk=False)
    tensors = [case[name] for name in ("q", "k", "v", "log_decay", "beta")]
    out, state = fla.chunk_gated_delta_rule(*tensors, head_first=False)
    assert state is None
    assert_close(out, oracle.delta_rule(**case.arguments))
    for name in ("head_first", "allow_neg_eigval", "use_gate_in_kernel", "unheard_of"):
        with pytest.raises((TypeError, ValueError), match=name):
            fla.chunk_gated_delta_rule(*tensors, **{name: True})
    with pytest.raises(ValueError, match="g must"):
        fla.chunk_kda(*tensors)
    assert_close(fla.fused_beta_sigmoid(case["v"], 2), 2 * case["v"].sigmoid())


def test_flash_attn_dense_variants(make):
    case = make.attention(2, alibi=True, scale=0.3, causal=True, window=(20, -1), softcap=4.0)
    q, k, v, rest = case["q"], case["k"], case["v"], (0.0, 0.3, True, (20, -1), 4.0, case["alibi_slopes"])
    want = oracle.attention(**case.arguments)
    assert_close(flash_attn.flash_attn_func(q, k, v, *rest), want)
    assert_close(flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), *rest), want)
    assert_close(flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), *rest), want)
    with pytest.raises(ValueError, match="qkv"):
        flash_attn.flash_attn_qkvpacked_func(q)


def test_flash_attn_packed_variants(make):
    case = make.attention(bounds=[0, 30, 70], causal=True)
    q, k, v, bounds = case["q"][0], case["k"][0], case["v"][0], case["cu_seqlens"]
    want, both = oracle.attention(**case.arguments)[0], (bounds, bounds, 40, 40)
    assert_close(flash_attn.flash_attn_varlen_func(q, k, v, *both, causal=True), want)
    assert_close(flash_attn.flash_attn_varlen_kvpacked_func(q, torch.stack([k, v], 1), *both, causal=True), want)
    assert_close(
        flash_attn.flash_attn_varlen_qkvpacked_func(torch.stack([q, k, v], 1), bounds, 40, 0.0, None, True), want
    )


def test_flash_attn_block_sparse_with_probabilities(make):
    case = make.attention(lengths=(330, 330), bounds=[0, 30, 330], blocks=(16, 256), dropout=0.2, return_lse=True)
    qkv, blocks = torch.stack([case[name][0] for name in "qkv"], 1), case["block_mask"].blocks
    out, lse, signed = flash_attn.flash_blocksparse_attn_func(
        qkv, case["cu_seqlens"], blocks.int(), 0.2, 300, return_attn_probs=True
    )
    assert signed.shape == (2, 2, 300, 300)
    assert (signed < 0).sum() / (signed != 0).sum() == pytest.approx(0.2, abs=0.01)
    want, want_lse = oracle.attention(**case.arguments, kept=signed >= 0)
    assert_close((out, lse), (want[0], want_lse[0].nan_to_num(neginf=torch.inf)))
    assert isinstance(case["block_mask"].to("cpu"), seqmix.BlockMask)


@pytest.mark.parametrize("gate", [None, "head", "channel"])
@pytest.mark.parametrize("length", [1, 5])
@torch.no_grad()
def test_fla_recurrent_rules(make, gate, length):
    case = make.delta_rule(2, length, (1, 2), (8, 12), gate=gate, state=True)
    want, before = oracle.delta_rule(**case.arguments), case["initial_state"].clone()
    q, k, v, beta, g = (case.arguments.get(name) for name in ("q", "k", "v", "beta", "log_decay"))
    rest, gates = (None, case["initial_state"], True, True), (None, g) if gate == "channel" else (g, None)
    assert_close(fla.fused_recurrent_gated_delta_rule(q, k, v, *gates, None, beta, *rest), want)
    if gate == "channel":
        assert_close(fla.fused_recurrent_kda(q, k, v, g, beta, None, None, *rest), want)
    if gate is None:
        assert_close(fla.fused_recurrent_delta_rule(q, k, v, beta, *rest), want)
    assert torch.equal(case["initial_state"], before)


@pytest.mark.parametrize("interleaved", [False, True])
def test_flash_attn_with_kvcache_and_rotary(make, interleaved):
    case, angles = make.attention(2, (3, 10), (4, 2), (8, 8), causal=True), make.normal(16, 2)

    def turned(x):
        pairs = [0, 2, 1, 3] if interleaved else [0, 1, 2, 3]
        z = torch.complex(x[..., pairs[:2]], x[..., pairs[2:]]) * (1j * angles[10 - x.shape[1] : 10, None]).exp()
        return torch.cat([torch.cat([z.real, z.imag], -1)[..., pairs], x[..., 4:]], -1)

    q, k, v = turned(case["q"]), turned(case["k"]), case["v"]
    k_cache, v_cache = (torch.cat([x[:, :7], x[:, :7] * 0], 1).flip(0) for x in (k, v))
    out = flash_attn.flash_attn_with_kvcache(
        case["q"], k_cache, v_cache, case["k"][:, 7:], v[:, 7:], angles.cos(), angles.sin(), 7, torch.tensor([1, 0]),
        causal=True, rotary_interleaved=interleaved,
    )  # fmt: skip
    assert_close(out, oracle.attention(q, k, v, causal=True))
    assert_close(k_cache.flip(0)[:, :10], k)


def test_causal_conv1d(make):
    case = make.causal_conv(state=True)
    x, state, parameters = case["x"].mT, case["initial_state"].mT.contiguous(), (case["weight"], case["bias"])
    want = [y.mT for y in oracle.causal_conv(**case.arguments)]
    assert_close(causal_conv1d.causal_conv1d_fn(x, *parameters, None, state, True, None, "swish"), want)
    assert_close(causal_conv1d.causal_conv1d_update(x[..., 0], state, *parameters, "silu"), want[0][..., 0])
    assert_close(causal_conv1d.causal_conv1d_update(x[..., 1:], state, *parameters, "silu"), want[0][..., 1:])
    assert_close(state, want[1])
    solo = torch.cat([causal_conv1d.causal_conv1d_fn(part, *parameters) for part in x.split(20, 2)], 2)
    assert_close(causal_conv1d.causal_conv1d_fn(x, *parameters, (torch.arange(37) // 20).expand(2, 37)), solo)


def test_causal_conv1d_with_a_ring_for_a_state(make):
    case = make.causal_conv()
    x, want = case["x"].mT, oracle.causal_conv(**case.arguments).mT
    rings, slots, lengths = x.new_zeros(3, x.shape[1], 5), torch.tensor([2, -1]), torch.tensor([3, 0])
    for start, end in (0, 2), (2, 9), (9, 10), (10, 37):
        options = case["weight"], case["bias"], "silu", lengths + start, slots
        out = causal_conv1d.causal_conv1d_update(x[..., start:end], rings, *options)
        assert_close(out[0], want[0, :, start:end])
    assert torch.equal(rings[2, :, (3 + torch.arange(32, 37)) % 5], x[0, :, 32:])
    assert not rings[:2].any()


def test_causal_conv1d_with_padding_and_a_state_compiles(make):
    case, numbers = make.causal_conv((1, 12, 6), state=True), torch.tensor([[0] * 5 + [1] * 4 + [-1] * 3])
    x, state, parameters = case["x"].mT, case["initial_state"].mT, (case["weight"], case["bias"])
    function = causal_conv1d.causal_conv1d_fn
    want = [function(x[..., :5], *parameters, None, state), function(x[..., 5:9], *parameters), 0 * x[..., 9:]]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, *parameters, numbers, state), torch.cat(want, 2))


@pytest.mark.parametrize("slots", [[0, 3], [1, 1]])
def test_causal_conv1d_checks_a_ring_s_slots(make, slots):
    case, rings = make.causal_conv(), make.normal(3, 24, 5)
    with pytest.raises(ValueError, match="^conv_state_indices"):
        causal_conv1d.causal_conv1d_update(
            case["x"].mT, rings, case["weight"], None, None, torch.tensor([0, 0]), torch.tensor(slots)
        )


def test_flash_attn_finds_probabilities_only_if_they_are_read(make):
    case = make.attention(causal=True, window=(9, -1))
    q, k, v = (case[name] for name in "qkv")
    _, want_lse, want, _ = case(return_lse=True, return_probs=True)
    options = dict(causal=True, window_size=torch.tensor([9, -1]), return_attn_probs=True)
    with mock.patch("seqmix.ops.attention.api.probabilities", side_effect=AssertionError):
        (_, lse, read), (_, _, unread) = (flash_attn.flash_attn_func(q, k, v, **options) for _ in "12")
    assert read.shape == want.shape
    assert_close((lse, read, torch.cat([read, read])[1:]), (want_lse, want, want))
    k += 1
    with pytest.raises(RuntimeError, match="before k is changed"):
        unread.sum()


def test_fla_takes_every_form_of_its_arguments(make):
    case = make.delta_rule(1, 40, (2, 2), (8, 12), gate="channel", formula="softplus", state=True, bounds=[0, 40])
    q, k, v, g, beta, state = (case[name] for name in ("q", "k", "v", "log_decay", "beta", "initial_state"))
    options = dict(output_final_state=True, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True)
    options |= dict(initial_state=state.mT, transpose_state_layout=True, chunk_indices=torch.zeros(1, 2))
    for given, A_log in (case["A_log"].view(1, 1, 2, 1), case["A_log"]), (None, torch.zeros(2).double()):
        for function in (fla.chunk_kda, fla.fused_recurrent_kda):
            out, last = function(q, k, v, g, beta, A_log=given, dt_bias=case["dt_bias"][None], **options)
            assert_close((out, last.mT), case(A_log=A_log))
    out, _ = fla.chunk_gated_delta_rule(q.float(), k.float(), v.half(), -g[..., 0].abs(), beta, None, None, False, True)
    want = seqmix.delta_rule(q, k, v.half().double(), beta, -g[..., 0].abs(), normalize_qk=True)
    assert_close(out, want.half())
    every = None, None, False, True, False, False, False, False, None, False, False, False, case["cu_seqlens"], None
    assert_close(
        fla.chunk_kda(q, k, v, -g.abs(), beta, *every)[0], seqmix.delta_rule(q, k, v, beta, -g.abs(), normalize_qk=True)
    )
