"""Compile the shipped Triton configurations with no GPU, and fail on shared memory over a chip's limit, or on a
miscompile whose only remedy is slow code.

    python -m tests.compile_kernels [--all] [chip ...]

By default each chip gets the configurations that use the most shared memory. `--all` adds the other head sizes.
"""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

from seqmix.verify import steps
from seqmix.verify.cases import Maker
from tests.support import offline


def cases(chip, everything):
    half, full = Maker(torch.bfloat16), Maker(torch.float32)
    packed = dict(bounds=[0, 1, 64])
    fused = dict(formula="softplus", beta_logits=True, state=True, **packed)
    options = dict(blocks=(16, 256), alibi=True, sinks=True, softcap=2.0, dropout=0.1, **packed)
    yield "scan, time in the middle", half.scan((64, 64, 1024), log_gates=True, state=True)
    yield "scan, chained", full.scan((1, 1, 2**16), dim=2, bounds=[0, 1, 2**16])
    yield "beta_sigmoid", half.beta_sigmoid()
    yield "causal_conv", half.causal_conv((1, 64, 512), state=True, **packed)
    yield "gated_rms_norm", half.gated_rms_norm()
    yield "attention_step", steps.as_step(half.attention(2, (1, 600), (8, 2), (128, 128)))
    yield "delta_rule_step", steps.as_step(half.delta_rule(2, 1, (1, 2), (128, 128), gate="channel", state=True))
    yield "causal_conv_step", steps.as_step(half.causal_conv(state=True))
    yield "attention, every option", half.attention(1, (64, 64), (2, 1), (32, 32), **options)
    yield "attention, ranges", half.attention(1, (64, 64), (2, 1), (128, 128), ranges="rows", holes=True)
    yield "attention, ranges and blocks", half.attention(1, (64, 64), (2, 1), (32, 32), holes=True, **options)
    yield "attention_step 512", steps.as_step(half.attention(2, (1, 600), (8, 2), (512, 512)))
    yield "attention_step 512 in float32", steps.as_step(full.attention(2, (1, 600), (8, 2), (512, 512)))
    yield "attention 512 in float32", full.attention(1, (64, 64), (2, 2), (256 if chip == "sm_89" else 512, 512))
    numbers = torch.zeros(1, 64, dtype=torch.int32)
    yield "causal_conv, dilated", half.causal_conv((1, 64, 512), 8, dilation=3).with_(seq_idx=numbers)
    yield "gated delta rule, split", half.delta_rule(1, 4096, (1, 2), (128, 128))
    yield "KDA 128", half.delta_rule(1, 64, (1, 1), (128, 128), gate="channel", **fused)
    mamba = dict(gate="dt", skip="head", dt_limit=(0.0, 1.0), state=True)
    yield "Mamba-2", half.linear_attention(1, 4096, (1, 2), (128, 64), **mamba)
    yield "GLA", half.linear_attention(1, 64, (1, 1), (128, 128), gate="channel", beta=False, **packed)
    yield "gated_rms_norm, groups", half.gated_rms_norm((9, 1024), group_size=512, norm_before_gate=False)
    places = dict(cu_seqlens=numbers[0, :3], slots=numbers[0, :2], initial_slots=numbers[0, :2])
    places |= dict(snapshot_counts=numbers[:, :2].T, snapshot_slots=numbers[:, :2].T)
    yield "linear prefill", steps.as_step(half.linear_attention(1, 64, (1, 2), (128, 64), **mamba)).with_(**places)
    yield "causal_conv prefill", steps.as_step(half.causal_conv((1, 64, 512), state=True)).with_(**places)
    step = steps.as_step(half.attention(1, (64, 600), (8, 2), (128, 128), sinks=True))
    step = step.with_(cu_seqlens=numbers[0, :3], lengths=numbers[0, :2], pages=numbers.view(2, 32))
    yield "attention_step, mixed", step
    drafts = steps.as_step(half.causal_conv((2, 4, 512), state=True)).with_(slots=numbers[0, :2])
    yield "causal_conv_step on slots", drafts.with_(initial_slots=numbers[0, :2].long())
    yield "causal_conv_step on drafts", drafts.with_(token_slots=numbers[0, :8].view(2, 4))
    yield "attention_step, 8 bits", step.with_(**{x: step[x].to(torch.float8_e4m3fn) for x in ("k_cache", "v_cache")})
    if chip == "sm_90":
        hopper = dict(backend="hopper", bounds=[0, 1, 4096])
        yield "around Hopper's attention", half.attention(1, (4096, 4096), (2, 1), sinks=True, **hopper)
        for gate in ("head", "channel"):
            case = half.delta_rule(1, 4096, (1, 3), (128, 128), gate=gate, formula="softplus", **hopper)
            yield f"around Hopper's delta rule, {gate}", case
        yield "around Hopper's Mamba-2", half.linear_attention(1, 4096, (1, 2), (128, 64), **mamba, **hopper)
    for size in (16, 32, 64, 96, 128, 160, 192, 256, 384, 512) if everything else (128, 160, 256, 512):
        yield f"attention {size}", half.attention(1, (64, 64), (2, 2), (size, size))
    if everything:
        for make in (half, Maker(torch.float16), full):
            for size in (16, 32, 64, 128, 256):
                yield f"attention {size} {make.dtype}", make.attention(1, (64, 64), (2, 2), (size, size), **options)
                for gate in (None, "head", "channel"):
                    yield (
                        f"delta rule {gate} {size} {make.dtype}",
                        make.delta_rule(1, 64, (1, 2), (size, size), gate=gate),
                    )


def compile_case(job):
    chip, name, case = job
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqmix.*miscompiles")
        binaries = offline.binaries(chip, case)
    shared, limit = max(binary.metadata.shared for binary in binaries), offline.CHIPS[chip][1].shared_bytes
    verdict = "" if shared <= limit else " TOO MANY"
    print(f"{chip:7} {name:36} {len(binaries):2} kernels, {shared:6} of {limit} bytes{verdict}", flush=True)
    return shared <= limit


def main(arguments):
    chips = [name for name in arguments if name != "--all"] or offline.CHIPS
    print(f"Triton {triton.__version__}")
    torch.set_num_threads(1)
    jobs = [(chip, *named) for chip in chips for named in cases(chip, "--all" in arguments)]
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(compile_case, jobs))
    print(f"{passed} passed, {len(jobs) - passed} failed")
    return int(passed < len(jobs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
