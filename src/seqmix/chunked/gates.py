"""The groups of arguments that say how strongly a token writes to the state, and how the state decays.

Each group has its checks, its formula in PyTorch, and that formula's derivative. The definitions and the eager back end
call these. shared_triton/gates.py has the same formulas in Triton, and KDA's channel_gates.cuh those of `Gate` in CUDA.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.runtime import checks
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.plan import Arguments

# Reshapes a parameter [heads] or [heads, K] so that it broadcasts against the tokens' values.
PerHead = Callable[[Tensor], Tensor]

CUDA_FORMULAS = "given", "softplus", "bounded"  # in the order of the enumeration `Formula`
CUDA_GATE = Struct(
    "GateOptions",
    formula="enum Formula",
    is_wide="int",  # the gates are in float32, and else in bfloat16
    lower_bound="float",
)


class GateKind(NamedTuple):
    """What kernels are compiled for. Their configurations have fields of these names."""

    gate: str  # "none", "head" or "channel"
    formula: str  # of the log decay: one of CUDA_FORMULAS, "constant", or Mamba's "dt" or "softplus_dt"


@dataclass(kw_only=True, eq=False)
class Update:
    """Beta, the strength with which a token writes."""

    beta: Tensor | None = None  # None stands for 1
    beta_scale: float | None = None  # if given, `beta` holds logits

    @staticmethod
    def checked(beta: Tensor, beta_logits: bool, beta_scale: float) -> "Update":
        if not beta_logits and beta_scale != 1:
            raise ValueError(f"beta_scale applies to logits and needs beta_logits=True, got beta_scale={beta_scale}")
        return Update(beta=beta, beta_scale=checks.check_number("beta_scale", beta_scale) if beta_logits else None)

    def evaluate(self, given: Tensor) -> Tensor:
        return given if self.beta_scale is None else self.beta_scale * given.sigmoid()

    def gradient(self, given: Tensor, beta: Tensor, d_beta: Tensor) -> Tensor:
        return d_beta if self.beta_scale is None else d_beta * beta * (-given).sigmoid()


@dataclass(kw_only=True, eq=False)
class Gate:
    """The log decay: as it is given, or with `A_log` from raw gates."""

    log_decay: Tensor | None = None  # [heads], [batch, time, heads] or [batch, time, heads, K]
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None

    def check(self) -> None:
        """Check the formula's arguments against `log_decay`, and make its numbers Python's floats."""
        raw = self.log_decay
        if self.A_log is None:
            if self.dt_bias is not None or self.lower_bound is not None:
                name = "lower_bound" if self.dt_bias is None else "dt_bias"
                raise ValueError(f"{name} is part of the gate formula and needs A_log, got A_log=None")
            return
        if raw is None:
            raise ValueError("A_log needs the raw gates in log_decay, got log_decay=None")
        heads = raw.shape[2]
        checks.check_optional("A_log", self.A_log, raw.device, "[value heads]", (heads,))
        if raw.dim() == 3:
            checks.check_optional("dt_bias", self.dt_bias, raw.device, "[value heads]", (heads,))
        else:
            shapes = (heads, raw.shape[3]), (heads * raw.shape[3],)
            checks.check_optional("dt_bias", self.dt_bias, raw.device, "[value heads, K], or flat", *shapes)
        if self.lower_bound is not None:
            self.lower_bound = checks.check_number("lower_bound", self.lower_bound, raw)
            if self.lower_bound >= 0:
                raise ValueError(f"lower_bound must be negative, got {self.lower_bound}")

    @property
    def kind(self) -> GateKind:
        if self.log_decay is None:
            return GateKind("none", "given")
        if self.log_decay.dim() == 1:
            return GateKind("head", "constant")
        formula = "given" if self.A_log is None else "softplus" if self.lower_bound is None else "bounded"
        return GateKind("head" if self.log_decay.dim() == 3 else "channel", formula)

    def evaluate(self, given: Tensor, per_head: PerHead) -> Tensor:
        """The log decays, from values of `log_decay`."""
        if self.A_log is None:
            return given
        rate, raw = per_head(self.A_log).exp(), _biased(given, self.dt_bias, per_head)
        if self.lower_bound is None:
            return -rate * F.softplus(raw, threshold=50)
        return self.lower_bound * (rate * raw).sigmoid()

    def gradients(self, given: Tensor, g: Tensor, d_g: Tensor, per_head: PerHead) -> tuple[Tensor, Tensor | None]:
        """From the gradient of the log decays `g`: that of `given` and so of dt_bias, and each token's of A_log."""
        if self.A_log is None:
            return d_g, None
        rate, raw = per_head(self.A_log).exp(), _biased(given, self.dt_bias, per_head)
        d_log_g = torch.where(d_g == 0, 0, d_g * g)  # g may be -inf
        if self.lower_bound is None:
            return -rate * d_g * raw.sigmoid(), d_log_g
        d_raw = d_log_g * rate * (-rate * raw).sigmoid()
        return d_raw, torch.where(d_raw == 0, 0, d_raw * raw)

    def cuda_arguments(self, dtype: torch.dtype) -> Arguments:
        """The values of CUDA_GATE, for gates that the kernel reads in `dtype`."""
        return {
            "formula": CUDA_FORMULAS.index(self.kind.formula),
            "is_wide": dtype == torch.float32,
            "lower_bound": 0.0 if self.lower_bound is None else self.lower_bound,
        }


