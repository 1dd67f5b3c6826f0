"""`attn_implementation="seqmix"`, and verifying by default."""

import pytest
import torch
import transformers

from seqmix import hf
from seqmix.hf import recurrent, verification
from tests.survey import compare, tiny


def used(model):
    with compare.Operators() as operators:
        model(compare.tokens(1, 9), use_cache=False)
    return operators.used


def test_a_reference_model_from_disk_gives_the_policys_very_logits(tmp_path):
    """So DPO's first loss is ln 2."""
    tiny.build("qwen3_5_text").bfloat16().save_pretrained(tmp_path)
    policy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    hf.enable(policy)
    config = transformers.AutoConfig.from_pretrained(tmp_path, attn_implementation="seqmix")
    for options in (dict(attn_implementation="seqmix"), dict(config=config)):
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        assert used(reference) == used(policy)
        assert torch.equal(reference(compare.tokens(2, 20)).logits, policy(compare.tokens(2, 20)).logits)


def test_a_newer_transformers_is_verified_by_default(tmp_path, monkeypatch):
    (model := tiny.build("qwen3_5_text")).save_pretrained(tmp_path)
    monkeypatch.setattr(recurrent, "gated_norm", lambda form, stock, module, x, gate: x)  # as if the norm had changed
    assert not hf.enable(model).left
    monkeypatch.setattr(verification, "NEWEST_SURVEYED", (5, 0))
    assert "logits differ" in str(hf.enable(model).left) and not hf.enable(model, verify=False).left
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="seqmix")
    assert used(loaded) == {"attention", "causal_conv", "delta_rule"}
    with pytest.warns(UserWarning, match="could not be verified"):
        hf.enable(model.to("meta"))
