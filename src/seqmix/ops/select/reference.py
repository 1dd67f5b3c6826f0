"""The definition of `select_keys`, with the whole score matrix, in the dtype of its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def scores(
    q: Tensor, k: Tensor, weights: Tensor | None, visible: Tensor, *, groups: int = 1, relu: bool = True, pool: int = 1
) -> Tensor:
    """[queries, groups, candidates] for one sequence, whose query t sees `visible[t]` keys. The others score -inf."""
    products = torch.einsum("thd,sd->ths", q, k)
    terms = products.relu() if relu else products
    terms = terms if weights is None else terms * weights[..., None]
    by_key = terms.unflatten(1, (groups, -1)).sum(2)
    by_key = by_key.masked_fill(torch.arange(len(k), device=q.device) >= visible[:, None, None], -torch.inf)
    padded = F.pad(by_key, (0, -len(k) % pool), value=-torch.inf)
    return padded.view(len(q), groups, -(-len(k) // pool), pool).amax(3)


def choose(
    scores: Tensor, candidates: Tensor, *, count: int, first: int = 0, last: int = 0,
    within: tuple[Tensor, int] | None = None,
) -> Tensor:  # fmt: skip
    """[queries, groups, count] from `scores`. Query t sees `candidates[t]` of them."""
    number = torch.arange(scores.shape[2], device=scores.device)
    is_seen = (number < candidates[:, None, None]).expand_as(scores)
    is_forced = is_seen & ((number < first) | (number >= candidates[:, None, None] - last))
    is_allowed = is_seen
    if within is not None:
        picks, size = within
        runs = torch.zeros(*picks.shape[:2], len(number) // size + 2, dtype=torch.bool, device=scores.device)
        runs.scatter_(2, picks.long().clamp(-1, runs.shape[2] - 2) % runs.shape[2], True)
        is_allowed = is_forced | (is_seen & runs[..., number // size])
    order = scores.sort(dim=2, descending=True, stable=True).indices
    classes = (is_forced.int() + is_allowed.int()).gather(2, order).sort(dim=2, descending=True, stable=True)
    winners = order.gather(2, classes.indices).masked_fill(classes.values == 0, len(number))[..., :count]
    winners = winners.sort(2).values
    return F.pad(winners.masked_fill(winners == len(number), -1), (0, count - winners.shape[2]), value=-1).int()
