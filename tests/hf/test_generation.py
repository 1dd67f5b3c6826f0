"""Static caches, compiled and under CUDA graphs, and continuous batching."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from seqmix import hf
from tests.hf.test_hybrids import CONFIGS, SMALL, TOKENS, assert_close, padded
from tests.support.targets import needs_gpu, wide

DEVICES = ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])]


def pair(kind, device, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **SMALL | TOKENS | options)
    stock = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    hf.enable(ours := copy.deepcopy(stock))
    return stock, ours


@pytest.mark.filterwarnings("error:seqmix")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["qwen3_5_text", *wide("olmo_hybrid", "bamba")])
def test_a_static_cache_decodes_in_one_graph(kind, device):
    stock, ours = pair(kind, device, **CONFIGS[kind])
    batch = {name: x.to(device) for name, x in padded("left").items()}
    options = dict(
        max_new_tokens=8, min_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    on_cpu = dict(backend="aot_eager", mode="default") if device == "cpu" else {}
    compiling = transformers.CompileConfig(fullgraph=True, **on_cpu)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    counters.clear()
    got = ours.generate(**batch, **options, cache_implementation="static", compile_config=compiling)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    assert_close(torch.stack(got.logits), torch.stack(stock.generate(**batch, **options).logits))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "bamba"])
def test_a_step_leaves_the_states_where_they_are(kind):
    _, ours = pair(kind, "cpu", **CONFIGS[kind])
    ids, cache = padded("left")["input_ids"], transformers.StaticCache(ours.config, 32)
    ours(ids, past_key_values=cache)
    state = cache.layers[0].recurrent_states[0]
    before = state.clone()
    ours(ids[:, -1:], past_key_values=cache)
    assert cache.layers[0].recurrent_states[0] is state and not torch.equal(state, before)


@pytest.mark.parametrize("device", DEVICES)
def test_continuous_batching(device):
    prompts = [list(range(3, 3 + n)) for n in (5, 19, 2)]
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    answers = []
    for model in pair("llama", device, num_hidden_layers=2):
        batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
        results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
        answers.append([result.generated_tokens for result in results.values()])
    assert answers[0] == answers[1] and list(map(len, answers[1])) == [6] * 3
