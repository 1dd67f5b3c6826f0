"""The definition of the dropout mask: a function of the seed, sequence, head, query and key alone.

Every back end computes the same 32-bit words, so none stores a mask and tile sizes do not matter. A head's two keys
come from the seed through a full avalanche mixer. A pair's word then costs five integer instructions, a fraction of
Philox, and no two pairs share a word's bits, so any register layout can compute it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.runtime import checks
from seqmix.runtime.plans.symbols import arithmetic

MIX = (0x85EBCA6B, 0xC2B2AE35)  # the multipliers of MurmurHash3's finaliser
QUERY_STEP, KEY_STEP = 0x9E3779B1, 0x7FEB352D
_WORD = 0xFFFFFFFF


class Stream(NamedTuple):
    """Stands for a probability of dropout, where callers whose generators agree need masks that do not."""

    probability: float
    number: int


@dataclass(kw_only=True, eq=False)
class Dropout:
    seed: Tensor | None = None  # two 32-bit words, as int64. None if nothing is dropped.
    probability: float = 0.0

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.probability)

    @property
    def threshold(self) -> int:
        return threshold(self.probability if self.seed is not None else 0.0)


NO_DROPOUT = Dropout(seed=None, probability=0.0)


def checked_dropout(dropout: float) -> float:
    if not 0 <= checks.check_number("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return float(dropout)


def new_seed(device: torch.device, stream: int) -> Tensor:
    seed = torch.randint(2**32, (2,), device=device)
    return seed ^ (stream * QUERY_STEP & _WORD) if stream else seed


@arithmetic
def threshold(probability: float) -> int:
    """A pair is kept when its word, read as a signed number, is at least this."""
    return min(round(probability * 2**32), _WORD) - 2**31


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * MIX[0] & _WORD
    x = (x ^ x >> 13) * MIX[1] & _WORD
    return x ^ x >> 16


def kept(seed: Tensor, stream: Tensor, query: Tensor, key: Tensor, probability: float) -> Tensor:
    """Which pairs are kept. `stream` is sequence * heads + head. All are int64, and broadcast."""
    first = _mix(seed[0] ^ _mix(stream + 1 & _WORD))
    second = _mix(seed[1] ^ first)
    row, column = first + query * QUERY_STEP & _WORD, second + key * KEY_STEP & _WORD
    x = (row ^ column) * MIX[0]
    x = ((x ^ x >> 32) & _WORD ^ second) * MIX[1] + row & _WORD
    return (x ^ 2**31) - 2**31 >= threshold(probability)
