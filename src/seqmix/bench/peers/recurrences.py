"""The peers' delta rules, linear attention and scans."""

import importlib
from typing import Any

import torch
from torch import Tensor

from seqmix.bench.peers.peer import Function
from seqmix.verify.cases import Case


def _gate_rank(case: Case) -> int:
    return case["log_decay"].dim() if "log_decay" in case.arguments else 0


def _delta_function(function: Any, case: Case, **options: Any) -> Function:
    """`function` has fla's signature."""
    if case.arguments.get("lower_bound") is not None:
        options |= {"lower_bound": case["lower_bound"], "safe_gate": True}

    def run(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None = None, **formula: Tensor
    ) -> Tensor:
        gate: dict[str, Any] = {} if log_decay is None else {"g": log_decay}
        if formula:
            gate |= {"use_gate_in_kernel": True, "A_log": formula["A_log"], "dt_bias": formula["dt_bias"].flatten()}
        return function(q, k, v, **gate, beta=beta, use_qk_l2norm_in_kernel=True, **options)[0]

    return run


def fla(case: Case) -> Function | None:
    name = {0: "chunk_delta_rule", 3: "chunk_gated_delta_rule", 4: "chunk_kda"}[_gate_rank(case)]
    return _delta_function(getattr(importlib.import_module("fla.ops"), name), case, cu_seqlens=case["cu_seqlens"])


def fla_linear(case: Case) -> Function | None:
    if case.floats.keys() != {"q", "k", "v", "log_decay"}:
        return None
    function = getattr(importlib.import_module("fla.ops"), "chunk_gla" if _gate_rank(case) == 4 else "chunk_simple_gla")
    return lambda q, k, v, log_decay: function(q, k, v, log_decay)[0]


def _is_usual_gdn(case: Case) -> bool:
    return _gate_rank(case) == 3 and case["q"].shape[3] == case["v"].shape[3] == 128


def flash_qla(case: Case) -> Function | None:
    if not _is_usual_gdn(case):
        return None
    return _delta_function(
        importlib.import_module("flash_qla").chunk_gated_delta_rule, case, cu_seqlens=case["cu_seqlens"]
    )


def flashinfer(case: Case) -> Function | None:
    """It takes decays and not their logarithms. They are found outside its time."""
    if not _is_usual_gdn(case):
        return None
    (batch, length), bounds = case["q"].shape[:2], case["cu_seqlens"]
    bounds = torch.arange(batch + 1, device=case["q"].device) * length if bounds is None else bounds.long()
    tensors = [
        x.flatten(0, 1) for x in (case["q"], case["k"], case["v"], case["log_decay"].exp(), case["beta"].float())
    ]
    options = {"cu_seqlens": bounds, "max_seqlen": int(bounds.diff().max()), "use_qk_l2norm_in_kernel": True}
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    return lambda **_: function(*tensors, **options, backend="flashinfer").view(case["v"].shape)


def flashinfer_step(step: Case) -> Function | None:
    if step["q"].shape[1] > 1 or "pending" in step.arguments or not _is_usual_gdn(step):
        return None
    function = importlib.import_module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose
    tensors = step["q"], step["k"], step["v"], None, step["A_log"], step["log_decay"], step["dt_bias"], step["beta"]
    slots = torch.arange(len(step["q"]), dtype=torch.int32, device=step["q"].device)
    return lambda: function(
        *tensors, initial_state=step["state"].mT, initial_state_indices=slots, backend="flashinfer"
    )[0]


def mamba_ssm(case: Case) -> Function | None:
    if "A" not in case.arguments:
        return None
    function = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    chunk = 128 if case["q"].shape[2] > 1 else 256  # as Nemotron-H and Granite 4 set it
    return lambda q, k, v, beta, A, **more: function(v, beta, A, k, q, chunk, **more, dt_softplus=True)


def mamba_ssm_selective(case: Case) -> Function | None:
    """It has time last, and would copy any other layout."""
    if case["x"].stride(1) != 1:
        return None
    function = importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
    return lambda x, dt, A, B, C, D, z, dt_bias: function(x.mT, dt.mT, A, B.mT, C.mT, D, z.mT, dt_bias, True).mT


def transformers(case: Case) -> Function | None:
    plain = case.floats.keys() == {"q", "k", "v", "beta", "log_decay"}
    if not plain or case["cu_seqlens"] is not None or case["q"].shape != case["v"].shape:
        return None
    qwen = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    kimi = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    function = qwen.torch_chunk_gated_delta_rule if _gate_rank(case) == 3 else kimi.chunk_kimi_delta_attention
    return _delta_function(function, case, initial_state=None, output_final_state=False)


def accelerated_scan(case: Case) -> Function | None:
    """Its backward reads past the end of its tensors, unless the length is a multiple of its block."""
    if case["dim"] != 2 or case["log_gates"] or case["inputs"].shape[2] % 2048:
        return None
    scan = importlib.import_module("accelerated_scan.scalar").scan
    return lambda gates, inputs: scan(gates, inputs)
