"""The switch belongs to one model, compiles with it, and can check itself."""

import copy
import subprocess
import sys
import types

import peft
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import seqmix
from seqmix import hf
from tests.support.targets import slow, wide
from tests.survey import compare, tiny
from tests.survey.compare import differs, tokens

PACKED = {"input_ids": tokens(1, 24), "position_ids": torch.cat([torch.arange(11), torch.arange(13)])[None]}
PADDED = compare.padded("right")
EVERYTHING = {"attention", "causal_conv", "delta_rule", "gated_rms_norm"}
pytestmark = pytest.mark.filterwarnings("error:seqmix")


@torch.no_grad()
def used(model):
    with compare.Operators() as operators:
        model(**PACKED)
    return operators.used


@pytest.fixture
def model():
    model = tiny.build("qwen3_5_text")
    hf.enable(model)
    return model


def test_a_model_that_shares_the_config_is_untouched():
    first = tiny.build("llama")
    second = type(first)(first.config).eval()
    before, config = second(**PACKED, use_cache=False).logits, first.config.to_dict()
    hf.enable(first)
    assert not used(second) and not used(type(first)(first.config))
    assert torch.equal(second(**PACKED, use_cache=False).logits, before)
    assert first.config.to_dict() == config


def test_disable_leaves_nothing_behind(model):
    hf.disable(model)
    for got, want in zip(model.modules(), tiny.build("qwen3_5_text").modules()):
        assert vars(got).keys() == vars(want).keys()


def test_a_copy_is_switched_and_runs_on_its_own_weights(model):
    other, want = copy.deepcopy(model), model(**PACKED).logits
    for x in model.parameters():
        x.data.zero_()
    hf.disable(model)
    assert used(other) == EVERYTHING
    assert torch.equal(other(**PACKED).logits, want)


@pytest.mark.wide
def test_a_pickle_loads_in_a_new_process(model, tmp_path):
    torch.save((model, PACKED, model(**PACKED).logits.detach()), tmp_path / "model.pt")
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False)"
    script += "; torch.testing.assert_close(m(**x).logits, y)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


def test_a_forward_may_be_bound_anew_as_accelerate_does(model):
    want = model(**PACKED, use_cache=False).logits
    model.forward = types.MethodType(model.forward.__func__, model)
    assert torch.equal(model(**PACKED, use_cache=False).logits, want)


def test_a_replica_runs_on_itself(model):
    layer = model.model.layers[0].linear_attn
    replica = layer._replicate_for_data_parallel()
    assert replica.forward.__self__.module is replica and layer.forward.__self__.module is layer


