"""Checked calls of the delta rule and of linear attention."""

from typing import Any, NamedTuple

from torch import Tensor

from seqmix.runtime import checks, sequences, slots
from seqmix.runtime.backends import in_package
from seqmix.runtime.precision import wide
from seqmix.runtime.registration import present

MAX_KEY_SIZE, MAX_VALUE_SIZE = 256, 512
PORTABLE = in_package("seqmix.chunked", "triton", "eager")
STEP_FORMULAS = "step", "soft_step"


class GateKind(NamedTuple):
    """A configuration's fields of these names."""

    gate: str  # "none", "head" or "channel"
    formula: str  # of the log decay: "given", "constant", "softplus", "bounded", or one of STEP_FORMULAS


def gate_kind(p: Any) -> GateKind:
    if p.A is not None:
        return GateKind("head", "soft_step" if p.dt_softplus else "step")
    if p.log_decay is None:
        return GateKind("none", "given")
    if p.log_decay.dim() == 1:
        return GateKind("head", "constant")
    gate = "head" if p.log_decay.dim() == 3 else "channel"
    return GateKind(gate, "given" if p.A_log is None else "softplus" if p.lower_bound is None else "bounded")


def rate_name(p: Any) -> str | None:
    """The argument with one number per head that the log decay is made from, if there is one."""
    formula = gate_kind(p).formula
    return {"given": None, "constant": "log_decay"}.get(formula, "A" if formula in STEP_FORMULAS else "A_log")


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor | None  # with `A`, Mamba's dt
    log_decay: Tensor | None
    A_log: Tensor | None
    A: Tensor | None
    dt_bias: Tensor | None
    D: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    is_delta: bool  # it is the delta rule
    scale: float | None
    normalize_qk: bool
    beta_scale: float | None  # given when `beta` holds logits
    lower_bound: float | None
    dt_softplus: bool
    least_dt: float | None  # these two are given together
    most_dt: float | None
    return_state: bool
    save: bool  # keep the forward's intermediates for the backward
    deterministic: bool
    backend: str

    @property
    def differentiable(self) -> list[str]:
        return present(self, "q", "k", "v", "beta", "log_decay", "initial_state", "A_log", "A", "dt_bias", "D")

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        batch, _, heads, value_size = self.v.shape
        return sequences.count(batch, self.cu_seqlens), heads, self.q.shape[3], value_size

    @property
    def packings(self) -> list[sequences.Packing]:
        per_token = [name for name in present(self, "beta", "log_decay") if getattr(self, name).dim() > 1]
        return sequences.packings(self.cu_seqlens, self.q.shape[1], dict.fromkeys(["out", *"qkv", *per_token], 1))

    def new_results(self) -> list[Tensor]:
        """The output, and the final state (empty unless asked for)."""
        v = self.v
        return [v.new_empty(v.shape), v.new_empty(self.state_shape if self.return_state else 0, dtype=wide(v))]

    def new_gradient(self, name: str) -> Tensor:
        x = getattr(self, name)
        return x.new_empty(x.shape)

    def check_extent(self) -> None:
        checks.check_extent("q", self.state_shape[0], self.q.shape[1])

    def check_values(self) -> None:
        sequences.check_packings(self)


class Step(NamedTuple):
    """A step. The fields that `Problem` or `slots.Places` has too mean the same."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor | None
    log_decay: Tensor | None
    A_log: Tensor | None
    A: Tensor | None
    dt_bias: Tensor | None
    D: Tensor | None
    state: Tensor  # [slots, HV, K, V], with any strides
    out: Tensor | None
    slots: Tensor | None
    token_slots: Tensor | None
    cu_seqlens: Tensor | None
    initial_slots: Tensor | None
    snapshot_counts: Tensor | None
    snapshot_slots: Tensor | None
    is_delta: bool
    scale: float | None
    normalize_qk: bool
    beta_scale: float | None
    lower_bound: float | None
    dt_softplus: bool
    least_dt: float | None
    most_dt: float | None
    backend: str

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def written(self) -> list[Tensor]:
        return [self.state]

    @property
    def packings(self) -> list[sequences.Packing]:
        return sequences.packings(self.cu_seqlens, self.q.shape[1], {"out": 1})

    def new_results(self) -> list[Tensor]:
        return [self.v.new_empty(self.v.shape)]

    def check_extent(self) -> None:
        checks.check_extent("q", *self.q.shape[:2])

    def check_values(self) -> None:
        slots.check_values(self)

    def as_problem(self) -> Problem:
        """The forward that a prefill's kernels run, with the pool for its initial state."""
        shared = {name: x for name, x in self._asdict().items() if name in Problem._fields}
        return Problem(**shared, initial_state=self.state, return_state=True, save=False, deterministic=False)
