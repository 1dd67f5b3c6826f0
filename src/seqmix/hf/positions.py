"""What a call's positions and masks say about where its packed sequences begin."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HIDDEN = -1e3  # an additive mask hides a key with anything below this


def restarts(positions: Tensor, real: Tensor | None, cached: Any, masked: bool) -> Tensor:
    """[batch, time]: the real tokens, after a row's first, whose positions say that a sequence begins.

    A row's origin is its lowest position, or 0 if it goes on from `cached` tokens. Positions also fall and repeat
    without any packing: under a shuffle, a tree of drafts or interpolation, and in an image. So:

    - A fall to the origin counts, unless the row also falls elsewhere.
    - A repeat of the origin counts, as a sequence of one token, in a row that rises and repeats nothing else.
    - With no mask and no cache, where transformers cuts attention there too, every fall of a mostly rising row counts.
    """
    if real is None:
        before, follows, lowest = positions[:, :-1], torch.ones_like(positions[:, 1:], dtype=torch.bool), positions
    else:
        last_real = torch.where(real, torch.arange(real.shape[1], device=real.device), -1).cummax(1).values[:, :-1]
        before, follows = positions.gather(1, last_real.clamp(min=0)), real[:, 1:] & (last_real >= 0)
        lowest = torch.where(real, positions, positions.amax(1, keepdim=True))
    own = positions[:, 1:]
    at_origin = own == lowest.amin(1, keepdim=True) * (cached == 0)
    falls, repeats, rises = follows & (own < before), follows & (own == before), follows & (own > before)

    def anywhere(flags: Tensor) -> Tensor:
        return flags.any(1, keepdim=True)

    orderly = ~anywhere(falls & ~at_origin)
    starts = at_origin & orderly & (falls | (repeats & anywhere(rises) & ~anywhere(repeats & ~at_origin)))
    if not masked:
        mostly_rising = 2 * (own == before + 1).sum(1, keepdim=True) > own.shape[1]
        starts = starts | (falls & mostly_rising & (cached == 0))
    return F.pad(starts, (1, 0))


def from_dense_mask(mask: Tensor, length: int, cached: Any) -> tuple[Tensor, Tensor]:
    """From a mask [batch, heads, queries, keys]: which tokens are real, and which of those begin a sequence.

    A real token sees itself. It begins a sequence if no real token from it on sees an earlier key.
    """
    sees = mask[:, 0] > _HIDDEN if mask.is_floating_point() else mask[:, 0] != 0
    first_own = mask.shape[3] - length if not isinstance(cached, Tensor) and mask.shape[3] < cached + length else cached
    places = torch.arange(length, device=mask.device) + first_own
    real = sees.gather(2, places.expand(len(sees), length)[..., None])[..., 0]
    first_seen = torch.where(real, sees.to(torch.uint8).argmax(2), mask.shape[3])
    cuts = first_seen.flip(1).cummin(1).values.flip(1) >= places
    return real, cuts & real & (real.cumsum(1) > 1)
