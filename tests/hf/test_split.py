"""Models whose tokens are split across ranks."""

import pytest

from tests.support import group
from tests.support.targets import needs_gpu, wide

MAIN = "qwen3_5_text kimi_linear nemotron_h llama".split()
OTHERS = (
    "qwen3_next olmo_hybrid lfm2 bamba falcon_h1 zamba2 mamba2 minimax jamba zamba mamba gemma3_text gpt_oss".split()
)


@pytest.mark.parametrize("size", wide(2, 3))
def test_ranks_equal_one_process(size, tmp_path):
    group.run("tests.support.split_models:check_models", size, tmp_path, "cpu", *MAIN)


@pytest.mark.slow
def test_the_other_kinds_of_layer(tmp_path):
    group.run("tests.support.split_models:check_models", 2, tmp_path, "cpu", *OTHERS)


@pytest.mark.slow
def test_under_fsdp2_checkpointing_and_the_compiler(tmp_path):
    group.run("tests.support.split_models:check_wrapped", 2, tmp_path, "cpu", "qwen3_5_text", "nemotron_h")


@pytest.mark.wide
def test_what_cannot_be_split_is_refused(tmp_path):
    group.run("tests.support.split_models:check_refusals", 2, tmp_path, "cpu")


@pytest.mark.slow
def test_every_causal_model_is_right_or_refused(tmp_path):
    group.run("tests.support.split_models:survey", 2, tmp_path, "cpu")


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("model_type", MAIN)
def test_one_nccl_rank(model_type, tmp_path):
    group.run("tests.support.split_models:check_models", 1, tmp_path, "cuda", model_type, backend="nccl")
