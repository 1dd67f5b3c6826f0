"""The delta rule in several kernels: `prepare` and `sweep`, then `reverse_sweep`, `gradients` and `finishing`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton import config, tiles
from seqmix.ops.delta.triton.call import Call, plan_for
from seqmix.ops.delta.triton.gradients import key_gradients, pair_gradients
from seqmix.ops.delta.triton.prepare import prepare
from seqmix.ops.delta.triton.sweeps import reverse_sweep, sweep
from seqmix.runtime import sequences
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.launch import Kernel, aligned, ceil_div, dense, strides
from seqmix.runtime.triton.sequences import clear_padding


class Scratch(NamedTuple):
    """Laid out as `tiles` describes."""

    squares: Tensor
    columns: Tensor
    states: Tensor | None
    errors: Tensor | None
    operands: Tensor | None = None


def new_saved(p: Problem) -> list[Tensor]:
    return [x for x in _new_scratch(p, plan_for(p).sweep, True) if x is not None] if p.save else []


def _new_scratch(p: Problem, cfg: config.Config, for_backward: bool) -> Scratch:
    batch, length, heads, _ = p.v.shape
    entries, dtype = sequences.slots(batch, length, p.cu_seqlens, cfg.chunk) * heads, config.operand_dtype(p.v.dtype)
    new = p.v.new_empty
    return Scratch(
        new((entries, 2, cfg.chunk, cfg.chunk), dtype=dtype),
        new((entries, tiles.DECAY.value * cfg.chunk + cfg.keys), dtype=torch.float32),
        new((entries, cfg.values, cfg.keys), dtype=dtype) if for_backward else None,
        new((entries, cfg.values, cfg.chunk), dtype=dtype) if for_backward else None,
        new((entries, 3, cfg.chunk, cfg.keys), dtype=dtype) if cfg.gate == "channel" else None,
    )


class Passes(Call):
    def __init__(self, p: Problem) -> None:
        super().__init__(p)
        q, k = aligned(p.q), aligned(p.k)
        self.qk = q, q.stride(), k, k.stride()

    def forward(self) -> list[Tensor]:
        p, (out, final) = self.p, self.p.new_results()
        scratch = self._sweep(out, final if p.return_state else None, p.save)
        clear_padding(self.bounds, out)
        return [out, final, *(x for x in scratch if x is not None)] if p.save else [out, final]

    def backward(self, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
        p, cfg = self.p, self.plan.reverse_sweep
        scratch = Scratch(*kept) if p.save else self._sweep(None, None, True)
        d_out, d_final = aligned(grads[0]), dense(grads[1]) if p.return_state else None
        found = {name: p.new_gradient(name) for name in p.differentiable if name not in ("v", "A_log", "dt_bias")}
        # The other gradients are found from dV, so until then it needs an operand's range, which float16 lacks.
        found["v"] = d_v = scratch.squares.new_empty(p.v.shape)
        d_states = scratch.squares.new_empty(len(scratch.squares), cfg.values, cfg.keys)
        outputs, gate_sums = (d_v, d_v.stride(), d_states), self.new_gate_sums()
        self._walk(reverse_sweep, cfg, d_out, scratch, d_final, found.get("initial_state"), outputs)
        formula = self.finish_gates(self._gradients(scratch, d_out, d_states, found, gate_sums), found, gate_sums)
        clear_padding(self.bounds, *(found.get(name) for name in ("q", "k", "v", "beta", "log_decay")))
        return found | formula | {"v": d_v.to(p.v.dtype)}

    def _prepare(self, scratch: Scratch) -> None:
        squares, columns, states, errors, operands = scratch
        prepare.launch(
            self.chunks * self.p.q.shape[2], self.plan.prepare, *self.qk, *self.gates, self.p.query_scale,
            squares, columns, operands, states, errors, *self.layout, self.group,
        )  # fmt: skip

    def _gradients(
        self, scratch: Scratch, d_out: Tensor, d_states: Tensor, found: dict[str, Tensor], gate_sums: Tensor | None
    ) -> Tensor:
        """Fill in the gradients of q, k and a gate per channel, and return the sums per token."""
        p, cfg, (squares, columns, states, errors, _) = self.p, self.plan.gradients, scratch
        shape = (self.batch, self.length, self.heads, cfg.key_size)
        shares = {name: found[name] if self.group == 1 else squares.new_empty(shape) for name in "qk"}
        token_sums, d_pairs = self.new_floats(len(squares), cfg.parts, 3, cfg.chunk), torch.empty_like(squares)
        shared = *self.qk, *self.gates, d_out, d_out.stride(), found["v"], columns, errors, d_pairs, token_sums
        pair_gradients.launch(len(squares), self.plan.pairs, *shared, *self.layout, self.group)
        key_gradients.launch(
            len(squares) * (cfg.parts - 1), cfg, *shared, states, d_states, shares["q"], shares["k"],
            found.get("log_decay"), gate_sums, *self.layout, self.group,
        )  # fmt: skip
        if self.group > 1 or p.normalize_qk:
            for name, x in zip("qk", self.qk[::2]):
                self.finish_keys(x, shares[name], found[name], p.normalize_qk)
        return token_sums

    def _sweep(self, out: Tensor | None, final: Tensor | None, for_backward: bool) -> Scratch:
        p, cfg = self.p, self.plan.sweep
        self._prepare(scratch := _new_scratch(p, cfg, for_backward))
        outputs = out, strides(out), scratch.states, scratch.errors
        self._walk(sweep, cfg, aligned(p.v), scratch, dense(p.initial_state), final, outputs)
        return scratch

    def _walk(
        self, kernel: Kernel, cfg: config.Config, values: Tensor, scratch: Scratch, first: Tensor | None,
        last: Tensor | None, outputs: tuple[Any, ...],
    ) -> None:  # fmt: skip
        """Run one of the two sweeps, over whole sequences or over segments of them."""
        inputs = *self.qk, values, values.stride(), scratch.squares, scratch.columns, scratch.operands
        gpu, heads, units = hardware.describe(values.device), self.heads, self.count
        segment = 0 if self.p.deterministic else config.segment_length(gpu, cfg, units, self.batch * self.length, heads)
        rest = segment or None, *self.layout, self.group
        if segment:
            maps = self.new_maps(segment)
            units, blocks = maps.shape[0], ceil_div(maps.shape[2], cfg.value_block)
            kernel.launch(units * heads * blocks, cfg, *inputs, None, None, maps, *[None] * len(outputs), *rest)
            first = self.stitch(maps, first, segment, kernel is reverse_sweep)
        kernel.launch(units * heads * (cfg.values // cfg.value_block), cfg, *inputs, first, last, None, *outputs, *rest)
