"""The peers' dense attention."""

import importlib
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqmix.bench.peers.peer import Function
from seqmix.verify.cases import Case


def sdpa(*backends: SDPBackend) -> Callable[[Case], Function | None]:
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


def flash_attn(case: Case) -> Function | None:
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


def flash_attention_4(case: Case) -> Function | None:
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


def flash_attention_4_step(step: Case) -> Function | None:
    if "pages" not in step.arguments or step["cu_seqlens"] is not None or step["k_cache"].dtype != step["q"].dtype:
        return None
    function = importlib.import_module("flash_attn.cute.interface").flash_attn_varlen_func
    options = {"seqused_k": step["lengths"], "page_table": step["pages"], "causal": True}
    return lambda: _first(function(step["q"], step["k_cache"], step["v_cache"], **options))


def flash_mla_step(step: Case) -> Function | None:
    q, cache = step["q"], step["k_cache"]
    if "pages" not in step.arguments or cache.shape[1:] != (64, 1, 576) or cache.dtype != q.dtype:
        return None
    module = importlib.import_module("flash_mla")
    schedule = module.get_mla_metadata()[0]  # which the first call fills, as an engine's does once for all layers
    arguments = q, cache, step["pages"], step["lengths"], step["v_cache"].shape[3], schedule
    return lambda: module.flash_mla_with_kvcache(*arguments, causal=q.shape[1] > 1, use_legacy=True)[0]


def _first(results: Any) -> Tensor:
    return results[0] if isinstance(results, tuple) else results
