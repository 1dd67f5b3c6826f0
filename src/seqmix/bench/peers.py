"""Other libraries' versions of the workloads. A peer that is not installed, or lacks a feature, is left out."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqmix.compat.startup.seqmix_finder import active_finder
from seqmix.verify.cases import Case

# Takes a case's floating-point tensors by name, and returns the output. A step's takes nothing.
Function = Callable[..., Tensor]


def _sdpa(*backends: SDPBackend) -> Callable[[Case], Function | None]:
    def adapt(case: Case) -> Function | None:
        options = case.arguments
        if any(options.get(name) is not None for name in ("cu_seqlens", "window", "block_mask")):
            return None

        def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(list(backends)):
                return F.scaled_dot_product_attention(
                    q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout_p=options.get("dropout", 0.0),
                    is_causal=options["causal"], enable_gqa=q.shape[2] != k.shape[2],
                ).transpose(1, 2)  # fmt: skip

        return run

    return adapt


def _flash_attn(case: Case) -> Function | None:
    options, bounds = case.arguments, case["cu_seqlens"]
    if "block_mask" in options:
        return None
    module = importlib.import_module("flash_attn")
    window = (options.get("window", 0) - 1, -1)
    shared = {"dropout_p": options.get("dropout", 0.0), "causal": options["causal"], "window_size": window}
    if bounds is None:
        return lambda q, k, v: module.flash_attn_func(q, k, v, **shared)
    longest = int(bounds.diff().max())
    return lambda q, k, v: module.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, longest, longest, **shared)[
        None
    ]


def _flash_attention_4(case: Case) -> Function | None:
    options, bounds = case.arguments, case["cu_seqlens"]
    if "block_mask" in options or options.get("dropout"):
        return None
    module = importlib.import_module("flash_attn.cute.interface")
    shared = {"causal": options["causal"]} | (
        {"window_size": (options["window"] - 1, 0)} if "window" in options else {}
    )
    if bounds is None:
        return lambda q, k, v: _first(module.flash_attn_func(q, k, v, **shared))
    longest = int(bounds.diff().max())
    shared |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lambda q, k, v: _first(module.flash_attn_varlen_func(*(x.squeeze(0) for x in (q, k, v)), **shared))[None]


def _flash_attention_4_step(step: Case) -> Function | None:
    if "pages" not in step.arguments or step["cu_seqlens"] is not None or step["k_cache"].dtype != step["q"].dtype:
        return None
    function = importlib.import_module("flash_attn.cute.interface").flash_attn_varlen_func
    options = {"seqused_k": step["lengths"], "page_table": step["pages"], "causal": True}
    return lambda: _first(function(step["q"], step["k_cache"], step["v_cache"], **options))


def _first(results: Any) -> Tensor:
    return results[0] if isinstance(results, tuple) else results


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


def _fla(case: Case) -> Function | None:
    name = {0: "chunk_delta_rule", 3: "chunk_gated_delta_rule", 4: "chunk_kda"}[_gate_rank(case)]
    return _delta_function(getattr(importlib.import_module("fla.ops"), name), case, cu_seqlens=case["cu_seqlens"])


def _fla_linear(case: Case) -> Function | None:
    if case.floats.keys() != {"q", "k", "v", "log_decay"}:
        return None
    function = getattr(importlib.import_module("fla.ops"), "chunk_gla" if _gate_rank(case) == 4 else "chunk_simple_gla")
    return lambda q, k, v, log_decay: function(q, k, v, log_decay)[0]


def _is_usual_gdn(case: Case) -> bool:
    return _gate_rank(case) == 3 and case["q"].shape[3] == case["v"].shape[3] == 128


def _flash_qla(case: Case) -> Function | None:
    if not _is_usual_gdn(case):
        return None
    return _delta_function(
        importlib.import_module("flash_qla").chunk_gated_delta_rule, case, cu_seqlens=case["cu_seqlens"]
    )


def _flashinfer(case: Case) -> Function | None:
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


def _flashinfer_step(step: Case) -> Function | None:
    if step["q"].shape[1] > 1 or "pending" in step.arguments:
        return None
    function = importlib.import_module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose
    tensors = step["q"], step["k"], step["v"], None, step["A_log"], step["log_decay"], step["dt_bias"], step["beta"]
    slots = torch.arange(len(step["q"]), dtype=torch.int32, device=step["q"].device)
    return lambda: function(
        *tensors, initial_state=step["state"].mT, initial_state_indices=slots, backend="flashinfer"
    )[0]


def _mamba_ssm(case: Case) -> Function | None:
    if "A" not in case.arguments:
        return None
    function = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    chunk = 128 if case["q"].shape[2] > 1 else 256  # as Nemotron-H and Granite 4 set it
    return lambda q, k, v, beta, A, **more: function(v, beta, A, k, q, chunk, **more, dt_softplus=True)


def _transformers(case: Case) -> Function | None:
    plain = case.floats.keys() == {"q", "k", "v", "beta", "log_decay"}
    if not plain or case["cu_seqlens"] is not None or case["q"].shape != case["v"].shape:
        return None
    qwen = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    kimi = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    function = qwen.torch_chunk_gated_delta_rule if _gate_rank(case) == 3 else kimi.chunk_kimi_delta_attention
    return _delta_function(function, case, initial_state=None, output_final_state=False)


def _accelerated_scan(case: Case) -> Function | None:
    if case["dim"] != 2 or case["log_gates"]:
        return None
    scan = importlib.import_module("accelerated_scan.scalar").scan
    return lambda gates, inputs: scan(gates, inputs)


class Peer(NamedTuple):
    operator: str
    name: str
    module: str  # by which it is found
    adapt: Callable[[Case], Function | None]  # which returns None if the peer lacks a feature
    device: str = "cuda"
    has_backward: bool = True


PEERS = (
    Peer("attention", "cuDNN", "torch", _sdpa(SDPBackend.CUDNN_ATTENTION)),
    Peer("attention", "FlashAttention-2", "torch", _sdpa(SDPBackend.FLASH_ATTENTION)),
    Peer("attention", "flash-attn", "flash_attn.flash_attn_interface", _flash_attn),
    Peer("attention", "FlashAttention-4", "flash_attn.cute", _flash_attention_4),
    Peer("attention", "PyTorch", "torch", _sdpa(SDPBackend.FLASH_ATTENTION, SDPBackend.MATH), "cpu"),
    Peer("attention_step", "FlashAttention-4", "flash_attn.cute", _flash_attention_4_step),
    Peer("delta_rule", "fla", "fla", _fla),
    Peer("delta_rule", "FlashQLA", "flash_qla", _flash_qla),
    Peer("delta_rule", "FlashInfer", "flashinfer", _flashinfer, has_backward=False),
    Peer("delta_rule", "transformers", "transformers", _transformers, "cpu"),
    Peer("delta_rule_step", "FlashInfer", "flashinfer", _flashinfer_step),
    Peer("linear_attention", "mamba-ssm", "mamba_ssm", _mamba_ssm),
    Peer("linear_attention", "fla", "fla", _fla_linear),
    Peer("scan", "accelerated-scan", "accelerated_scan", _accelerated_scan),
)


def installed(case: Case, device: torch.device) -> list[Peer]:
    """Those that may serve a case."""
    if case.arguments.keys() & {"key_ranges", "deterministic"}:  # these are compared with seqmix's plain calls
        return []
    return [x for x in PEERS if (x.operator, x.device) == (case.operator, device.type) and _is_installed(x.module)]


def _is_installed(module: str) -> bool:
    if active_finder() is not None:  # seqmix would answer under the peers' names
        return module == "torch"
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of its parent
        return False
