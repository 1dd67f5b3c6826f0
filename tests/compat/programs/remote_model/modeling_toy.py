"""A model with remote code, which needs flash-attn as many on the Hub do."""

import torch
from flash_attn import flash_attn_varlen_func
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from transformers import PreTrainedConfig, PreTrainedModel


class ToyConfig(PreTrainedConfig):
    model_type = "remote_toy"


class ToyModel(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.qkv = torch.nn.Embedding(50, 3 * 2 * 8)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        q, k, v = self.qkv(input_ids).unflatten(-1, (3, 2, 8)).unbind(2)
        q, indices, bounds, longest, _ = unpad_input(q, attention_mask)
        k, v = (index_first_axis(x.flatten(0, 1), indices) for x in (k, v))
        out = flash_attn_varlen_func(q, k, v, bounds, bounds, longest, longest, causal=True)
        return pad_input(out, indices, *input_ids.shape)
