"""Checked calls of linear attention."""

from dataclasses import dataclass

from torch import Tensor

from seqmix.chunked import problem
from seqmix.chunked.gates import Discretization, Gate, Update


@dataclass(kw_only=True, eq=False)
class LinearRule:
    """Beta and the log decay are taken as given, or both come from the `discretization`."""

    beta: Tensor | None
    log_decay: Tensor | None
    discretization: Discretization
    D: Tensor | None

    is_delta = False
    normalize_qk = False

    @property
    def update(self) -> Update:
        return Update(beta=self.beta)

    @property
    def gate(self) -> Gate:
        return Gate(log_decay=self.log_decay)


@dataclass(kw_only=True, eq=False)
class Problem(problem.Problem):
    rule: LinearRule


@dataclass(kw_only=True, eq=False)
class Step(problem.Step):
    rule: LinearRule
