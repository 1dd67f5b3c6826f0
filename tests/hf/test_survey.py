"""Every causal language model type of the installed transformers, and some other kinds of model, against stock."""

import inspect

import pytest
import torch
import transformers

from tests.survey import compare, tiny

# One of each way to build masks, pack sequences or mix tokens. CI runs these on the oldest transformers too.
SAMPLE = """
    llama mistral phimoe stablelm gemma2 gemma3 gemma4_text gpt_oss gpt2 opt falcon llama4_text deepseek_v3 deepseek_v32
    deepseek_v4 qwen3_5_text qwen3_next olmo_hybrid kimi_linear lfm2 recurrent_gemma bamba granitemoehybrid minimax
    mamba2 mamba jamba zamba bloom
""".split()
# These use transformers' AttentionInterface, but with masks of their own or eager attention alone.
WHOLLY_STOCK = "bigbird_pegasus doge git t5".split()
if not hasattr(transformers.masking_utils, "create_compression_mask"):  # each indexed model has code of its own
    WHOLLY_STOCK += "axk2 deepseek_v32 deepseek_v4 glm_moe_dsa hy_v4".split()
pytestmark = pytest.mark.filterwarnings("ignore")


def check(model):
    outcome = compare.Comparison(model).run()
    assert not outcome.faults
    assert "plain" not in outcome.unserved
    if hasattr(inspect.getmodule(model), "ALL_ATTENTION_FUNCTIONS") and model.config.model_type not in WHOLLY_STOCK:
        assert outcome.used
    return outcome


@pytest.mark.wide
@pytest.mark.parametrize("model_type", tiny.causal_types())
def test_every_causal_model(model_type):
    outcome = check(tiny.build(model_type))
    # Gemma 4's assistants turn their masks round, and BLT makes its own.
    may_fall_back = model_type in WHOLLY_STOCK or model_type.endswith(("assistant", "blt"))
    assert may_fall_back or not [text for text in outcome.warnings if "may leak" not in text]


@pytest.mark.parametrize("model_type", SAMPLE)
def test_sample_on_the_default_attention(model_type):
    # Some versions of transformers drop a softcap on sdpa, so those models keep to their eager attention.
    model = tiny.build(model_type, implementation="eager" if model_type == "gemma2" else None)
    check(model)


@pytest.mark.parametrize("implementation", ["eager", None])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert", "deberta-v2", "esm"])
def test_encoders(model_type, implementation):
    changes = {"is_decoder": False} | ({"vocab_size": tiny.WORDS} if model_type == "esm" else {})
    check(tiny.build(model_type, transformers.AutoModel, implementation, **changes))


@pytest.mark.parametrize("implementation", ["eager", None])
@pytest.mark.parametrize("model_type", ["bart", "m2m_100", "t5", "t5gemma"])
def test_encoder_decoders(model_type, implementation):
    implementation = "eager" if model_type == "t5gemma" else implementation  # for its softcap
    model = tiny.build(model_type, transformers.AutoModelForSeq2SeqLM, implementation, is_decoder=False)
    check(model)


@pytest.mark.parametrize("model_type", ["gemma3", "paligemma", "llava", "qwen2_vl"])
def test_vision_language_models(model_type):
    model, extra = tiny.build(model_type, transformers.AutoModelForImageTextToText), {}
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    if model_type == "qwen2_vl":
        extra = {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        pixels = pixels.view(32, 48).repeat(1, 2)
    image = torch.zeros(2, compare.LENGTH, dtype=torch.long)
    image[:, 11:15] = 1
    if model_type != "llava":
        name = "mm_token_type_ids" if model_type == "qwen2_vl" else "token_type_ids"
        extra[name] = (torch.arange(compare.LENGTH) > 14).long().expand(2, -1) if model_type == "paligemma" else image
    outcome = compare.Comparison(model, extra | {"pixel_values": pixels}, image.bool()).run()
    assert not outcome.faults and not outcome.warnings and not outcome.unserved
    assert "attention" in outcome.used
