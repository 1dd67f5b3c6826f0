"""Serve tiny random hybrids with vLLM on a CPU, and print for each a line of JSON on how it follows transformers.

    python -m tests.engines.serve MODEL[:MODE...] ...

The modes are prefix, drafts, plain, exact, compiled, ranks and refused. It needs the environment that test_vllm.py
sets.
"""

import contextlib
import json
import logging
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

import seqmix

SIZES = dict(vocab_size=96, hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=2)
SIZES |= dict(max_position_embeddings=1024, tie_word_embeddings=False)
ROPE = dict(
    rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True
)
CONFIGS = {
    "qwen": lambda: transformers.Qwen3_5TextConfig(
        **SIZES, head_dim=32, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
        rope_parameters=ROPE, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32,
        linear_value_head_dim=16,
    ),
    "nemotron": lambda: transformers.NemotronHConfig(
        **SIZES, head_dim=32, layers_block_type=["mamba", "attention", "mlp"], mamba_num_heads=4, mamba_head_dim=32,
        ssm_state_size=16, n_groups=2, chunk_size=32, time_step_min=1e-9, use_mamba_kernels=False,
    ),
    # With no latent attention, for which this wheel has no CPU kernel.
    "kimi": lambda: transformers.KimiLinearConfig(
        **SIZES, num_hidden_layers=2, layer_types=["linear_attention"] * 2, mlp_layer_types=["dense"] * 2,
        linear_num_heads=2, linear_head_dim=32, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    ),
}  # fmt: skip


def saved_model(name, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).float().eval()
    for key, weight in model.named_parameters():
        if key.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2.5, -0.5)  # slow decays, so that a wrong state shows
        elif weight.dim() > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    if name == "kimi":  # vLLM reads the original checkpoint's names
        weights, config = folder / "model.safetensors", folder / "config.json"
        save_file({key.replace("block_sparse_moe", "mlp"): x.clone() for key, x in load_file(weights).items()}, weights)
        settings = {
            key: x
            for key, x in json.loads(config.read_text()).items()
            if not re.search("lora_rank|^qk_|v_head_dim|mla_", key)
        }
        linear = dict(kda_layers=[1, 2], full_attn_layers=[], head_dim=32, num_heads=2, short_conv_kernel_size=4)
        config.write_text(json.dumps(settings | dict(first_k_dense_replace=2, linear_attn_config=linear)))
    return model


class Probe:
    """vLLM adds this method to each worker."""

    def seqmix_layers(self):
        layers = [x for x in self.get_model().modules() if type(x).__module__.startswith("seqmix")]
        return sorted({"deferred" if x.pending_bytes else "plain" for x in layers})


def engine(folder, modes):
    import vllm

    options = dict(
        skip_tokenizer_init=True, dtype="float32", max_model_len=640, max_num_batched_tokens=200, block_size=32,
        max_num_seqs=4 if "plain" in modes else 16, enable_prefix_caching="prefix" in modes,
        kv_cache_memory_bytes=2**24, enforce_eager="compiled" not in modes,
        distributed_executor_backend="mp" if "ranks" in modes else "uni",
        tensor_parallel_size=2 if "ranks" in modes else 1, worker_extension_cls="tests.engines.serve.Probe",
        compilation_config=dict(custom_ops=["none"], backend="eager", mode=2 * ("compiled" in modes)),
    )  # fmt: skip
    if "drafts" in modes:
        options["speculative_config"] = dict(
            method="ngram", num_speculative_tokens=3, prompt_lookup_max=2, prompt_lookup_min=1
        )
    return vllm.LLM(str(folder), **options)


def loaded_without_running(folder):
    """vLLM's own kernels for these layers do not run here."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    found = []

    def stop(worker):
        found.append(Probe.seqmix_layers(worker))
        raise StopIteration

    with mock.patch.object(CPUWorker, "compile_or_warm_up_model", stop), contextlib.suppress(StopIteration):
        engine(folder, ())
    return found


def counting(step, seen):
    def call(*inputs, **options):
        seen.update(name for name in ("pending", "accepted", "snapshot_slots") if name in options)
        seen["deterministic"] += options["deterministic"]
        if "accepted" in options:
            seen["accepted drafts"] += int((options["accepted"] > 1).sum())
        return step(*inputs, **options)

    return call


@torch.no_grad()
def trial(name, *modes):
    from vllm import SamplingParams

    seen, errors, hits, same = Counter(), [], 0, True
    steps = {x: counting(getattr(seqmix, x), seen) for x in ("delta_rule_step", "linear_attention_step")}
    norm = mock.Mock(wraps=seqmix.gated_rms_norm)
    if "compiled" not in modes:  # the norm is traced, which a mock cannot be
        steps["gated_rms_norm"] = norm
    # Of two tokens, drafts often guess the right one.
    allowed = [3, 4] if "drafts" in modes else list(range(3, 96))
    settings = SamplingParams(
        temperature=0, max_tokens=20, logprobs=0, ignore_eos=True, detokenize=False, allowed_token_ids=allowed
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(seqmix, **steps),
        mock.patch("seqmix.vllm.modes.is_exact", lambda: "exact" in modes),  # vLLM's own switch needs a GPU
        mock.patch("seqmix.vllm.modes.MAX_KEY_SIZE", 8 if "refused" in modes else 256),
    ):
        model = saved_model(name, Path(folder))
        if "refused" in modes:
            return dict(states=loaded_without_running(Path(folder)))
        llm = engine(Path(folder), modes)

        def draw(count):
            return torch.randint(3, allowed[-1] + 1, (count,)).tolist()

        shared = draw(310)
        for prompts in ([shared + draw(7), draw(5), draw(58)], [shared + draw(40), draw(1), shared + draw(2)]):
            for prompt, result in zip(
                prompts, llm.generate([{"prompt_token_ids": x} for x in prompts], settings, use_tqdm=False)
            ):
                tokens, hits = list(result.outputs[0].token_ids), hits + result.num_cached_tokens
                wanted = (
                    model(torch.tensor([prompt + tokens]), use_cache=False)
                    .logits[0, len(prompt) - 1 : -1]
                    .log_softmax(-1)
                )
                got = torch.tensor([found[token].logprob for token, found in zip(tokens, result.outputs[0].logprobs)])
                errors.append((got - wanted[range(len(tokens)), tokens]).abs().max())
                same &= [allowed[i] for i in wanted[:, allowed].argmax(-1)] == tokens
        states = llm.collective_rpc("seqmix_layers")
        llm.llm_engine.engine_core.shutdown()
    return dict(
        same=same,
        error=torch.stack(errors).max().item(),
        hits=hits,
        seen=seen | Counter(norms=norm.call_count),
        states=states,
    )


def main(cases):
    import vllm.model_executor.models.registry as registry
    import vllm.v1.executor.uniproc_executor as executor
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    logging.getLogger("vllm.seqmix").setLevel(logging.INFO)
    registry._run_in_subprocess = lambda function: function()  # which spares importing everything again
    with tempfile.TemporaryDirectory() as folder:
        for number, case in enumerate(cases):
            executor.get_distributed_init_method = lambda *_, number=number: f"file://{folder}/{number}"  # no socket
            print("RESULT", json.dumps({"case": case} | trial(*case.split(":"))), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
