"""Other libraries' versions of the workloads. A peer that is not installed, or lacks a feature, is left out."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqmix.verify.cases import Case

# Takes a case's floating-point tensors by name, and returns the output.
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


def _delta_function(functions: dict[int, Any], **options: Any) -> Function:
    """`functions` maps the log decay's rank to a function with fla's signature."""

    def run(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor | None = None) -> Tensor:
        gate = {} if log_decay is None else {"g": log_decay}
        function = functions[0 if log_decay is None else log_decay.dim()]
        return function(q, k, v, **gate, beta=beta, use_qk_l2norm_in_kernel=True, **options)[0]

    return run


def _fla(case: Case) -> Function | None:
    ops = importlib.import_module("fla.ops")
    functions = {0: ops.chunk_delta_rule, 3: ops.chunk_gated_delta_rule, 4: ops.chunk_kda}
    return _delta_function(functions, cu_seqlens=case["cu_seqlens"])


def _transformers(case: Case) -> Function | None:
    if "log_decay" not in case.arguments or case["cu_seqlens"] is not None or case["q"].shape != case["v"].shape:
        return None
    qwen = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    kimi = importlib.import_module("transformers.models.kimi_linear.modeling_kimi_linear")
    functions = {3: qwen.torch_chunk_gated_delta_rule, 4: kimi.chunk_kimi_delta_attention}
    return _delta_function(functions, initial_state=None, output_final_state=False)


def _accelerated_scan(case: Case) -> Function | None:
    if case["dim"] != 2 or case["log_gates"]:
        return None
    scan = importlib.import_module("accelerated_scan.scalar").scan
    return lambda gates, inputs: scan(gates, inputs)


# (operator, device type, name, package, adapter)
_PEERS = (
    ("attention", "cuda", "cuDNN", "torch", _sdpa(SDPBackend.CUDNN_ATTENTION)),
    ("attention", "cuda", "FlashAttention-2", "torch", _sdpa(SDPBackend.FLASH_ATTENTION)),
    ("attention", "cuda", "flash-attn", "flash_attn", _flash_attn),
    ("attention", "cpu", "PyTorch", "torch", _sdpa(SDPBackend.FLASH_ATTENTION, SDPBackend.MATH)),
    ("delta_rule", "cuda", "fla", "fla", _fla),
    ("delta_rule", "cpu", "transformers", "transformers", _transformers),
    ("scan", "cuda", "accelerated-scan", "accelerated_scan", _accelerated_scan),
)


def installed(case: Case, device: torch.device) -> dict[str, Callable[[Case], Function | None]]:
    """The adapters of the peers that may serve a case. An adapter returns None if its peer lacks a feature."""
    return {
        name: adapt
        for operator, device_type, name, package, adapt in _PEERS
        if (operator, device_type) == (case.operator, device.type) and importlib.util.find_spec(package) is not None
    }
