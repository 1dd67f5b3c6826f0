"""One rank of ring-flash-attn, under `seqmix run`."""

import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from seqmix.verify import compare


def main():
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()  # which cannot be imported beside transformers 5
    import ring_flash_attn as ring

    torch.manual_seed(0)
    rank, leaves = dist.get_rank(), [x.requires_grad_() for x in torch.randn(3, 2, 48, 2, 16).bfloat16().double()]
    d_out = torch.randn(2, 48, 2, 16).bfloat16()
    want = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves), is_causal=True).transpose(1, 2)
    wanted = want, *torch.autograd.grad(want, leaves, d_out.double())
    bounds, tokens = torch.tensor([0, 24, 48], dtype=torch.int32), torch.arange(48)
    halves, zigzag = tokens.view(2, 24)[rank], tokens.view(4, 12)[[rank, 3 - rank]].flatten()
    for function, own, packed in (
        (ring.ring_flash_attn_func, halves, False),
        (ring.zigzag_ring_flash_attn_func, zigzag, False),
        (ring.ring_flash_attn_varlen_func, halves, True),
        (ring.zigzag_ring_flash_attn_varlen_func, zigzag, True),
    ):
        inputs = [x.detach()[:, own].bfloat16().requires_grad_() for x in leaves]
        arguments = (*(x.flatten(0, 1) for x in inputs), bounds, 24) if packed else inputs
        out = function(*arguments, causal=True).view(2, 24, 2, 16)
        found = out, *torch.autograd.grad(out, inputs, d_out[:, own])
        errors = {name: compare.error(x, y[:, own]) for name, x, y in zip(("out", "d_q", "d_k", "d_v"), found, wanted)}
        assert not compare.misses(errors, torch.bfloat16), (function, errors)

    from flash_attn.utils.distributed import all_gather

    own = torch.full((1, 2), float(rank), requires_grad=True)
    (whole := all_gather(own, None)).sum().backward()
    assert (whole.tolist(), own.grad.tolist()) == ([[0, 0], [1, 1]], [[2, 2]])
