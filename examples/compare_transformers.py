"""Time a Qwen3.5-shaped model with random weights on a GPU, as transformers has it and after `seqmix.hf.enable`.

python examples/compare_transformers.py
"""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
import transformers
import typer
from torch import Tensor

import seqmix.hf
from seqmix.bench.timing import measure

SHAPE = {
    "num_hidden_layers": 24,
    "hidden_size": 1536,
    "intermediate_size": 5120,
    "vocab_size": 32768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
NEW_TOKENS = 32


def new_model() -> Any:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def tokens(*shape: int) -> Tensor:
    return torch.randint(SHAPE["vocab_size"], shape, device="cuda")


def training(model: Any, rows: Tensor) -> str:
    def step() -> None:
        model(rows, labels=rows, use_cache=False).loss.backward()
        model.zero_grad()

    timed = measure(step, rows.device)
    return f"{timed.kernel_ms:.1f} ms of kernels and {timed.wall_ms:.1f} ms in all, {timed.peak_mib:.0f} MiB"


def decoding(model: Any, prompts: Tensor, cache: str) -> str:
    times = []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return scores

    model.generate(
        prompts, max_new_tokens=NEW_TOKENS, do_sample=False, cache_implementation=cache, logits_processor=[note_time]
    )
    torch.cuda.synchronize()
    return f"{1e3 * statistics.median(later - earlier for earlier, later in pairwise(times)):.2f} ms a step"


def main(length: int = 4096, rows: int = 2, sequences: int = 32, prompt: int = 256) -> None:
    """Train on `rows` rows of `length` tokens, and decode `sequences` rows after a prompt of `prompt` tokens."""
    model, batch, prompts = new_model(), tokens(rows, length), tokens(sequences, prompt)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters on {torch.cuda.get_device_name()}")
    for name in ("stock", "seqmix"):
        if name == "seqmix":
            seqmix.hf.enable(model)
        print(f"{name}, training: {training(model.train(), batch)}")
        print(f"{name}, decoding: {decoding(model.eval(), prompts, 'dynamic')}")
    print(f"seqmix, decoding with a static cache: {decoding(model, prompts, 'static')}")
    for layer in model.model.layers:
        layer.compile()
    print(f"seqmix, training with each layer compiled: {training(model.train(), batch)}")


if __name__ == "__main__":
    typer.run(main)
