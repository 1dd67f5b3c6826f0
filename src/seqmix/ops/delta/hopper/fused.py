"""DeltaNet and Gated DeltaNet on Hopper: one CUDA kernel for each direction, with those of `edges` around."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.hopper import edges
from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton.call import Call
from seqmix.runtime import sequences
from seqmix.runtime.hopper.compiler import Source
from seqmix.runtime.hopper.launch import FORMATS, Kernel, copyable
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.launch import ceil_div
from seqmix.runtime.triton.sequences import clear_padding

CHUNK, SIZE = 64, 128
# Among more pieces the order hardly matters, and finding it takes quadratic time.
_MOST_SORTED = 1024


@functools.cache
def kernels(dtype: torch.dtype) -> tuple[Kernel, ...]:
    """The forward's for results and for maps, then the backward's."""
    return tuple(
        Kernel(
            f"delta_{name}", Source(Path(__file__).parent / f"{name}.cu", (f"MAPS={maps}", f"FORMAT={FORMATS[dtype]}"))
        )
        for name in ("forward", "backward")
        for maps in (0, 1)
    )


def new_saved(p: Problem) -> list[Tensor]:
    return _new_scratch(p, True) if p.save else []


def forward(p: Problem) -> list[Tensor]:
    (out, final), call = p.new_results(), _Call(p)
    scratch = call.forward(out, final if p.return_state else None, p.save)
    clear_padding(call.bounds, out)
    return [out, final, *scratch] if p.save else [out, final]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    call = _Call(p)
    return call.backward(kept or call.forward(None, None, True), grads[0], grads[1] if p.return_state else None)


def segment_length(processors: int, count: int, tokens: int, heads: int, packed: bool) -> int:
    """The tokens per segment if splitting time may fill the GPU better, else 0.

    A packed batch's lengths are not known here, so it cuts only sequences well beyond a processor's share of the work.
    """
    rows = max(count * heads, 1)
    if packed and count > 1:
        segment, longest = 5 * tokens * heads // (4 * processors), tokens if rows <= 8 * processors else 0
    else:
        longest = tokens // max(count, 1)
        segment = ceil_div(longest, max(processors // rows, 1))
    segment = max(ceil_div(segment, CHUNK), 8) * CHUNK
    return segment if longest >= 2 * segment - CHUNK else 0


def _new_scratch(p: Problem, for_backward: bool) -> list[Tensor]:
    """Per chunk and head: its `Factors`, and for the backward its inverse, entering state and, in float16, unit."""
    batch, length, heads, _ = p.v.shape
    entries = sequences.slots(batch, length, p.cu_seqlens, CHUNK) * heads
    scratch = [p.v.new_empty((entries, edges.FACTORS.value), dtype=torch.float32)]
    if for_backward:
        scratch += p.v.new_empty((entries, CHUNK, CHUNK), dtype=torch.float16), p.v.new_empty((entries, SIZE, SIZE))
        if p.v.dtype == torch.float16:
            scratch.append(p.v.new_zeros(entries, dtype=torch.float32))
    return scratch


def _padded(scratch: list[Tensor], count: int) -> list[Tensor | None]:
    return [*scratch, None, None, None][:count]


class _Call(Call):
    def __init__(self, p: Problem) -> None:
        super().__init__(p, torch.bfloat16)  # whose plan has chunks of 64
        self.qkv = copyable(p.q), copyable(p.k), copyable(p.v)
        processors, packed = hardware.describe(p.q.device).processors, p.cu_seqlens is not None
        tokens = self.batch * self.length
        self.segment = 0 if p.deterministic else segment_length(processors, self.count, tokens, self.heads, packed)
        self.units = self.slots(self.segment) if self.segment else self.count
        self.work = self._plan_work() if packed or self.segment else None

    def _plan_work(self) -> Tensor:
        work = edges.listed(self, self.units, self.segment or None)
        if self.bounds is None or self.count < 2 or self.units > _MOST_SORTED:
            return work
        ordered = torch.empty_like(work)
        edges.longest_first.launch(self.units, self.plan.edges, work, ordered, self.units)
        return ordered

    def forward(self, out: Tensor | None, final: Tensor | None, for_backward: bool) -> list[Tensor]:
        scratch = _new_scratch(self.p, for_backward)
        edges.sum_gates.launch(
            self.chunks * self.heads, self.plan.edges, *self.gates, *_padded(scratch, 3), *self.layout
        )
        self._walk(False, (*self.qkv, out), (), scratch, self.p.initial_state, final, ())
        return scratch

    def backward(self, scratch: list[Tensor], d_out: Tensor, d_final: Tensor | None) -> dict[str, Tensor]:
        p = self.p
        found: dict[str, Tensor] = {
            name: p.new_gradient(name) for name in ("v", "beta", "log_decay") if name in p.differentiable
        }
        d_initial = None if p.initial_state is None else self.new_floats(*p.state_shape)
        # Two value heads add to one place in either order with the same result. More would not repeat bit for bit.
        # The copy engine, which adds them, takes every tensor for bfloat16.
        sharing = 2 if self.group % 2 == 0 and p.v.dtype == torch.bfloat16 else 1
        new = p.v.new_empty if sharing == 1 else p.v.new_zeros
        shares = [new((self.batch, self.length, self.heads // sharing, SIZE)) for _ in "qk"]
        tokens, gate_sums = self.new_floats(self.chunks * self.heads, 1, 3, CHUNK), self.new_gate_sums()
        tensors = *self.qkv, copyable(d_out), *shares, found["v"]
        self._walk(True, tensors, (tokens,), scratch, d_final, d_initial, (sharing,))
        formula = self.finish_gates(tokens, found, gate_sums)
        clear_padding(self.bounds, *found.values(), *(shares if sharing == 1 else ()))
        for name, x, share in zip("qk", self.qkv, shares):
            found[name] = share if self.group == sharing else p.new_gradient(name)
            if self.group != sharing:
                self.finish_keys(x, share, found[name], False)
        return found | formula | ({} if d_initial is None else {"initial_state": d_initial})

    def _walk(
        self, backwards: bool, tensors: tuple[Tensor | None, ...], pointers: tuple[Any, ...], scratch: list[Tensor],
        first: Tensor | None, last: Tensor | None, numbers: tuple[int, ...],
    ) -> None:  # fmt: skip
        """`pointers` and `numbers` are the kernel's arguments before and after its `Walk`."""
        first = None if first is None else first.float().contiguous()
        blocks, pointers = self.units * self.heads, (*pointers, self.work, *_padded(scratch, 4))
        sizes = self.length, self.heads, self.group, int(self.p.normalize_qk), float(self.p.query_scale), 0, *numbers
        for_results, for_maps = kernels(self.p.v.dtype)[2 * backwards :][:2]
        if self.segment:
            maps = self.new_maps(self.segment)
            for_maps.launch(2 * blocks, tensors, (*pointers, first, maps), *sizes)
            first = self.stitch(maps, first, self.segment, backwards)
        for_results.launch(blocks, tensors, (*pointers, first, last), *sizes)
