"""The models whose keys an indexer picks, on inputs that are longer than their picks."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from seqmix import hf
from seqmix.hf import latent
from tests.hf.test_generation import DEVICES
from tests.hf.test_latent import assert_decodes_in_one_graph
from tests.support.targets import slow, wide
from tests.survey import compare, tiny

FAMILIES = "deepseek_v32 glm5_next qwen4_text deepseek_v4 minimax_m3_vl_text kolibri1_1".split()
OTHERS = "dots3_note_text glm_moe_dsa mistral_large4 hy_v4 hy_v4_vl axk2 qwen4_moe_text qwen4_exp_text".split()
over_families = pytest.mark.parametrize("model_type", FAMILIES)
over_types = pytest.mark.parametrize("model_type", [*FAMILIES, *wide(*OTHERS)])
pytestmark = [
    pytest.mark.filterwarnings("error:seqmix"),
    pytest.mark.skipif(not hasattr(transformers.masking_utils, "create_compression_mask"), reason="too old"),
]


def pair(model_type, implementation="eager", **changes):
    is_causal = model_type in tiny.causal_types()
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    stock = tiny.build(model_type, auto, implementation, **changes)
    with torch.no_grad():
        for x in stock.parameters():  # some indexers start from zeros, and so with ties
            x.add_(torch.randn_like(x) * 0.1 * (x == 0).all())
    hf.enable(ours := copy.deepcopy(stock))
    return stock, ours


def alone(model, rows):
    return torch.cat([model(input_ids=ids[None]).logits[0] for ids in rows])


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=3e-4, rtol=1e-3)


@over_types
@pytest.mark.parametrize("implementation", ["eager", *wide(None)])
def test_matches_stock_in_every_kind_of_call(model_type, implementation):
    outcome = compare.Comparison(pair(model_type, implementation)[0]).run()
    assert not outcome.faults and not outcome.warnings and "plain" not in outcome.unserved
    assert {"select_keys", "sparse_attention"} <= outcome.used


@over_families
@pytest.mark.parametrize("source", ["position_ids", "cu_seq_lens_q", "padded"])
@pytest.mark.parametrize("use_cache", [False, *wide(True)])
@torch.no_grad()
def test_packed_sequences_are_as_if_alone(model_type, source, use_cache):
    (stock, ours), lengths = pair(model_type), [17, 1, 3, 20, 14]
    ids, positions = compare.tokens(1, sum(lengths)), torch.cat([torch.arange(n) for n in lengths])[None]
    inputs, real = {"input_ids": ids, "position_ids": positions}, torch.ones_like(ids, dtype=torch.bool)
    if source == "cu_seq_lens_q":
        inputs["cu_seq_lens_q"] = torch.tensor([0, *lengths]).cumsum(0)
    if source == "padded":  # by whole blocks, since MiniMax-M3 counts padding in its blocks
        inputs = {
            name: torch.nn.functional.pad(x, (4, 3)) for name, x in (inputs | {"attention_mask": ids * 0 + 1}).items()
        }
        real = inputs["attention_mask"].bool()
    assert_close(ours(**inputs, use_cache=use_cache).logits[real], alone(stock, ids[0].split(lengths)))


@over_families
@torch.no_grad()
def test_a_prompt_in_pieces_and_packed_sequences_after_it(model_type):
    (stock, ours), ids = pair(model_type), compare.tokens(1, 45)
    cache, found = transformers.DynamicCache(config=stock.config), []
    for piece in ids[:, :28].split([13, 1, 11, 3], 1):
        found.append(ours(input_ids=piece, cache=cache).logits[0])
    assert_close(torch.cat(found), alone(stock, ids[:, :28]))
    cache.reset()
    ours(input_ids=ids[:, :13], cache=cache)
    positions = torch.cat([torch.tensor([13, 14]), torch.arange(30)])[None]
    got = ours(input_ids=ids[:, 13:], position_ids=positions, cache=cache).logits[0]
    assert_close(got, alone(stock, ids[0].split([15, 30]))[13:])


class Largest(TorchDispatchMode):
    """The most elements of any tensor outside seqmix's operators."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        self.elements = max(self.elements, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@over_types
@pytest.mark.parametrize("padding", [0, *wide(7)])
def test_no_tensor_is_of_queries_by_keys(model_type, padding):
    ids, ours = compare.tokens(1, 1024), pair(model_type)[1]
    with Largest() as largest:
        ours(input_ids=ids, attention_mask=(torch.arange(1024) >= padding).long()[None])
    assert largest.elements < 1024 * 1024 // 2


@pytest.mark.parametrize("absorbs", [False, True])
def test_both_forms_of_the_latent_give_stocks_gradients_under_an_adapter(absorbs, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(latent.Latent, "absorbs_faster", lambda *given: absorbs)
    ours = peft.get_peft_model(
        pair("deepseek_v32")[1], peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    )
    hf.disable(stock := copy.deepcopy(ours))
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    found = []
    for model in (ours, stock):
        loss = model.train()(input_ids=compare.tokens(2, 21), use_cache=False).logits.sin().sum()
        found.append(torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad]))
    assert_close(*found)


@over_families
@torch.no_grad()
def test_stock_attention_gets_the_same_picks(model_type):
    stock, ours = pair(model_type)
    with pytest.warns(UserWarning, match="attention weights"):
        got, want = (model(input_ids=compare.tokens(2, 21), output_attentions=True) for model in (ours, stock))
    assert_close((got.logits, got.attentions), (want.logits, want.attentions))


@torch.no_grad()
def test_other_code_sees_picks_and_may_replace_them():
    stock, ours = pair("deepseek_v32")
    for model in (stock, ours):  # keys after the query, too
        model.model.layers[0].self_attn.indexer.register_forward_hook(lambda module, given, picks: picks * 2 + 1)
    assert_close(*(model(input_ids=compare.tokens(2, 21)).logits for model in (ours, stock)))


@pytest.mark.parametrize("model_type", ["deepseek_v32", *slow(*FAMILIES[1:])])
@pytest.mark.wide
def test_a_packed_training_step_is_one_graph(model_type):
    stock, ours = pair(model_type)
    ours.set_experts_implementation("batched_mm")
    ids, positions = compare.tokens(1, 30), torch.cat([torch.arange(17), torch.arange(13)])[None]
    torch.compiler.reset()
    got = torch.compile(ours, fullgraph=True, backend="aot_eager")(
        input_ids=ids, position_ids=positions, use_cache=False
    )
    assert_close(got.logits[0], alone(stock, ids[0].split([17, 13])))
    got.logits.sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_a_static_cache_decodes_in_one_graph(device):
    stock, ours = (x.to(device) for x in pair("deepseek_v32", mlp_layer_types=["dense"] * 2, first_k_dense_replace=9))
    assert_decodes_in_one_graph(stock, ours)
