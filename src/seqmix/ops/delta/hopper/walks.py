"""Walking through sequences on Hopper, whole or in segments, for any gate."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.delta.hopper import config, edges
from seqmix.ops.delta.hopper.config import CHUNK, SIZE
from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton.call import Call, gate_kinds
from seqmix.runtime import sequences
from seqmix.runtime.hopper.compiler import Source
from seqmix.runtime.hopper.launch import FORMATS, Kernel, copyable
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.sequences import clear_padding

UNITS = 3  # the floats in `Units`
# Among more pieces the order hardly matters, and finding it takes quadratic time.
_MOST_SORTED = 1024


@functools.cache
def kernel(name: str, dtype: torch.dtype, maps: bool) -> Kernel:
    macros = f"MAPS={int(maps)}", f"FORMAT={FORMATS[dtype]}"
    return Kernel(name, Source(Path(__file__).parent / f"{name}.cu", macros))


class Scratch(NamedTuple):
    """Per chunk and head. Only the backward needs more than the first."""

    factors: Tensor
    inverses: Tensor | None = None
    states: Tensor | None = None
    errors: Tensor | None = None  # with a gate per channel
    units: Tensor | None = None  # in float16

    @classmethod
    def new(cls, p: Problem, for_backward: bool) -> "Scratch":
        batch, length, heads, _ = p.v.shape
        entries, new = sequences.slots(batch, length, p.cu_seqlens, CHUNK) * heads, p.v.new_empty
        factors = new((entries, edges.FACTORS.value), dtype=torch.float32)
        if not for_backward:
            return cls(factors)
        return cls(
            factors,
            new((entries, CHUNK, CHUNK), dtype=torch.float16),
            new((entries, SIZE, SIZE)),
            new((entries, SIZE, CHUNK)) if gate_kinds(p)[0] == "channel" else None,
            factors.new_zeros((entries, UNITS)) if p.v.dtype == torch.float16 else None,
        )

    @classmethod
    def restore(cls, p: Problem, kept: list[Tensor]) -> "Scratch":
        return cls(*kept[:-1])._replace(units=kept[-1]) if p.v.dtype == torch.float16 else cls(*kept)

    def kept(self) -> list[Tensor]:
        return [x for x in self if x is not None]


class Walks(Call):
    """A subclass gives its kernels' names, the `inputs` that all of them start with, and `gradients`."""

    FORWARD: str
    BACKWARD: str

    def __init__(self, p: Problem) -> None:
        super().__init__(p, torch.bfloat16)  # whose plan has chunks of 64
        self.inputs: tuple[Tensor, ...] = copyable(p.q), copyable(p.k)
        processors, packed = hardware.describe(p.q.device).processors, p.cu_seqlens is not None
        sizes = self.count, self.batch * self.length, self.heads
        self.segment = 0 if p.deterministic else config.segment_length(processors, *sizes, packed, self.plan.edges.gate)
        self.units = self.slots(self.segment) if self.segment else self.count
        self.work = self._plan_work() if packed or self.segment else None

    @classmethod
    def kernels(cls, dtype: torch.dtype) -> list[Kernel]:
        return [kernel(name, dtype, maps) for name in (cls.FORWARD, cls.BACKWARD) for maps in (False, True)]

    def forward(self) -> list[Tensor]:
        p, (out, final) = self.p, self.p.new_results()
        scratch = self._forward(out, final if p.return_state else None, p.save)
        clear_padding(self.bounds, out)
        return [out, final, *scratch.kept()] if p.save else [out, final]

    def backward(self, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
        p = self.p
        scratch = Scratch.restore(p, kept) if p.save else self._forward(None, None, True)
        d_initial = None if p.initial_state is None else self.new_floats(*p.state_shape)
        found = self.gradients(scratch, copyable(grads[0]), (grads[1] if p.return_state else None, d_initial))
        return found if d_initial is None else found | {"initial_state": d_initial}

    def gradients(self, scratch: Scratch, d_out: Tensor, ends: tuple[Any, Any]) -> dict[str, Tensor]:
        """All but the initial state's, which the walk leaves in `ends[1]`."""
        raise NotImplementedError

    def shared_arguments(self, scratch: Scratch, work: Any, first: Any, last: Any) -> tuple[Any, ...]:
        """The pointers and the numbers of a `Walk`."""
        pointers = work, scratch.factors, scratch.inverses, scratch.states, scratch.units, first, last
        return pointers, (self.length, self.heads, self.group, self.p.normalize_qk, float(self.p.query_scale), 0)

    def walk(
        self, name: str, scratch: Scratch, ends: tuple[Any, Any], tensors: tuple[Any, ...],
        pointers: tuple[Any, ...] = (), numbers: tuple[int, ...] = (),
    ) -> None:  # fmt: skip
        """From the state `ends[0]` to `ends[1]`. The rest are the kernel's own arguments."""

        def launch(maps: bool, first: Tensor | None, last: Tensor | None) -> None:
            shared = self.shared_arguments(scratch, self.work, first, last)
            kernel(name, self.p.v.dtype, maps).launch(
                (1 + maps) * self.units * self.heads, self.inputs + tensors, pointers + shared[0], *shared[1], *numbers
            )

        first = None if ends[0] is None else ends[0].float().contiguous()
        if self.segment:
            launch(True, first, maps := self.new_maps(self.segment))
            first = self.stitch(maps, first, self.segment, name == self.BACKWARD)
        launch(False, first, ends[1])

    def _plan_work(self) -> Tensor:
        work = edges.listed(self, self.units, self.segment or None)
        if self.bounds is None or self.count < 2 or self.units > _MOST_SORTED:
            return work
        ordered = torch.empty_like(work)
        edges.longest_first.launch(self.units, self.plan.edges, work, ordered, self.units)
        return ordered

    def _forward(self, out: Tensor | None, final: Tensor | None, for_backward: bool) -> Scratch:
        scratch = Scratch.new(self.p, for_backward)
        edges.sum_gates.launch(self.chunks * self.heads, self.plan.edges, *self.gates, *scratch[:4], *self.layout)
        self.walk(self.FORWARD, scratch, (self.p.initial_state, final), (copyable(self.p.v), out))
        return scratch