@dataclass(kw_only=True, eq=False)
class Discretization:
    """Mamba's time step dt, which serves as beta, and whose product with A is the log decay. It is unused without A."""

    dt: Tensor | None = None  # before its bias, softplus and limits
    A: Tensor | None = None
    dt_bias: Tensor | None = None
    dt_softplus: bool = False
    dt_min: float | None = None  # these two are given together
    dt_max: float | None = None

    @staticmethod
    def checked(
        dt: Tensor | None, A: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool, dt_limit: Sequence[float] | None
    ) -> "Discretization":
        """The caller checks the tensors' shapes."""
        if A is None:
            if dt_bias is not None or dt_softplus or dt_limit is not None:
                name = "dt_bias" if dt_bias is not None else "dt_softplus" if dt_softplus else "dt_limit"
                raise ValueError(f"{name} is part of Mamba's dt and needs A, got A=None")
            return Discretization()
        low = high = None
        if dt_limit is not None:
            if not isinstance(dt_limit, (tuple, list)) or len(dt_limit) != 2:
                raise TypeError(f"dt_limit must be a pair (min, max), got {dt_limit!r}")
            low, high = (
                float(x) if x in (-math.inf, math.inf) else checks.check_number("dt_limit", x) for x in dt_limit
            )
            if low > high or low == math.inf or high == -math.inf:
                raise ValueError(f"dt_limit must be (min, max) with room for a dt between them, got {dt_limit}")
        return Discretization(dt=dt, A=A, dt_bias=dt_bias, dt_softplus=bool(dt_softplus), dt_min=low, dt_max=high)

    @property
    def kind(self) -> GateKind:
        return GateKind("head", "softplus_dt" if self.dt_softplus else "dt")

    @property
    def limit(self) -> tuple[float, float] | None:
        return None if self.dt_min is None or self.dt_max is None else (self.dt_min, self.dt_max)

    def evaluate(self, given: Tensor, per_head: PerHead) -> Tensor:
        """dt, from its given values."""
        return mamba_dt(_biased(given, self.dt_bias, per_head), None, self.dt_softplus, self.limit)

    def slope(self, given: Tensor, dt: Tensor, per_head: PerHead) -> Tensor:
        """The derivative of `dt` by its given values, and so also by dt_bias."""
        raw = _biased(given, self.dt_bias, per_head)
        unclamped = dt == mamba_dt(raw, None, self.dt_softplus, None)
        return (raw.sigmoid() if self.dt_softplus else torch.ones_like(raw)) * unclamped


def mamba_dt(dt: Tensor, bias: Tensor | None, softplus: bool | None, limit: Sequence[float] | None) -> Tensor:
    dt = dt if bias is None else dt + bias
    dt = F.softplus(dt, threshold=50) if softplus else dt
    return dt if limit is None else dt.clamp(*limit)


def _biased(x: Tensor, bias: Tensor | None, per_head: PerHead) -> Tensor:
    return x if bias is None else x + per_head(bias)
