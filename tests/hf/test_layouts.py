"""Packing is found wherever it is stated and nowhere else, and padding never enters a state."""

import copy

import pytest
import torch
import transformers

from seqmix import hf
from tests.support.targets import wide
from tests.survey import tiny
from tests.survey.compare import differs, tokens

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:seqmix.*runs on transformers' attention")
HYBRIDS = "qwen3_5_text nemotron_h kimi_linear olmo_hybrid lfm2 mamba2 minimax recurrent_gemma qwen4_exp_text".split()
HYBRIDS += "mamba falcon_mamba jamba zamba".split()
PARTS = [tokens(1, n, seed=n) for n in (5, 1, 4)]
ROW, POSITIONS = torch.cat(PARTS, 1), torch.cat([torch.arange(x.shape[1]) for x in PARTS])[None]
NUMBERS = (POSITIONS[0] == 0).cumsum(0)
BLOCKS = ((NUMBERS == NUMBERS[:, None]) & torch.ones(10, 10, dtype=torch.bool).tril())[None, None]
STATED = {
    "boolean-mask": dict(attention_mask=BLOCKS, position_ids=POSITIONS),
    "additive-mask": dict(attention_mask=torch.where(BLOCKS, 0, torch.finfo().min), position_ids=POSITIONS),
    "three-axes": dict(position_ids=POSITIONS.expand(3, 1, 10)),
    "four-axes": dict(position_ids=POSITIONS.expand(4, 1, 10)),
    "padded-boundaries": dict(position_ids=POSITIONS, cu_seq_lens_q=torch.tensor([0, 5, 6, 10, -1, 0])),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(model_type, **changes):
    stock = tiny.build(model_type, implementation=None, **changes)
    hf.enable(ours := copy.deepcopy(stock))
    return stock, ours


@pytest.mark.parametrize("how", STATED)
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_stated_packing_keeps_sequences_apart(model_type, how):
    if "axes" in how and model_type == "nemotron_h":
        pytest.skip("it has one position for each token")
    stock, ours = pair(model_type)
    assert not differs(ours(ROW, **STATED[how]).logits, torch.cat([stock(x).logits for x in PARTS], 1))


def test_bad_boundaries_are_refused_or_give_nan(monkeypatch):
    _, ours = pair("llama")
    with pytest.raises(RuntimeError, match="cu_seq_lens_q"):
        ours(ROW, cu_seq_lens_q=torch.tensor([0, 6, 5, 10]))
    monkeypatch.setattr("seqmix.runtime.private.assert_on_device", lambda *given: None)  # as on a GPU
    assert ours(ROW, cu_seq_lens_q=torch.tensor([0, 6, 5, 10])).logits.isnan().all()


UNPACKED = {
    "interpolated": torch.arange(20) // 2,
    "reversed": torch.arange(20).flip(0),
    "shuffled": torch.randperm(20, generator=torch.Generator().manual_seed(0)),
    "constant": torch.zeros(20, dtype=torch.long),
    "drafts": torch.tensor([*range(14), *range(11, 17)]),
}


@pytest.mark.parametrize("name", UNPACKED)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_other_positions_are_no_packing(model_type, name):
    ids, positions, results = tokens(1, 20), UNPACKED[name][None], []
    for model in pair(model_type):
        whole = model(ids, torch.ones_like(ids), positions).logits
        cache = model(tokens(1, 5)).past_key_values
        results.append(torch.cat([whole, model(ids, position_ids=positions + 5, past_key_values=cache).logits]))
    assert not differs(*results)


def test_a_tree_and_an_image_are_no_packing():
    tree = torch.ones(10, 10, dtype=torch.bool).tril()
    tree[7:, 4:7] = False
    image = torch.tensor(
        [[0, 0, 0, 0, 2, 3, 4, 5, 6, 7], [0, 0, 1, 1, 2, 3, 4, 5, 6, 7], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7]]
    )
    for given in (
        dict(attention_mask=tree[None, None], position_ids=torch.tensor([[*range(7), 4, 5, 6]])),
        dict(position_ids=image[:, None]),
    ):
        assert not differs(*(model(ROW, **given).logits for model in pair("qwen3_5_text")))


@pytest.mark.parametrize("compiled", [False, *wide(True)], ids=["plain", "compiled"])
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_padding_never_enters_a_state(model_type, compiled):
    """A prefill that is padded in every way, a second piece, and single tokens of which some are padding too."""
    if compiled and model_type not in HYBRIDS[:2]:
        pytest.skip("two models stand for all")
    if model_type not in tiny.causal_types():
        pytest.skip("this version of transformers does not have the model")
    windows = {
        "recurrent_gemma": {"attention_window_size": 99},
        "minimax": {"sliding_window": None},
    }  # they count padding
    stock, ours = pair(model_type, **windows.get(model_type, {}))
    if model_type == "qwen4_exp_text" and any("ple" in name for name in hf.enable(ours).left):
        pytest.skip("in this version of transformers, its n-gram layer calls nothing that seqmix knows")
    pieces = ["11111000 0110 1 0 1", "00011111 0000 0 1 1", "10000000 1011 1 1 1", "11001111 1111 1 1 1"]
    if model_type == "recurrent_gemma":  # whose own convolution forgets its state before a second piece
        pieces = [row[:8] + row[13:] for row in pieces]
    mask = torch.tensor([[int(bit) for bit in row.replace(" ", "")] for row in pieces])
    ids, positions = tokens(*mask.shape), (mask.cumsum(1) - 1).clamp(min=0)
    torch.compiler.reset()
    call, found, start = torch.compile(ours, backend="eager") if compiled else ours, [], 0
    name, cache = "cache_params" if "mamba" in model_type else "past_key_values", None
    if model_type == "recurrent_gemma":
        cache = transformers.DynamicCache(config=ours.config)
    for piece in pieces[0].split():
        own = slice(start, start := start + len(piece))
        given = {name: cache} | ({} if "mamba" in model_type else {"position_ids": positions[:, own]})
        result = call(ids[:, own], attention_mask=mask[:, :start], use_cache=True, **given)
        cache = getattr(result, name, cache)
        found.append(result.logits)
    for got, row, real in zip(torch.cat(found, 1), ids, mask.bool()):
        assert not differs(got[real], stock(row[real][None], use_cache=False).logits[0])


def test_mamba_in_float16_is_gated_before_it_is_rounded():
    results = []
    for model in pair("mamba2"):
        for layer in model.backbone.layers:
            layer.mixer.conv1d.weight.mul_(40)
            layer.mixer.dt_bias.fill_(9)
            layer.mixer.A_log.fill_(-9)
        results.append(model.half()(tokens(1, 64)).logits.float())
    assert (results[1] - results[0]).norm() < 0.02 * results[0].norm()
