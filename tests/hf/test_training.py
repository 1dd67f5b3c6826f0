"""Padding-free fine-tuning as TRL does it: samples in one row, told apart by their positions alone."""

import copy

import pytest
import torch
import torch.nn.functional as F

from seqmix import hf
from tests.support.targets import needs_gpu

transformers = pytest.importorskip("transformers")
pytestmark = [needs_gpu, pytest.mark.gpu, pytest.mark.filterwarnings("error:seqmix")]

IGNORED, WORDS, TOKENS, STEPS = -100, 512, 1024, 16
SHAPE = dict(
    num_hidden_layers=4, hidden_size=512, intermediate_size=1024, vocab_size=WORDS, num_attention_heads=4,
    num_key_value_heads=2, head_dim=256, linear_num_key_heads=2, linear_num_value_heads=4,
)  # fmt: skip


def samples(step):
    """Each counts up from its own start, by a stride that only its own earlier tokens show."""
    generator = torch.Generator().manual_seed(step)
    cuts = torch.randperm(TOKENS // 8 - 1, generator=generator)[:5].sort().values * 8 + 11
    lengths = torch.cat([torch.tensor([0]), cuts, torch.tensor([TOKENS])]).diff().tolist()
    rules = torch.randint(1, 4, (len(lengths), 2), generator=generator)
    return [((start + stride * torch.arange(n)) % 64).cuda() for n, (start, stride) in zip(lengths, rules)]


def packed(rows):
    tokens, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(x), device="cuda") for x in rows])[None]
    return dict(input_ids=tokens, position_ids=positions, labels=tokens.masked_fill(positions == 0, IGNORED))


def padded(rows):
    labels = torch.stack([F.pad(x, (0, max(map(len, rows)) - len(x)), value=IGNORED) for x in rows])
    return dict(input_ids=labels.clamp(min=0), attention_mask=(labels != IGNORED).long(), labels=labels)


def losses(model, call, collate):
    optimizer, found = torch.optim.AdamW(model.parameters(), 3e-4), []
    for step in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            loss = call(**collate(samples(step)), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


def test_compiled_packed_training_follows_stock_s_padded():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    stock = transformers.AutoModelForCausalLM.from_config(config).cuda().train()
    switched = copy.deepcopy(stock)
    assert not hf.enable(switched).left
    got, want = losses(switched, torch.compile(switched, fullgraph=True), packed), losses(stock, stock, padded)
    print(f"packed on seqmix {got}\npadded on stock {want}")
    assert want[-1] < want[0] / 2
    torch.testing.assert_close(got, want, rtol=0.02, atol=0)
