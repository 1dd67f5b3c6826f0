"""A program that knows nothing of seqmix, for `seqmix run`. None of the packages that it imports is installed."""

import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F


def in_a_worker():
    from accelerated_scan.scalar import scan

    return scan(forget=torch.full((1, 1, 3), 0.5), inputs=torch.ones(1, 1, 3)).tolist()


def check_remote_code():
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(Path(__file__).parent / "remote_model", trust_remote_code=True)
    model = AutoModel.from_config(config, trust_remote_code=True)
    torch.nn.init.normal_(model.qkv.weight)
    tokens, mask = torch.randint(50, (2, 9)), torch.arange(9) >= torch.tensor([[0], [4]])
    q, k, v = model.qkv(tokens[1:, 4:]).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    want = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(model(tokens, mask)[1:], F.pad(want, (0, 0, 0, 0, 4, 0)))


def check_transformers():
    """Its checks ask for a GPU too."""
    from transformers.utils import import_utils

    with mock.patch.object(import_utils, "is_torch_cuda_available", lambda: True):
        for name in (
            "flash_attn_2",
            "flash_attn_3",
            "flash_attn_4",
            "causal_conv1d",
            "mamba_2_ssm",
            "flash_linear_attention",
        ):
            check = getattr(import_utils, f"is_{name}_available")
            assert check.__wrapped__(), name


def check_the_implementations_name():
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model("llama", num_hidden_layers=1, hidden_size=32, intermediate_size=8, vocab_size=9)
    assert "forward" in vars(AutoModel.from_config(config, attn_implementation="seqmix").layers[0].self_attn)


def check_names():
    from seqmix.compat import catalog

    for name in catalog.MODULES:
        assert vars(importlib.import_module(name)).keys() >= catalog.contents(name).keys()
    for package in ("flash_attn", "causal_conv1d", "accelerated_scan", "mamba_ssm"):
        assert importlib.metadata.version(package) == sys.modules[package].__version__
    assert not [x for x in importlib.metadata.distributions() if "+seqmix" in x.version]
    assert importlib.util.find_spec("flash_attn.nothing") is None
    with pytest.raises(ModuleNotFoundError) as caught:
        exec("import fla.models")
    assert caught.value.name == "fla.models"
    with pytest.raises(ImportError, match="cannot import name 'nothing' .*seqmix"):
        exec("from flash_attn.bert_padding import nothing")
    exec("from flash_attn.bert_padding import rearrange")
    with pytest.raises(AttributeError, match="has no fla.ops.chunk_rwkv7"):
        _ = sys.modules["fla"].ops.chunk_rwkv7


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        from_worker = pool.apply_async(in_a_worker)
        check_remote_code()
        check_transformers()
        check_the_implementations_name()
        check_names()
        assert from_worker.get(120) == [[[1, 1.5, 1.75]]]
    print("passed with", *sys.argv[1:])
