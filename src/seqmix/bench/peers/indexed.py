"""The peers' indexed attention, on one sequence. They take each query's number of picks, found outside their time."""

import importlib
from typing import Any

import torch
from torch import Tensor

from seqmix.bench.peers.peer import Function
from seqmix.verify.cases import Case


def _picks(case: Case) -> tuple[Tensor, Tensor]:
    """[time, groups, count], and how many of them are keys."""
    return case["indices"][0], (case["indices"][0] >= 0).sum(2).int()


def _is_on_a_latent(case: Case) -> bool:
    return case["block"] == 1 and case["k"].shape[2] == 1 and case["v"].shape[3] == 512


def flash_mla(case: Case) -> Function | None:
    if not _is_on_a_latent(case):
        return None
    function, (picks, counts) = importlib.import_module("flash_mla").flash_mla_sparse_fwd, _picks(case)
    options = {"sm_scale": case["q"].shape[3] ** -0.5, "topk_length": counts[:, 0], "use_legacy": True}
    return lambda q, k, v, sinks=None: function(q[0], k[0], picks, attn_sink=sinks, **options)[0][None]


def cudnn_latent(case: Case) -> Function | None:
    if not _is_on_a_latent(case):
        return None
    module, (picks, counts) = importlib.import_module("cudnn.deepseek_sparse_attention"), _picks(case)
    picks, options = picks[:, 0], {"topk_length": counts[:, 0], "softmax_scale": case["q"].shape[3] ** -0.5}
    no_sinks = torch.full(case["q"].shape[2:3], -1e30, device=picks.device)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, q: Tensor, latent: Tensor, sinks: Tensor | None) -> Tensor:
            found = module.sparse_attention_forward_wrapper(q, latent, picks, attn_sink=sinks, **options)
            ctx.save_for_backward(q, latent, found["out"], found["lse"], no_sinks if sinks is None else sinks)
            return found["out"]

        @staticmethod
        def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
            q, latent, out, lse, sinks = ctx.saved_tensors
            found = module.sparse_attention_backward_wrapper(q, latent, out, d_out[0], lse, sinks, picks, **options)
            return found["dq"], found["dkv"], found["d_sink"] if ctx.needs_input_grad[2] else None

    return lambda q, k, v, sinks=None: Attention.apply(q.squeeze(0), k.squeeze((0, 2)), sinks)[None]


def cudnn_blocks(case: Case) -> Function | None:
    _, length, _, size = case["q"].shape
    if case["block"] < 16:
        return None
    function = importlib.import_module("cudnn.native_sparse_attention.selection.api").selection_attention_wrapper
    (picks, counts), bounds = _picks(case), case["indices"].new_tensor([0, length])
    places = picks.clamp(min=0), counts, bounds, bounds
    options = {"block_size": case["block"], "scale_softmax": size**-0.5, "max_s_q": length, "max_s_k": length}
    return lambda q, k, v: function(q[0], k[0], v[0], *places, **options, is_causal=True)["o_tensor"][None]


def cudnn_select(case: Case) -> Function | None:
    """Its picks are in no order."""
    if "pool" in case.arguments:
        return None
    module = importlib.import_module("cudnn.deepseek_sparse_attention")
    visible = torch.arange(case["q"].shape[1], dtype=torch.int32, device=case["q"].device) + 1

    def run(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        scores = module.indexer_forward_wrapper(q, k[:, :, None], weights, ratio=1)["scores"][0]
        return module.indexer_top_k_wrapper(scores, visible, case["count"], return_val=False)["indices"][None, :, None]

    return run
