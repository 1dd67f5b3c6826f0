"""The model's own mask is the truth, and what seqmix cannot serve runs on stock."""

import copy
import warnings

import pytest
import torch
import transformers

from seqmix import hf
from tests.survey import tiny
from tests.survey.compare import differs, tokens

pytestmark = pytest.mark.filterwarnings("error:seqmix")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(model_type, **changes):
    stock = tiny.build(model_type, **changes)
    ours = copy.deepcopy(stock)
    hf.enable(ours)
    return stock, ours


def alone(model, parts):
    return torch.cat([model(part).logits[0] for part in parts])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("given", ["position_ids", "cu_seq_lens_q", "seq_idx"])
@pytest.mark.parametrize("model_type", ["stablelm", "gemma3", "llama4_text", "qwen3_5_text", "lfm2"])
def test_packing_in_any_form(model_type, given, use_cache):
    stock, ours = pair(model_type, **{"attn_temperature_tuning": False} if model_type == "llama4_text" else {})
    lengths = torch.tensor([11, 1, 1, 13])
    parts = [tokens(1, n, seed=i) for i, n in enumerate(lengths)]
    packing = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths])[None],
        "cu_seq_lens_q": torch.tensor([0, 11, 12, 13, 26], dtype=torch.int32),
        "seq_idx": torch.repeat_interleave(lengths)[None].int(),
    }
    got = ours(torch.cat(parts, 1), use_cache=use_cache, **{given: packing[given]}).logits[0]
    assert not differs(got, alone(stock, parts))


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("pad_position", [0, 1, 7])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_packing_beside_padding(model_type, pad_position, numbered):
    stock, ours = pair(model_type)
    parts = tokens(1, 5), tokens(1, 7, seed=1)
    ids, pads = torch.cat(parts, 1)[0].tolist(), [pad_position] * 2
    positions, mask = [*range(5), *range(7)], [1] * 5 + [1 + numbered] * 7
    inputs = {
        "input_ids": torch.tensor([[*ids, 0, 0], [0, 0, *ids]]),
        "position_ids": torch.tensor([positions + pads, pads + positions]),
        "attention_mask": torch.tensor([[*mask, 0, 0], [0, 0, *mask]]),
    }
    assert not differs(ours(**inputs).logits[inputs["attention_mask"] > 0], alone(stock, parts * 2))


@pytest.mark.parametrize("model_type", ["mistral", "llama4_text"])
@pytest.mark.parametrize("mask", [None, torch.ones(1, 20)])
def test_positions_that_skip_or_repeat_mean_what_they_do_to_stock(model_type, mask):
    positions = torch.tensor([[*range(9), *range(30, 41)] if mask is None else [0, 1, 2, 2, 2, *range(9, 24)]])
    want, got = (m(tokens(1, 20), mask, positions, use_cache=False).logits for m in pair(model_type))
    assert not differs(got, want)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_window_with_long_left_padding(cache):
    stock, ours = pair("mistral", sliding_window=6)
    ids, mask = tokens(2, 9), torch.tensor([[0] * 5 + [1] * 4, [1] * 9])
    options = dict(
        max_new_tokens=9, min_new_tokens=9, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    got = torch.stack(ours.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits)
    for row, first in enumerate((5, 0)):
        assert not differs(got[:, row], torch.cat(stock.generate(ids[row : row + 1, first:], **options).logits))


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("model_type", ["gemma2", "llama4_text", "qwen3_5_text"])
def test_a_prompt_in_pieces(model_type, kind):
    stock, ours = pair(model_type)
    ids, mask = tokens(2, 30), torch.ones(2, 30, dtype=torch.long)
    mask[0, :2] = 0
    cache = getattr(transformers, kind)(config=ours.config, **{"max_cache_len": 40} if kind == "StaticCache" else {})
    pieces = [
        ours(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits
        for a, b in ((0, 5), (5, 8), (8, 9), (9, 26), (26, 30))
    ]
    assert not differs(torch.cat(pieces, 1)[:, 2:], stock(ids, attention_mask=mask).logits[:, 2:])


def falls_back(model_type, reason, changes=None, **inputs):
    stock, ours = pair(model_type, **changes or {})
    with pytest.warns(UserWarning, match=reason) as caught:
        got = ours(**inputs)
        ours(**inputs)
    assert len([w for w in caught if "seqmix" in str(w.message)]) == 1
    want = stock(**inputs)
    assert not differs(got.logits, want.logits)
    return got, want


def test_a_dense_mask_runs_on_stock():
    falls_back("llama", "mask of its own", input_ids=tokens(2, 9), attention_mask=torch.randn(2, 1, 9, 9))


def test_an_unknown_keyword_runs_on_stock():
    falls_back("llama", "passes head_mask", input_ids=tokens(2, 9), head_mask=torch.ones(4))


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_attention_weights_come_from_stock(model_type):
    got, want = falls_back(model_type, "weights", input_ids=tokens(2, 9), output_attentions=True)
    assert not differs(torch.stack(got.attentions), torch.stack(want.attentions))


def test_a_block_in_two_pieces_runs_on_stock():
    stock = tiny.build("paligemma", transformers.AutoModelForImageTextToText)
    ours, inputs = copy.deepcopy(stock), dict(input_ids=tokens(1, 9), token_type_ids=torch.tensor([[0, 0, 1] * 3]))
    hf.enable(ours)
    with pytest.warns(UserWarning, match="does not know its mask"):
        assert not differs(ours(**inputs).logits, stock(**inputs).logits)


def test_stock_attention_is_told_of_the_packing():
    stock, ours = pair("mistral")
    parts, positions = [tokens(1, 12), tokens(1, 12, seed=1)], torch.arange(12).repeat(2)[None]
    with pytest.warns(UserWarning, match="passes unknown"):
        got = ours(torch.cat(parts, 1), position_ids=positions, unknown=1).logits[0]
    assert not differs(got, alone(stock, parts))


@pytest.mark.parametrize(
    "model_type, changes",
    [
        ("falcon", dict(alibi=True)),
        ("minimax_m3_vl_text", dict(layer_types=["indexed_attention"] * 2, index_block_size=4, index_topk_blocks=2)),
    ],
)
def test_biases_and_picked_keys(model_type, changes):
    if model_type == "minimax_m3_vl_text" and transformers.__version__.startswith("5.17"):
        changes = changes | dict(layer_types=["minimax_m3_sparse"] * 2)
    stock, ours = pair(model_type, **changes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert not differs(ours(tokens(2, 64)).logits, stock(tokens(2, 64)).logits)


def test_packed_input_to_a_mixer_that_is_left_warns():
    _, ours = pair("jamba", mamba_d_state=300)
    ours(tokens(1, 8), position_ids=torch.arange(8)[None])
    with pytest.warns(UserWarning, match="may leak into each other in JambaMambaMixer"):
        ours(tokens(1, 8), position_ids=torch.arange(4).repeat(2)[None])
