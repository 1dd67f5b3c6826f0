"""mamba-ssm's selective scan, layers and language model."""

import pytest
import torch
import transformers

from seqmix.compat import mamba_ssm, references
from seqmix.compat.mamba_ssm.generation import InferenceParams, sample
from seqmix.verify import oracle
from seqmix.verify.cases import Maker

assert_close = torch.testing.assert_close
HYBRID = dict(
    ssm_cfg=dict(layer="Mamba2", d_state=8, headdim=4, ngroups=2, d_ssm=16, D_has_hdim=True, rmsnorm=False),
    attn_layer_idx=[1],
    attn_cfg=dict(num_heads=4, num_heads_kv=2, causal=True, d_conv=3, rotary_emb_dim=2, mlp_dim=8),
    d_intermediate=8, rms_norm=False, tie_embeddings=False,
)  # fmt: skip
KINDS = {"mamba": {}, "mamba2": dict(ssm_cfg=dict(layer="Mamba2", d_state=8, headdim=4)), "hybrid": HYBRID}


def model_of(kind):
    torch.manual_seed(0)
    config = mamba_ssm.MambaConfig(d_model=16, n_layer=2, vocab_size=30, **KINDS[kind])
    return mamba_ssm.MambaLMHeadModel(config, {"initializer_range": 0.5})


@pytest.mark.parametrize("forms", ["plain plain", "groups groups", "constant plain", "groups constant"])
def test_selective_scan_fn(forms):
    make = Maker(torch.float64)
    case, shapes = make.selective_scan((2, 9, 6), 4), dict(plain=(2, 4, 9), groups=(2, 3, 4, 9), constant=(6, 4))
    B, C = (make.normal(*shapes[form]) for form in forms.split())

    def by_channel(x):
        x = x.expand(2, 9, 6, 4) if x.dim() == 2 else x.view(2, -1, 4, 9).permute(0, 3, 1, 2)
        return x.repeat_interleave(6 // x.shape[2], 2)

    out, state = oracle.selective_scan(**case.arguments | dict(B=by_channel(B), C=by_channel(C), return_state=True))
    x, dt, z = (case[name].mT.contiguous() for name in ("x", "dt", "z"))
    for function in (mamba_ssm.selective_scan_fn, references.selective_scan_ref):
        got = function(x, dt, case["A"], B, C, case["D"], z, case["dt_bias"], True, True)
        assert got[0].is_contiguous()
        assert_close(got, (out.mT, state))


def test_mamba_inner_fn_is_the_layer_after_its_first_projection():
    layer, x = mamba_ssm.Mamba(16, 4, bias=True), torch.randn(2, 9, 16)
    weights = layer.conv1d.weight, layer.conv1d.bias, layer.x_proj.weight, layer.dt_proj.weight
    given = layer.in_proj(x).mT, *weights, layer.out_proj.weight, layer.out_proj.bias, -layer.A_log.exp()
    for function in (mamba_ssm.mamba_inner_fn, references.mamba_inner_ref):
        assert_close(function(*given, D=layer.D, delta_bias=layer.dt_proj.bias), layer(x))


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_a_checkpoint_gives_the_logits_of_transformers_port(kind):
    """That port keeps mamba-ssm's parameter names, but for one."""
    sizes = dict(state_size=8, head_dim=4, num_heads=8, n_groups=1, chunk_size=4) if kind == "mamba2" else {}
    config = transformers.AutoConfig.for_model(kind, hidden_size=16, num_hidden_layers=2, vocab_size=32, **sizes)
    ours, theirs, ids = (
        model_of(kind),
        transformers.AutoModelForCausalLM.from_config(config),
        torch.randint(30, (2, 11)),
    )
    theirs.load_state_dict({name.replace("embedding.", "embeddings."): x for name, x in ours.state_dict().items()})
    assert_close(ours(ids).logits, theirs.eval()(ids, use_cache=False).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_saving_and_generating(kind, tmp_path):
    model, ids = model_of(kind), torch.randint(30, (2, 2))
    model.save_pretrained(tmp_path / "new")
    loaded = mamba_ssm.MambaLMHeadModel.from_pretrained(tmp_path / "new")
    found = loaded.generate(ids, 9, return_dict_in_generate=True, output_scores=True, cg=True)
    logits = model(found.sequences.clone()).logits[:, 1:-1]
    assert_close(torch.stack(found.scores, 1), logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(found.sequences[:, 2:], logits.argmax(2))


@torch.no_grad()
def test_packed_prompts_fill_mamba2s_cache():
    layer, x = mamba_ssm.Mamba2(16, 8, headdim=4, layer_idx=0), torch.randn(2, 8, 16)
    params, row = InferenceParams(9, 2), torch.cat([x[:1, :7], x[1:, :2]], 1)
    packed = layer(row, cu_seqlens=torch.tensor([0, 7, 9]), inference_params=params)
    assert_close(packed, layer(row, seq_idx=(torch.arange(9) >= 7).int()[None]))
    params.seqlen_offset = 7
    assert_close(layer(x[[0, 1], [7, 2], None], inference_params=params)[:, 0], layer(x)[[0, 1], [7, 2]])


@pytest.mark.parametrize(("options", "kept"), [(dict(top_k=3), 3), (dict(top_p=0.6), 2), (dict(min_p=0.8), 1), ({}, 4)])
def test_sampling_keeps_to_the_likeliest(options, kept):
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(500, -1)
    assert sample(logits, **{"top_k": 0} | options).unique().tolist() == list(range(4 - kept, 4))
