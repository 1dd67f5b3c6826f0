"""Latent attention decodes from the cache's latents, without expanding them."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from seqmix import hf
from tests.hf.test_generation import DEVICES
from tests.support.targets import wide
from tests.survey import tiny

TYPES = "axk1 bailing_hybrid deepseek_v2 glm4_moe_lite kimi_linear longcat_flash minicpm3 mistral4 youtu".split()
GREEDY = dict(max_new_tokens=6, min_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True)
pytestmark = pytest.mark.filterwarnings("error:seqmix")


def prompts(device="cpu"):
    ids = torch.randint(10, tiny.WORDS, (2, 14), generator=torch.Generator().manual_seed(0))
    real = (torch.arange(14) >= torch.tensor([[0], [5]])).long()
    return {"input_ids": ids.to(device), "attention_mask": real.to(device)}


def assert_generate_alike(stock, ours, **options):
    got, want = (
        ours.generate(**prompts(ours.device), **GREEDY, **options),
        stock.generate(**prompts(ours.device), **GREEDY),
    )
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(torch.stack(got.logits), torch.stack(want.logits), atol=2e-4, rtol=1e-3)


@pytest.fixture
def projected(monkeypatch):
    """The lengths of the latents that a layer's up-projection is given."""
    lengths, linear = [], torch.nn.functional.linear

    def spy(x, weight, bias=None):
        lengths.extend([x.shape[2]] if x.dim() == 4 and x.shape[1] == 1 else [])
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", spy)
    return lengths


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", *wide(*TYPES)])
def test_generates_stocks_tokens_and_expands_only_the_prompt(model_type, cache, projected):
    if model_type not in tiny.causal_types() and model_type != "mistral4":
        pytest.skip("this transformers does not have it")
    stock = tiny.build(
        model_type,
        transformers.AutoModelForPreTraining if model_type == "mistral4" else transformers.AutoModelForCausalLM,
    )
    hf.enable(ours := copy.deepcopy(stock))
    assert_generate_alike(stock, ours, cache_implementation=cache)
    projected.clear()
    ours.generate(**prompts(), **GREEDY, cache_implementation=cache)
    assert len(projected) == sum(hasattr(x, "kv_b_proj") for x in ours.modules())


@pytest.mark.parametrize("device", DEVICES)
def test_a_static_cache_decodes_in_one_graph(device):
    stock = tiny.build("deepseek_v3", first_k_dense_replace=9).to(device)
    hf.enable(ours := copy.deepcopy(stock))
    assert_decodes_in_one_graph(stock, ours)


def assert_decodes_in_one_graph(stock, ours):
    on_cpu = dict(backend="aot_eager", mode="default") if ours.device.type == "cpu" else {}
    compiling = transformers.CompileConfig(fullgraph=True, **on_cpu)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    counters.clear()
    assert_generate_alike(stock, ours, cache_implementation="static", compile_config=compiling)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}], ids=["lora", "dora", "bias"])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_on_the_up_projection_counts(options, projected):
    peft = pytest.importorskip("peft")
    hf.enable(ours := tiny.build("deepseek_v3"))
    ours = peft.get_peft_model(ours, peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, **options))
    hf.disable(stock := copy.deepcopy(ours.eval()))
    assert_generate_alike(stock, ours)
    projected.clear()
    ours.generate(**prompts(), **GREEDY)
    assert (max(projected) > 14) == ("lora_bias" in options)


@pytest.mark.parametrize("change", ["hook", "method"])
def test_other_code_around_the_expansion_still_runs(change, monkeypatch):
    stock = tiny.build("deepseek_v3")
    hf.enable(ours := copy.deepcopy(stock))
    for model in (stock, ours) if change == "hook" else ():
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, given, out: out.relu())
    if change == "method":
        kind = type(stock.model.layers[0].self_attn)
        expand = kind.expand_kv
        monkeypatch.setattr(kind, "expand_kv", lambda self, *parts: [x.tanh() for x in expand(self, *parts)])
    assert_generate_alike(stock, ours)
