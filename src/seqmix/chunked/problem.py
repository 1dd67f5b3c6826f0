"""What the shared back ends need of a call of the delta rule or of linear attention.

Each of the two operators subclasses `Problem` and `Step`, with a `Rule` of its own.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from seqmix.chunked.gates import Discretization, Gate, GateKind, Update
from seqmix.chunked.pending import Counts, Deferral, Layout
from seqmix.runtime import checks, fields, overlap, protocols, sequences
from seqmix.runtime.backends import in_package
from seqmix.runtime.precision import wide
from seqmix.runtime.protocols import Sharding, along
from seqmix.runtime.slots import PoolStep, Uses, spelled_out

MAX_KEY_SIZE, MAX_VALUE_SIZE = 256, 512
PORTABLE = in_package("seqmix.chunked", "triton", "eager")


class Rule(Protocol):
    """The group that says how a token changes the state, and how the output is read."""

    @property
    def is_delta(self) -> bool:
        """Whether a token writes its value less what the state recalls for its key."""

    @property
    def update(self) -> Update: ...

    @property
    def gate(self) -> Gate: ...

    @property
    def discretization(self) -> Discretization:
        """If it has an A, it takes the place of both `update` and `gate`."""

    @property
    def D(self) -> Tensor | None:
        """Mamba's skip connection."""

    @property
    def normalize_qk(self) -> bool: ...


def gate_kind(rule: Rule) -> GateKind:
    return rule.gate.kind if rule.discretization.A is None else rule.discretization.kind


def rate_name(rule: Rule) -> str | None:
    """The argument with one number per head that the log decay is made from, if there is one."""
    if rule.discretization.A is not None:
        return "A"
    return {"given": None, "constant": "log_decay"}.get(rule.gate.kind.formula, "A_log")


@dataclass(kw_only=True, eq=False)
class Tokens(protocols.Problem):
    """The fields that training and decoding share."""

    q: Tensor
    k: Tensor
    v: Tensor
    rule: Rule
    cu_seqlens: Tensor | None
    scale: float | None
    backend: str

    @property
    def query_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        batch, _, heads, value_size = self.v.shape
        return sequences.count(batch, self.cu_seqlens), heads, self.q.shape[3], value_size

    def check_extent(self) -> None:
        checks.check_extent("q", self.state_shape[0], self.q.shape[1])

    @property
    def _per_token(self) -> str:
        decay = self.rule.gate.log_decay
        return "q k v beta dt out" + (" log_decay" if decay is not None and decay.dim() > 1 else "")

    def shardings(self) -> list[Sharding]:
        per_token = self._per_token
        by_head = along(0, "log_decay A_log A dt_bias D") | along(2, per_token) | along(1, "initial_state state")
        return [*self.by_batch(f"{per_token} initial_state state"), by_head]


@dataclass(kw_only=True, eq=False)
class Problem(Tokens):
    initial_state: Tensor | None
    return_state: bool
    save: bool  # keep the forward's intermediates for the backward
    deterministic: bool

    @property
    def packings(self) -> list[sequences.Packing]:
        if self.cu_seqlens is None:
            return []
        per_token = [name for name, x in fields.tensors(self).items() if x.dim() > 2 and name != "initial_state"]
        return sequences.packings(self.cu_seqlens, self.q.shape[1], dict.fromkeys(["out", *per_token], 1))

    def new_results(self) -> list[Tensor]:
        """The output, and the final state (empty unless asked for)."""
        v = self.v
        return [v.new_empty(v.shape), v.new_empty(self.state_shape if self.return_state else 0, dtype=wide(v))]


@dataclass(kw_only=True, eq=False)
class Step(Tokens, PoolStep):
    """Its pool is [slots, HV, K, V]."""

    deferral: Deferral

    @property
    def pending_layout(self) -> Layout:
        (_, _, key_heads, key_size), (_, _, heads, value_size) = self.q.shape, self.v.shape
        options = gate_kind(self.rule).gate == "channel", self.deferral.drafted, self.deferral.deterministic
        return Layout(key_heads, heads, key_size, value_size, self.q.dtype, *options)

    @property
    def tokens(self) -> dict[str, Tensor]:
        """The inputs that have a time axis."""
        names = self._per_token.split()
        return {name: x for name, x in fields.tensors(self).items() if name in names and name != "out"}

    @property
    def most_drafted(self) -> int:
        return super().most_drafted if self.deferral.pending is None else self.deferral.drafted

    @property
    def written(self) -> list[Tensor]:
        return [self.pool.state] if self.deferral.pending is None else [self.pool.state, self.deferral.pending]

    @property
    def checks_own_slots(self) -> bool:
        return self.deferral.fold  # which only reads

    @property
    def exact(self) -> bool:
        return self.deferral.deterministic

    @property
    def skips_decodes(self) -> bool:
        """Whether a prefill's state passes leave the sequences of one token to `decoding.finish_prefill`."""
        return self.cu_seqlens is not None and self.pool.snapshot_counts is None and not self.exact

    def shardings(self) -> list[Sharding]:
        """A slot's pending bytes cannot be cut by head."""
        by_batch = self.by_batch(f"{self._per_token} state pending accepted")
        return by_batch if self.deferral.pending is not None else super().shardings()

    def new_results(self) -> list[Tensor]:
        v = self.v
        return [v.new_empty(self.state_shape, dtype=wide(v)) if self.deferral.fold else v.new_empty(v.shape)]

    def check_extent(self) -> None:
        super().check_extent()
        if (pending := self.deferral.pending) is None:
            return
        if pending.stride()[1] != 1 or (pending.stride()[0] * pending.element_size() | pending.data_ptr()) % 16:
            raise ValueError(
                f"pending must have contiguous slots at multiples of 16 bytes, got strides {pending.stride()}"
            )
        if overlap.may_overlap(pending, self.pool.state):
            raise ValueError("pending must not share memory with state, got one that does")

    def check_values(self) -> None:
        super().check_values()
        if self.deferral.pending is None or not self.q.is_cpu:
            return
        p, layout = spelled_out(sequences.with_canonical_boundaries(self)[0]), self.pending_layout
        uses, words = Uses(p), layout.views(self.deferral.pending)["counts"][:, 0, 0, 0]
        accepted = [1] * len(uses.own) if p.pool.accepted is None else p.pool.accepted.tolist()
        for slot, count in zip(uses.own if self.deferral.fold else uses.read, accepted):
            if slot >= 0 and (counts := Counts.unpacked(int(words[slot]))).kept(layout, count) is None:
                if counts.kept(layout, 1) is None:
                    raise ValueError(f"pending must be zeros, or as a step left it, got other bytes in slot {slot}")
                raise ValueError(
                    f"accepted must be at most the {counts.drafts + 1} tokens that slot {slot} drafted, got {count}"
                )

    def as_problem(self) -> Problem:
        """The forward that a prefill's kernels run, with the pool for its initial state."""
        return Problem(
            q=self.q, k=self.k, v=self.v, rule=self.rule, cu_seqlens=self.cu_seqlens, scale=self.scale,
            initial_state=self.pool.state, return_state=True, save=False, deterministic=self.exact,
            backend=self.backend,
        )  # fmt: skip
