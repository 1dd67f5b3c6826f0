"""`select_keys` in PyTorch, a band of queries at a time, so that memory is linear in the length."""

import torch
from torch import Tensor

from seqmix.ops.select import reference
from seqmix.ops.select.problem import Problem
from seqmix.picks import listing, spans
from seqmix.runtime import sequences
from seqmix.runtime.precision import wide, without_autocast

_BAND_ELEMENTS = 2**22  # of the heads' products


def unsupported(p: Problem) -> str | None:
    return None


@without_autocast
def step(p: Problem, out: Tensor) -> None:
    layout, choice, dtype = p.layout, p.choice, wide(p.q)
    found = spans.spans_of(layout, p.q.device)
    is_valid = (found.is_valid & spans.have_pages(layout, found))[..., None]
    if choice.within is not None:
        is_valid = is_valid & ~listing.out_of_range(choice.within, found.keys, p.pool * choice.within_size).any(3)
    out.fill_(-1)
    sees = found.visible > 0
    for outer, origin in torch.stack([found.outer, found.origin], 2)[sees].unique(dim=0).tolist():
        batch, token = (sees & (found.outer == outer) & (found.origin == origin)).nonzero(as_tuple=True)
        position = origin + torch.arange(int(found.visible[batch, token].max()), device=out.device)
        k = spans.gathered(p.k, spans.rows_of(layout, position.new_tensor(outer), position), 0).to(dtype)
        size = max(_BAND_ELEMENTS // (len(k) * p.q.shape[2]), 1)
        for band in zip(batch.split(size), token.split(size)):
            visible, weights = found.visible[band], None if p.weights is None else p.weights[band].to(dtype)
            own = p.q[band].to(dtype), k[: int(visible.max())], weights, visible
            out[band] = reference.choose(
                reference.scores(*own, groups=p.groups, relu=p.relu, pool=p.pool), -(-visible // p.pool),
                count=choice.count, first=choice.first, last=choice.last,
                within=None if choice.within is None else (choice.within[band], choice.within_size),
            )  # fmt: skip
    out.masked_fill_(~(is_valid | found.is_padding[..., None])[..., None], sequences.INVALID)
