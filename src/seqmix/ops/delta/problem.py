"""A checked call of the delta rule."""

from typing import NamedTuple

from torch import Tensor

from seqmix.runtime import checks, sequences, slots
from seqmix.runtime.precision import wide
from seqmix.runtime.registration import present

MAX_HEAD_SIZE = 256


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    log_decay: Tensor | None
    initial_state: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    cu_seqlens: Tensor | None
    scale: float | None
    normalize_qk: bool
    beta_scale: float | None  # given when `beta` holds logits
    lower_bound: float | None
    return_state: bool
    save: bool  # keep the forward's intermediates for the backward
    deterministic: bool
    backend: str

    @property
    def differentiable(self) -> list[str]:
        return present(self, "q", "k", "v", "beta", "log_decay", "initial_state", "A_log", "dt_bias")

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        batch, _, heads, value_size = self.v.shape
        return sequences.count(batch, self.cu_seqlens), heads, self.q.shape[3], value_size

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
        sequences.check_boundaries("cu_seqlens", self.cu_seqlens, self.q.shape[1])


class Step(NamedTuple):
    """A decoding step. The fields that `Problem` has too mean the same."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    log_decay: Tensor | None
    state: Tensor  # [slots, HV, K, V], with any strides
    A_log: Tensor | None
    dt_bias: Tensor | None
    slots: Tensor | None
    token_slots: Tensor | None
    scale: float | None
    normalize_qk: bool
    beta_scale: float | None
    lower_bound: float | None
    backend: str

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def written(self) -> list[Tensor]:
        return [self.state]

    def new_results(self) -> list[Tensor]:
        return [self.v.new_empty(self.v.shape)]

    def check_extent(self) -> None:
        checks.check_extent("q", *self.q.shape[:2])

    def check_values(self) -> None:
        slots.check_values(self.state.shape[0], self.q.shape[1], self.slots, self.token_slots)
