"""`enable(deferred=True)` and `enable(deterministic=True)`."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from seqmix import hf
from tests.hf.test_generation import DEVICES, pair
from tests.hf.test_hybrids import CONFIGS, assert_close, padded
from tests.support.targets import wide

GREEDY = dict(do_sample=False, return_dict_in_generate=True, output_logits=True)
KINDS = ["qwen3_5_text", "kimi_linear", "nemotron_h", *wide("olmo_hybrid", "bamba", "zamba2", "mamba2", "falcon_h1")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_deferred_states_generate_as_stock_does(kind, beams, device):
    plain, ours = pair(kind, device, **CONFIGS[kind])
    hf.enable(plain)
    hf.enable(ours, deferred=True)
    batch = {name: x.to(device) for name, x in padded("left").items()}
    options = GREEDY | dict(max_new_tokens=20, min_new_tokens=20, num_beams=beams)
    got, want = (model.generate(**batch, **options) for model in (ours, plain))
    assert_close(torch.stack(got.logits), torch.stack(want.logits))
    if beams == 1 and kind != "mamba2":
        (deferred,), (usual,) = ([*x.past_key_values.layers[0].recurrent_states.values()] for x in (got, want))
        assert deferred.numel() > usual.numel()


@pytest.mark.wide
def test_deferred_states_decode_in_one_graph():
    stock, ours = pair("qwen3_5_text", "cpu", **CONFIGS["qwen3_5_text"])
    hf.enable(ours, deferred=True)
    batch, options = padded("left"), GREEDY | dict(max_new_tokens=4, min_new_tokens=4)
    compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode="default")
    compiling._compile_all_devices = True
    torch.compiler.reset()
    got = ours.generate(**batch, **options, cache_implementation="static", compile_config=compiling)
    assert_close(torch.stack(got.logits), torch.stack(stock.generate(**batch, **options).logits))


def batch_invariant_linear(x, weight, bias=None):
    return (x.double() @ weight.double().T + (0 if bias is None else bias)).to(x.dtype)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "nemotron_h"])
def test_deterministic_generation_gives_the_logits_of_one_pass(kind):
    _, ours = pair(kind, "cpu", **CONFIGS[kind] | ({"mlp_layer_types": ["dense"] * 2} if kind == "kimi_linear" else {}))
    hf.enable(ours.bfloat16(), deterministic=True)
    with mock.patch.object(F, "linear", batch_invariant_linear):
        got = ours.generate(torch.randint(3, 97, (2, 55)), max_new_tokens=16, min_new_tokens=16, **GREEDY)
        want = ours(got.sequences[:, :-1]).logits[:, 54:]
    assert torch.equal(torch.stack(got.logits, 1), want.float())


def test_a_model_that_cannot_be_deterministic_is_refused():
    _, ours = pair("jamba", "cpu", **CONFIGS["jamba"])
    with pytest.raises(ValueError, match=r"deterministic=True cannot serve .*mamba"):
        hf.enable(ours, deterministic=True)


def test_a_deferred_cache_refuses_gradients():
    _, ours = pair("qwen3_5_text", "cpu", **CONFIGS["qwen3_5_text"])
    hf.enable(ours, deferred=True)
    ids = padded("left")["input_ids"][1:]
    with torch.no_grad():
        cache = ours(ids).past_key_values
    before = cache.layers[0].conv_states[0].clone()
    with pytest.raises(ValueError, match="no_grad"):
        ours(ids[:, :1], past_key_values=cache)
    assert torch.equal(cache.layers[0].conv_states[0], before)
