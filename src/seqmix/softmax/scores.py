"""The group of arguments that turn a product q . k into a score.

It has their checks, their formula in PyTorch with its derivative, and their CUDA fields. triton/scores.py has the same
formula in Triton, and hopper/include/score_terms.cuh in CUDA.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from seqmix.runtime import checks
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.plan import Arguments
from seqmix.runtime.precision import wide

CUDA_SCORES = Struct(
    "ScoreOptions",
    cap_scale="float",  # a score in base 2 is to_base_2 (q . k), or with a softcap to_base_2 tanh(cap_scale (q . k))
    to_base_2="float",
)


@dataclass(frozen=True)
class Terms:
    """Which terms a score has beside its scale: what kernels are compiled for."""

    softcap: bool = False
    alibi: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        """Triton makes function names of this."""
        return "_".join(name for name, present in vars(self).items() if present)

    def macros(self) -> dict[str, bool]:
        return {name.upper(): present for name, present in vars(self).items()}


@dataclass(kw_only=True, eq=False)
class Scores:
    scale: float | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [1 or sequences, heads]
    sinks: Tensor | None = None

    def check(self, q: Tensor, sequences: int) -> None:
        """Check the caller's values, and bring them to the forms that back ends take."""
        if self.alibi_slopes is not None:
            heads, meaning = q.shape[2], "[heads] or [sequences, heads]"
            checks.check_optional("alibi_slopes", self.alibi_slopes, q.device, meaning, (heads,), (sequences, heads))
            self.alibi_slopes = self.alibi_slopes.reshape(-1, heads)
        if self.sinks is not None:
            checks.check_optional("sinks", self.sinks, q.device, "[heads]", (q.shape[2],))
        if self.softcap is not None:
            softcap = checks.check_number("softcap", self.softcap, q)
            if softcap != 0 and (softcap < 0 or (softcap < checks.SMALLEST and q.dtype != torch.float64)):
                raise ValueError(f"softcap must be at least {checks.SMALLEST}, or 0 or None for no cap, got {softcap}")
            self.softcap = softcap if softcap else None
        if self.scale is not None:
            self.scale = checks.check_number("scale", self.scale, q)

    @property
    def terms(self) -> Terms:
        return Terms(softcap=self.softcap is not None, alibi=self.alibi_slopes is not None)

    def scale_for(self, q: Tensor) -> float:
        return q.shape[3] ** -0.5 if self.scale is None else self.scale

    def of_sequences(self, numbers: Any) -> "Scores":
        """For the sequences that `numbers` indexes."""
        slopes = self.alibi_slopes
        return self if slopes is None or slopes.shape[0] == 1 else replace(self, alibi_slopes=slopes[numbers])

    def evaluate(self, scaled: Tensor, ahead: Tensor) -> tuple[Tensor, Callable[[], Tensor | float]]:
        """The scores [batch, heads, queries, keys], and a function that gives their derivative by `scaled`.

        `scaled` is the products times the scale, and `ahead` says how far each key lies after its query.
        """
        scores, capped = scaled, None
        if self.softcap:
            capped = (scaled / self.softcap).tanh()
            scores = capped * self.softcap
        if self.alibi_slopes is not None:
            scores = scores - (self.alibi_slopes.to(wide(scores))[..., None, None] * ahead.abs()).to(scores.dtype)
        return scores, lambda: 1.0 if capped is None else 1 - capped.square()

    def cuda_refusal(self, q: Tensor) -> str | None:
        """Why the CUDA form cannot serve."""
        if self.alibi_slopes is not None:
            return "it has no ALiBi"
        if not (1e-15 < self.scale_for(q) < 1e15 and (self.softcap is None or 1e-15 < self.softcap < 1e15)):
            return f"it needs a scale and a softcap from 1e-15 to 1e15, got {self.scale_for(q)} and {self.softcap}"
        return None

    def cuda_arguments(self, q: Tensor) -> Arguments:
        """The values of CUDA_SCORES."""
        cap = self.scale_for(q) if self.softcap is None else self.softcap
        return {"cap_scale": self.scale_for(q) / cap, "to_base_2": cap / math.log(2)}
