"""Time a Qwen3.5-shaped model with random weights on a GPU, as transformers has it and after `seqmix.hf.enable`.

python examples/compare_transformers.py
"""

import time
from collections.abc import Callable

import torch
import transformers
import typer

import seqmix.hf
from seqmix.bench.timing import kernel_times

SHAPE = {
    "num_hidden_layers": 24,
    "hidden_size": 1536,
    "intermediate_size": 5120,
    "vocab_size": 32768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
# What the names of the GPU kernels hold when PyTorch runs a mixer: its attention, convolution and triangular solve.
PYTORCH_MIXERS = ("fmha", "flash", "sdpa", "softmax_warp", "conv_depthwise", "trsm", "triu", "tril")


def report(name: str, call: Callable[[], object], tokens: int, repeats: int) -> None:
    call()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    speed, peak = repeats * tokens / (time.perf_counter() - start), torch.cuda.max_memory_allocated() / 2**30
    found = {word for kernel in kernel_times(call, 1) for word in PYTORCH_MIXERS if word in kernel.lower()}
    print(f"{name:18} {speed:9,.0f} tokens/s  {peak:5.1f} GiB  PyTorch's mixer kernels: {sorted(found)}", flush=True)


def main(length: int = 4096, sequences: int = 32, prompt: int = 256) -> None:
    """Train on one row of `length` tokens, and decode `sequences` rows after a prompt of `prompt` tokens."""
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        row, prompts = torch.randint(32768, (1, length)), torch.randint(32768, (sequences, prompt))
    print(f"{model.num_parameters() / 1e9:.2f}B parameters on {torch.cuda.get_device_name()}")

    def train() -> None:
        model(row, labels=row, use_cache=False).loss.backward()
        model.zero_grad()

    for name in ("stock", "seqmix"):
        if name == "seqmix":
            seqmix.hf.enable(model)
        report(f"{name}, training", train, length, 2)
        with torch.no_grad():
            cache = model(prompts, logits_to_keep=1).past_key_values
            report(f"{name}, decoding", lambda held=cache: model(prompts[:, :1], past_key_values=held), sequences, 16)
        del cache


if __name__ == "__main__":
    typer.run(main)