@pytest.mark.parametrize("order", ["switch first", "wrap first"])
def test_peft_wraps_and_merges(order):
    model = tiny.build("qwen3_5_text")
    if order == "switch first":
        hf.enable(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    if order == "wrap first":
        hf.enable(model)
    want = model(**PACKED).logits
    assert used(model) == EVERYTHING
    model = model.merge_and_unload()
    assert used(model) == EVERYTHING and not differs(model(**PACKED).logits, want)
    hf.disable(model)
    assert not used(model)


@pytest.mark.parametrize("order", ["switch first", "offload first"])
def test_accelerates_hooks_stay(order):
    import accelerate

    model = tiny.build("qwen3_5_text")
    want = model(**PADDED).logits[PADDED["attention_mask"].bool()]
    for step in (hf.enable, accelerate.cpu_offload)[:: 1 if order == "switch first" else -1]:
        step(model)
    for operators in (EVERYTHING, set()):
        assert used(model) == operators
        assert not differs(model(**PADDED).logits[PADDED["attention_mask"].bool()], want)
        hf.disable(model)


def test_the_implementation_name_gives_the_whole_switch(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="seqmix")
    assert used(loaded) == EVERYTHING and not differs(loaded(**PACKED).logits, model(**PACKED).logits)
    hf.disable(loaded)
    assert not used(loaded)
    loaded.set_attn_implementation("seqmix")
    assert used(loaded) == EVERYTHING


def gradients(model, call, inputs):
    logits = call(**inputs, use_cache=False).logits
    loss = (logits.sin() * inputs.get("attention_mask", torch.ones(1))[..., None]).sum()
    model.zero_grad()
    loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_their_packing(model, reentrant):
    want = gradients(model.train(), model, PACKED)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert not differs(gradients(model, model, PACKED), want)


BATCHES = {"padded": PADDED, "packed": PACKED, "boundaries": PACKED | {"cu_seq_lens_q": torch.tensor([0, 11, 24])}}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("model_type", ["llama", *wide("qwen3_5_text"), *slow("gemma3_text", "kimi_linear")])
def test_a_training_step_is_one_graph(model_type, batch):
    model = tiny.build(model_type, implementation=None).train()
    model.set_experts_implementation("batched_mm")
    hf.enable(model)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    got = gradients(model, torch.compile(model, backend=counter, fullgraph=True), BATCHES[batch])
    assert counter.frame_count == 1
    assert not differs(got, gradients(model, model, BATCHES[batch]))


# transformers' own layers set a context variable, with the switch or without.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_checkpointed_layers_compile():
    model = tiny.build("mistral").train()
    hf.enable(model)
    want = gradients(model, model, PACKED)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    assert not differs(gradients(model, torch.compile(model, backend="aot_eager", fullgraph=True), PACKED), want)


@pytest.mark.wide
def test_layers_compile_one_by_one_and_like_ones_share_a_graph():
    model = tiny.build("qwen3_5_text", num_hidden_layers=6, layer_types=["linear_attention", "full_attention"] * 3)
    hf.enable(model)
    want, counter = gradients(model.train(), model, PACKED), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    assert not differs(gradients(model, model, PACKED), want)
    assert counter.frame_count == 2


@pytest.mark.wide
def test_warnings_survive_compiling():
    model = tiny.build("jamba", mamba_d_state=300)
    model.set_experts_implementation("batched_mm")
    hf.enable(model)
    torch.compiler.reset()
    with pytest.warns(UserWarning) as caught:
        torch.compile(model, backend="aot_eager")(**PACKED, use_cache=False, unknown=1)
    assert all(any(text in str(w.message) for w in caught) for text in ("may leak", "passes unknown"))


@pytest.mark.parametrize("batch, most", [("padded", 0), ("boundaries", 0), ("packed", 1)])
@pytest.mark.parametrize("model_type", ["llama", "gemma3", "qwen3_5_text"])
def test_values_are_read_at_most_once(model_type, batch, most, monkeypatch):
    model, reads = tiny.build(model_type, implementation=None), []
    hf.enable(model)

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) and "index" not in str(
                op
            ):
                reads.append(op)
            with monkeypatch.context() as inside:  # an operator's eager back end may read what it likes
                inside.setattr(torch.Tensor, "tolist", tolist)
                return op(*args, **kwargs or {})

    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append("tolist") or tolist(x))
    with Reads():
        model(**BATCHES[batch], use_cache=False)
    assert len(reads) == most, reads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "bamba", "gemma3"])
def test_verify_keeps_what_is_right(model_type, dtype):
    model = tiny.build(model_type, initializer_range=0.02).to(dtype).train()
    want, state = hf.enable(model), torch.get_rng_state()
    assert hf.enable(model, verify=True) == want
    assert model.training and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", ["everywhere", "padded", "packed"])
def test_verify_leaves_attention_that_disagrees(fault, monkeypatch):
    attention = seqmix.attention

    def faulty(q, k, v, **options):
        lost = {
            "everywhere": {"causal": False, "window": None},
            "padded": {"key_mask": None},
            "packed": {"key_ranges": None},
        }[fault]
        return attention(q, k, v, **options | lost)

    monkeypatch.setattr(seqmix, "attention", faulty)
    model = tiny.build("qwen3_5_text")
    report = hf.enable(model, verify=True)
    assert "differ from stock's" in report.left["attention"]
    with pytest.warns(UserWarning, match="may leak"):
        assert used(model) == EVERYTHING - {"attention"}


def test_verify_leaves_a_patched_layer(monkeypatch):
    home = transformers.models.qwen3_5.modeling_qwen3_5
    stock = home.eager_attention_forward
    monkeypatch.setattr(
        home, "eager_attention_forward", lambda module, q, *rest, **more: stock(module, -q, *rest, **more)
    )
    model = tiny.build("qwen3_5_text")
    want = model(**PADDED).logits
    assert "attention" not in hf.enable(model, verify=True).replaced
    assert not differs(model(**PADDED).logits, want)
