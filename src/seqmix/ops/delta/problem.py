"""Checked calls of the delta rule."""

from dataclasses import dataclass

from seqmix.chunked import problem
from seqmix.chunked.gates import Discretization, Gate, Update


@dataclass(kw_only=True, eq=False)
class DeltaRule:
    update: Update
    gate: Gate
    normalize_qk: bool

    is_delta = True
    discretization = Discretization()
    D = None


@dataclass(kw_only=True, eq=False)
class Problem(problem.Problem):
    rule: DeltaRule


@dataclass(kw_only=True, eq=False)
class Step(problem.Step):
    rule: DeltaRule
