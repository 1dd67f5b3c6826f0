"""A tiny random model of any transformers type, made by shrinking its default config."""

import dataclasses
import functools
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

WORDS, WINDOW, LAYERS = 128, 8, 2
IMAGE_TOKEN = 7
_MOST_PARAMETERS = 20_000_000


def _each(value, names):
    return dict.fromkeys(names.split(), value)


SIZES = {
    **_each(WORDS, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    **_each(WORDS, "encoder_hash_byte_group_vocab ngram_vocab_size_base pronunciation_vocab_size shape_vocab_size"),
    **_each(32, "hidden_size d_model n_embd embed_dim"),
    **_each(32, "emb_dim embedding_size embedding_dim lru_width word_embed_proj_dim"),
    **_each(32, "attention_hidden_size hidden_size_global input_embedding_size"),
    **_each(32, "output_embedding_size out_hidden_size projection_dim"),
    **_each(48, "intermediate_size ffn_dim d_ff n_inner d_inner"),
    **_each(48, "encoder_ffn_dim decoder_ffn_dim dff dim_ff ffn_hidden_size"),
    **_each(48, "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size"),
    **_each(16, "moe_intermediate_size shared_expert_intermediate_size"),
    **_each(16, "shared_intermediate_size expert_ffn_hidden_size"),
    **_each(16, "moe_shared_expert_intermediate_size router_hidden_size hidden_size_per_layer_input laurel_rank"),
    **_each(4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    **_each(4, "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads"),
    **_each(8, "head_dim d_kv dim_head d_head kv_channels attention_head_size swa_head_dim rotary_dim"),
    **_each(8, "qk_nope_head_dim qk_rope_head_dim v_head_dim"),
    **_each(8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_each(16, "kv_lora_rank q_lora_rank o_lora_rank global_head_dim index_head_dim indexer_head_dim qk_head_dim"),
    **_each(4, "num_experts num_local_experts n_routed_experts"),
    **_each(4, "moe_num_experts linear_num_value_heads linear_num_heads"),
    **_each(2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    **_each(2, "zero_expert_num linear_num_key_heads o_groups"),
    **_each(24, "index_n_heads"),  # with few, ReLU makes ties, which torch.topk breaks in no set order
    **_each(1, "n_group topk_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace num_dense_layers"),
    **_each(8, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size index_topk"),
    **_each(4, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    **_each(16, "mamba_d_head mamba_head_dim"),
    **_each(64, "mamba_d_ssm"),
    **_each(WINDOW, "sliding_window sliding_window_size attention_window_size"),
    **_each(WINDOW, "attention_chunk_size window_size local_attention"),
    **_each(256, "max_position_embeddings n_positions max_seq_len"),
    **_each(0, "num_kv_shared_layers num_nextn_predict_layers num_mtp_layers"),
    **_each(0.2, "initializer_range init_std"),
    "image_size": 16, "patch_size": 4, "mm_tokens_per_image": 4, "is_decoder": True,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth"
_DEPTHS += " num_encoder_layers"
_ALWAYS = (
    "sliding_window pad_token_id eos_token_id num_key_value_heads head_dim num_experts_per_tok n_routed_experts".split()
)
_HYBRID = ["linear_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_INDEXER = dict(indexer_n_heads=24, indexer_kv_heads=1, indexer_head_dim=8, indexer_budget=8, indexer_compress_ratio=2)
# What the rules above cannot guess, by the type of a config. Three dots leave an entry to the config.
SPECIAL = {
    "bamba": dict(attn_layer_indices=[1]),
    "blt": dict(use_cache=False),
    "cohere_compass_text": dict(rope_parameters={"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}),
    "dbrx": dict(
        attn_config=dict(rope_theta=1e4, kv_n_heads=2, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=32, hidden_size=32),
    ),
    "deepseek_v4": dict(
        num_key_value_heads=1,
        head_dim=16,
        index_topk=3,
        compress_rates={"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
    ),
    "dory": dict(
        num_hidden_layers=3,
        layer_types=["sliding_attention", *["full_attention"] * 2],
        n_input_layers=1,
        n_recurrent_layers=1,
        n_output_layers=1,
    ),
    "dots1": dict(n_shared_experts=1),
    "dots3_note_text": dict(per_layer_config={}, shared_experts_intermediate_size=16, head_dim=16),
    "dots3_note_audio_encoder": dict(adapter_input_size=32, adapter_out_dim=32),
    "dots3_note_vision_encoder": dict(adapter_in_dim=32, adapter_out_dim=32, per_layer_config={}),
    "falcon": dict(head_dim=...),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "granitemoehybrid": dict(layer_types=_HYBRID),
    "hy_v4_vl_text": dict(rope_parameters=_ROPE | {"mrope_section": [1, 1, 2]}),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, mamba_dt_rank=4),
    "kolibri1_1": dict(
        kv_source_layers=[0, 1],
        index_layers=[1],
        mlp_only_intermediate_size=16,
        index_compression=2,
        index_num_heads=2,
        index_topk=3,
        index_pool_size=10,
        index_num_local_tokens=2,
        index_num_sink_tokens=1,
        head_dim=16,
    ),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "glm5_next_text": dict(index_kpool=4, qk_rope_head_dim=0, qk_head_dim=8),
    "minimax_m3_vl_text": dict(
        index_n_heads=2, index_block_size=4, index_topk_blocks=2, layer_types=["indexed_attention", "full_attention"]
    ),
    "qwen4_text": _INDEXER,
    "qwen4_moe_text": _INDEXER,
    "mamba2": dict(head_dim=16),
    "llava": dict(image_seq_length=4),
    "clip_vision_model": dict(patch_size=8),
    "paligemma": dict(
        vision_config=dict(
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=1,
            num_attention_heads=4,
            image_size=16,
            patch_size=8,
            vision_use_head=False,
        )
    ),
    "qwen2_vl_text": dict(rope_parameters=_ROPE | {"mrope_section": [1, 1, 2]}),
    "qwen4_exp_text": dict(**_INDEXER, hc_lowrank=8, ple_layer_ids=[1], ple_embed_dim=32, split_ngram_parts=1),
    "recurrent_gemma": dict(num_hidden_layers=3, w_init_variance_scale=1.0),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local", "local"], num_hidden_layers=...),
    "xlstm": dict(hidden_size=128, embedding_dim=128, num_blocks=2, num_heads=2),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(
        num_hidden_layers=3,
        layers_block_type=["linear_attention", "hybrid", "hybrid"],
        attention_hidden_size=64,
        attention_head_dim=16,
        mamba_dt_rank=4,
    ),
    "zaya": dict(num_experts_per_tok=1),
}


def causal_types():
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _layers_to_keep(default, depth):
    """The first layer of each kind that the config's lists tell apart, and at least LAYERS."""
    lists = [x for x in vars(default).values() if isinstance(x, (list, tuple)) and len(x) == depth]
    kinds = [repr([x[i] for x in lists if isinstance(x[i], str)]) for i in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    return sorted(kept + [i for i in range(depth) if i not in kept][: max(LAYERS - len(kept), 0)])


def config_of(default, **changes):
    kind, given = type(default), vars(default)
    known = set(inspect.signature(kind.__init__).parameters) | {field.name for field in dataclasses.fields(kind)}
    options = {}
    for name in known & set(given) & set(_DEPTHS.split()):
        if isinstance(depth := given[name], int) and depth > 0:
            kept = _layers_to_keep(default, depth)
            options[name] = len(kept)
            per_layer = {key: x for key, x in given.items() if isinstance(x, (list, tuple)) and len(x) == depth}
            options |= {key: [x[i] for i in kept] for key, x in per_layer.items() if key in known and key not in SIZES}
    for name in known & set(SIZES):
        value = given.get(name)
        if isinstance(value, (int, float, list)) or name in _ALWAYS:
            options[name] = SIZES[name]
    if "kv_lora_rank" in known:
        options |= {name: 4 for name in ("num_key_value_heads", "swa_num_key_value_heads") if name in known}
    for name in known & set(given):
        if name.endswith(("token_id", "token_index")) and name not in SIZES and isinstance(given[name], int):
            options[name] = IMAGE_TOKEN if name in ("image_token_id", "image_token_index") else 8 + len(name) % 8
        elif isinstance(given[name], transformers.PreTrainedConfig):
            options[name] = config_of(given[name])
    options |= SPECIAL.get(default.model_type, {}) | changes
    return kind(**{name: x for name, x in options.items() if x is not ...})


def _assistant(model_type):
    text = transformers.AutoConfig.for_model(model_type.replace("assistant", "text"))
    text = config_of(text, hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, global_head_dim=8)
    return transformers.AutoConfig.for_model(
        model_type, text_config=text, backbone_hidden_size=16, num_centroids=4, centroid_intermediate_top_k=2
    )


def extra_inputs(model, length):
    """What a model needs beside two rows of tokens."""
    if not model.config.model_type.endswith("assistant"):
        return {}
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shared = {
        layer.self_attn.layer_type: draw(2, 2, 2, length, layer.self_attn.head_dim).unbind()
        for layer in model.model.layers
    }
    return {"inputs_embeds": draw(2, length, 32), "shared_kv_states": shared}


def build(model_type, auto=transformers.AutoModelForCausalLM, implementation="eager", **changes):
    if model_type.endswith("assistant"):
        config = _assistant(model_type)
    elif model_type.startswith("musicgen"):  # whose language model is the decoder alone
        name = model_type.title().replace("_", "")
        config = config_of(getattr(transformers, f"{name}DecoderConfig")(), num_codebooks=1)
        return getattr(transformers, f"{name}ForCausalLM")(config).eval()
    else:
        config = config_of(transformers.AutoConfig.for_model(model_type), **changes)
    if model_type == "gemma3n":  # whose own image encoder needs timm and torchvision
        sizes = dict(vocab_size=8, vocab_offset=WORDS, rms_norm_eps=1e-6)
        vars(config)["vision_config"] = config_of(transformers.SiglipVisionConfig(), **sizes)
    with torch.device("meta"):
        size = sum(x.numel() for x in auto.from_config(config, attn_implementation=implementation).parameters())
    assert size <= _MOST_PARAMETERS, f"{model_type} has {size} parameters"
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()
