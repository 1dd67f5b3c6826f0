"""Plain dense attention on the CPU, through the fused kernel behind `scaled_dot_product_attention`.

It is called directly because the public function does not return the log-sum-exp.
"""

from torch import Tensor

from seqmix.ops.attention.masks import UNLIMITED
from seqmix.ops.attention.problem import Problem
from seqmix.runtime import private


def serves(p: Problem) -> bool:
    extras = p.scores.sinks, p.mask.key_ranges, p.mask.key_mask, p.mask.blocks, p.dropout.seed, p.cu_seqlens
    # PyTorch aligns a causal mask with the first key, so only a square one is the same as ours.
    masked_alike = p.window.left == UNLIMITED and (
        p.window.right == UNLIMITED or (p.window.right == 0 and p.q.shape[1] == p.k.shape[1])
    )
    shaped = p.q.shape[3] == p.v.shape[3] and p.q.numel() > 0 and p.k.numel() > 0
    plain = all(x is None for x in extras) and not p.scores.terms and p.score_scale > 0 and not p.deterministic
    return p.q.is_cpu and plain and masked_alike and shaped


def forward(p: Problem) -> list[Tensor]:
    out, lse = private.cpu_attention(*_heads_first(p.q, p.k, p.v), 0.0, p.window.right == 0, scale=p.score_scale)
    return [out.transpose(1, 2).contiguous(), lse.contiguous()]


def backward(p: Problem, out: Tensor, lse: Tensor, d_out: Tensor) -> dict[str, Tensor]:
    grads = private.cpu_attention_backward(
        *_heads_first(d_out, p.q, p.k, p.v, out), lse.contiguous(), 0.0, p.window.right == 0, scale=p.score_scale
    )
    return {name: grad.transpose(1, 2).contiguous() for name, grad in zip("qkv", grads)}


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [(x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2) for x in tensors]
