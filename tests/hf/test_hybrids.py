import copy
from unittest import mock

import pytest
import torch
import transformers

import seqmix
from seqmix import hf
from tests.survey import compare, tiny

SMALL = dict(vocab_size=97, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
LINEAR = dict(
    num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8,
    linear_value_head_dim=12, linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16)
MAMBA = dict(
    num_hidden_layers=2, mamba_n_heads=8, mamba_d_head=8, mamba_d_state=8, mamba_n_groups=2, mamba_chunk_size=8
)
CONFIGS = {
    "qwen3_next": dict(**LINEAR, **EXPERTS, head_dim=16, shared_expert_intermediate_size=16),
    "qwen3_5_text": dict(**LINEAR, head_dim=16),
    "olmo_hybrid": LINEAR,
    "kimi_linear": dict(
        **EXPERTS, num_hidden_layers=2, layer_types=LINEAR["layer_types"], num_key_value_heads=4, linear_head_dim=8,
        linear_num_heads=2, kv_lora_rank=16, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=8,
    ),
    "nemotron_h": dict(
        layers_block_type=["mamba", "attention", "mlp"], head_dim=8, mamba_num_heads=4, mamba_head_dim=8,
        ssm_state_size=8, n_groups=2, chunk_size=8,
    ),
    "granitemoehybrid": dict(
        **MAMBA, layer_types=["mamba", "attention"], num_local_experts=2, shared_intermediate_size=16
    ),
    "falcon_h1": dict(**MAMBA, mamba_d_ssm=64, head_dim=8, mamba_rms_norm=True, mamba_norm_before_gate=False),
    "bamba": dict(**MAMBA, attn_layer_indices=[1]),
    "zamba2": dict(
        num_hidden_layers=2, layers_block_type=["mamba", "hybrid"], n_mamba_heads=4, mamba_d_state=8, chunk_size=8
    ),
    "mamba2": dict(num_hidden_layers=2, num_heads=8, head_dim=8, state_size=8, n_groups=2, chunk_size=8),
    "minimax": dict(
        num_hidden_layers=2, layer_types=LINEAR["layer_types"], head_dim=8, num_local_experts=2, block_size=8
    ),
    "recurrent_gemma": dict(num_hidden_layers=3, lru_width=32, attention_window_size=12, w_init_variance_scale=1.0),
    "mamba": dict(num_hidden_layers=2, state_size=4),
    "falcon_mamba": dict(num_hidden_layers=2, state_size=4),
    "jamba": dict(num_hidden_layers=2, attn_layer_period=2, attn_layer_offset=1, num_experts=2, mamba_d_state=4),
    "zamba": dict(num_hidden_layers=6, attn_layer_period=2, attn_layer_offset=1, mamba_d_state=4),
}  # fmt: skip
OF_MAMBA = {"causal_conv", "linear_attention", "gated_rms_norm"}
OPERATORS = {
    **dict.fromkeys(list(CONFIGS)[:4], frozenset({"attention", "causal_conv", "delta_rule", "gated_rms_norm"})),
    **dict.fromkeys(list(CONFIGS)[4:9], OF_MAMBA | {"attention"}),
    "mamba2": OF_MAMBA,
    **dict.fromkeys(("mamba", "falcon_mamba"), frozenset({"causal_conv", "selective_scan"})),
    **dict.fromkeys(("jamba", "zamba"), frozenset({"attention", "causal_conv", "selective_scan"})),
    "minimax": {"attention", "linear_attention"},
    "recurrent_gemma": {"attention", "causal_conv", "scan"},
}


@pytest.fixture(params=CONFIGS)
def models(request):
    """A small random model as transformers has it, and an enabled copy."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        request.param, initializer_range=0.2, **SMALL | TOKENS | CONFIGS[request.param]
    )
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ours = copy.deepcopy(stock)
    report = hf.enable(ours)
    assert not report.left
    assert len(report.replaced) >= 2
    return stock, ours


def padded(side):
    ids, mask = torch.randint(3, 97, (2, 21)), torch.ones(2, 21, dtype=torch.long)
    mask[0, slice(5) if side == "left" else slice(16, None)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_close(got, want):
    assert (got - want).norm() <= 1e-3 * want.norm() + 1e-7


def operators_used(model, **inputs):
    with compare.Operators() as operators:
        model(**inputs)
    return operators.used


def test_logits_and_gradients_match(models):
    batch, results = padded("right"), []
    for model in models:
        logits = model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]
        results.append(
            [logits, *torch.autograd.grad(logits.square().sum(), model.parameters(), materialize_grads=True)]
        )
    for want, got in zip(*results):
        assert_close(got, want)


@pytest.mark.parametrize("rows", [slice(2), slice(1, 2)], ids=["padded", "one"])
def test_generation_matches(models, rows):
    batch = {name: x[rows] for name, x in padded("left").items()}
    options = dict(max_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True)
    if (models[0].config.model_type, transformers.__version__[:5], rows) == ("falcon_h1", "5.17.", slice(2)):
        pytest.skip("stock raises")
    want, got = (model.generate(**batch, **options) for model in models)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


@pytest.mark.parametrize("given", ["position_ids", "cu_seq_lens_q", "two rows"])
@torch.no_grad()
def test_packed_equals_solo(models, given):
    stock, ours = models
    parts = [torch.randint(3, 97, (1, n)) for n in (9, 6, 2, 13)]
    inputs = {
        "input_ids": torch.cat(parts, 1),
        "position_ids": torch.cat([torch.arange(p.shape[1]) for p in parts])[None],
    }
    if given == "cu_seq_lens_q":
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, 9, 15, 17, 30], dtype=torch.int32)
    if given == "two rows":
        inputs = {name: x.view(2, 15) for name, x in inputs.items()}
    assert_close(
        ours(**inputs).logits.flatten(0, 1), torch.cat([stock(part, use_cache=False).logits[0] for part in parts])
    )


@torch.no_grad()
def test_only_the_enabled_model_changes_and_only_until_disabled(models):
    stock, ours = models
    batch = padded("right") | {"use_cache": False}
    hf.enable(ours)
    used = operators_used(ours, **batch)
    assert used == OPERATORS[ours.config.model_type]
    assert not operators_used(stock, **batch)
    hf.disable(ours)
    assert not operators_used(ours, **batch)
    assert torch.equal(ours(**batch).logits, stock(**batch).logits)


def test_qwens_layers_skip_their_own_code():
    model = tiny.build("qwen3_5_text")
    hf.enable(model)
    with mock.patch.object(seqmix, "delta_rule", wraps=seqmix.delta_rule) as spy:
        model(compare.tokens(1, 9), use_cache=False)
    assert spy.call_args.kwargs["beta_logits"]


@pytest.mark.parametrize("model_type", ["mamba", "zamba"])
@torch.no_grad()
def test_mambas_drafts_can_be_taken_back(model_type):
    model, ids = tiny.build(model_type), compare.tokens(2, 12)
    want, cache = model(ids, use_cache=False).logits, transformers.DynamicCache(config=model.config)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this version of transformers keeps no earlier states")
    hf.enable(model)
    model(ids[:, :5], cache=cache, use_cache=True)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    assert_close(model(ids[:, 5:11], cache=cache, use_cache=True).logits, want[:, 5:11])
    cache.crop(-2)
    assert_close(model(ids[:, 9:], cache=cache, use_cache=True).logits, want[:, 9:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_windows_and_softcaps_with_either_cache(cache):
    torch.manual_seed(0)
    options = dict(num_hidden_layers=2, head_dim=8, sliding_window=7, attn_logit_softcapping=0.5, initializer_range=0.2)
    config = transformers.AutoConfig.for_model("gemma2", **SMALL, **TOKENS, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    options = dict(
        max_new_tokens=5, do_sample=False, return_dict_in_generate=True, output_logits=True, **padded("left")
    )
    want = model.generate(**options)
    hf.enable(model)
    assert_close(torch.stack(model.generate(**options, cache_implementation=cache).logits), torch.stack(want.logits))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
@pytest.mark.wide
def test_real_weights(name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        ["The capital of France is", "To sort a list of numbers in Python, you can"], padding=True, return_tensors="pt"
    )

    def run():
        return model(**batch).logits[batch["attention_mask"].bool()], model.generate(
            **batch, max_new_tokens=8, do_sample=False
        )

    want_logits, want_text = run()
    assert hf.enable(model).replaced == ["attention"]
    logits, text = run()
    assert_close(logits, want_logits)
    assert torch.equal(text, want_text)
