"""The switch beside code that it does not know, hooked in before or after it."""

import copy
import functools

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_5 import modeling_qwen3_5

from seqmix import hf
from seqmix.hf import origins
from tests.support.targets import slow
from tests.survey import compare, tiny
from tests.survey.compare import differs, tokens

pytestmark = pytest.mark.filterwarnings("ignore:seqmix")
PLAIN = {"input_ids": tokens(2, 12), "use_cache": False}


def halved(function):
    """A patch that changes the result, and looks like the function that it replaces."""

    @functools.wraps(function)
    def patch(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return patch


def ulysses(function):
    """It gathers other ranks' tokens, so a mask for this rank's alone would not fit."""

    def patch(module, *tensors, **kwargs):
        *qkv, mask = tensors
        out, _ = function(module, *(torch.cat([x.flip(2), x], 2) for x in qkv), mask, **kwargs)
        return out[:, -qkv[0].shape[2] :], None

    return patch


def on(owner, name):
    return lambda patching: patching.setattr(owner, name, halved(getattr(owner, name)))


def in_table(wrap):
    return lambda patching: patching.setitem(
        ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", wrap(ALL_ATTENTION_FUNCTIONS["sdpa"])
    )


PATCHES = {
    "table": ("llama", None, in_table(halved)),
    "ulysses": ("llama", None, in_table(ulysses)),
    "sdpa": ("llama", None, on(F, "scaled_dot_product_attention")),
    "eager": ("llama", "eager", on(modeling_llama, "eager_attention_forward")),
    "attention-layer": ("llama", None, on(modeling_llama.LlamaAttention, "forward")),
    "delta-rule": ("qwen3_5_text", None, on(modeling_qwen3_5, "torch_chunk_gated_delta_rule")),
    "convolution": ("qwen3_5_text", None, on(modeling_qwen3_5, "causal_conv1d_fn")),
    "delta-layer": ("qwen3_5_text", None, on(modeling_qwen3_5.Qwen3_5GatedDeltaNet, "forward")),
    "norm": ("qwen3_5_text", None, on(modeling_qwen3_5.Qwen3_5RMSNormGated, "forward")),
}


@pytest.mark.parametrize("when", ["before", "after", *slow("after compiling")])
@pytest.mark.parametrize("name", PATCHES)
@torch.no_grad()
def test_other_code_gets_its_calls(name, when, monkeypatch):
    if (name, when) == ("ulysses", "after compiling"):
        pytest.skip("a compiled stock model makes a mask for this rank's tokens too, and fails on it")
    model_type, implementation, patch = PATCHES[name]
    stock = tiny.build(model_type, implementation=implementation)
    ours, unpatched = copy.deepcopy(stock), stock(**PLAIN).logits
    call = ours
    if when != "before":
        hf.enable(ours)
    if when == "after compiling":
        torch.compiler.reset()
        (call := torch.compile(ours, backend="eager"))(**PLAIN)
    with monkeypatch.context() as patching:
        patch(patching)
        if when == "before":
            hf.enable(ours)
        want = stock(**PLAIN).logits
        assert differs(want, unpatched)
        assert not differs(call(**PLAIN).logits, want)
    if when != "before":
        assert not differs(call(**PLAIN).logits, unpatched)
        assert used(ours)


@torch.no_grad()
def used(model):
    with compare.Operators() as operators:
        model(**PLAIN)
    return operators.used


@torch.no_grad()
def test_a_mode_that_takes_over_attention():
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (
                function(*args, **kwargs or {}) / 2
                if function is F.scaled_dot_product_attention
                else function(*args, **kwargs or {})
            )

    model = tiny.build("llama", implementation=None)
    with Halving():
        want = model(**PLAIN).logits
    hf.enable(model)
    with Halving():
        assert not differs(model(**PLAIN).logits, want)
    with torch.device("cpu"):
        assert used(model) == {"attention"}


def test_a_patch_inside_flash_attention_is_seen(monkeypatch):
    assert origins.uses_stock_attention("flash_attention_2")
    on(flash_attention, "_flash_attention_forward")(monkeypatch)
    assert not origins.uses_stock_attention("flash_attention_2")


def test_the_report_is_true():
    assert "mask of its own" in hf.enable(tiny.build("doge")).left["attention"]
    if "inkling2_text" in tiny.causal_types():
        model = tiny.build("inkling2_text")
        dynamic = {name for name, x in model.named_modules() if "DynamicShort" in type(x).__name__}
        assert dynamic and dynamic <= hf.enable(model).left.keys()


@pytest.mark.parametrize(
    "steps",
    [
        "enable prepare disable", "enable prepare enable", "enable prepare disable enable", "prepare enable unwrap",
        "enable prepare unwrap", "enable prepare disable unwrap", "prepare enable unwrap disable",
        "prepare enable unwrap enable", "prepare enable disable", "enable prepare unwrap disable",
    ],
)  # fmt: skip
@torch.no_grad()
def test_accelerates_mixed_precision(steps):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, model = accelerate.Accelerator(mixed_precision="bf16", cpu=True), tiny.build("qwen3_5_text")
    want, steps = model(**PLAIN).logits, steps.split()
    actions = {"enable": hf.enable, "disable": hf.disable, "prepare": accelerator.prepare}
    actions["unwrap"] = functools.partial(accelerator.unwrap_model, keep_fp32_wrapper=False)
    for step in steps:
        actions[step](model)
    assert bool(used(model)) == ([step for step in steps if step.endswith("able")][-1] == "enable")
    got = model(**PLAIN).logits
    assert differs(got, want) != ("unwrap" in steps)  # which also takes bfloat16 off
    assert (got - want).norm() < 0.1 * want.norm()
    accelerate.state.AcceleratorState._reset_state(True)


def test_a_trainer_in_bfloat16(tmp_path):
    model = tiny.build("llama")
    hf.enable(model)
    options = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, report_to=[], save_strategy="no"
    )
    transformers.Trainer(model, options, train_dataset=[{"input_ids": x, "labels": x} for x in tokens(8, 12)]).train()
    hf.disable(model)
    assert not used(model)
    accelerate.state.AcceleratorState._reset_state(True)
