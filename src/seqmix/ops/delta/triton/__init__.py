"""The delta rule's Triton back end: `prepare` and `sweep`, then `reverse_sweep`, `gradients` and `finish`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.delta.problem import Problem
from seqmix.ops.delta.triton import config, tiles
from seqmix.ops.delta.triton.gradients import finish, gradients
from seqmix.ops.delta.triton.prepare import prepare
from seqmix.ops.delta.triton.sweeps import reverse_sweep, stitch, sweep
from seqmix.runtime import sequences
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.launch import Kernel, ceil_div, dense, readable, strides, unsupported_dtype
from seqmix.runtime.triton.sequences import clear_padding


class _Scratch(NamedTuple):
    """Laid out as `tiles` describes."""

    squares: Tensor
    columns: Tensor
    states: Tensor | None
    errors: Tensor | None
    operands: Tensor | None = None


def unsupported(p: Problem) -> str | None:
    return unsupported_dtype(p.q)


def new_saved(p: Problem) -> list[Tensor]:
    return [x for x in _new_scratch(p, _plan(p).sweep, True) if x is not None] if p.save else []


def forward(p: Problem) -> list[Tensor]:
    out, final = p.new_results()
    scratch = _Call(p).forward(out, final if p.return_state else None, p.save)
    clear_padding(dense(p.cu_seqlens), out)
    return [out, final, *(x for x in scratch if x is not None)] if p.save else [out, final]


def backward(p: Problem, kept: list[Tensor], grads: list[Any]) -> dict[str, Tensor]:
    call = _Call(p)
    scratch = _Scratch(*kept) if p.save else call.forward(None, None, True)
    found = call.backward(scratch, readable(grads[0]), dense(grads[1]) if p.return_state else None)
    clear_padding(dense(p.cu_seqlens), *(found.get(name) for name in ("q", "k", "v", "beta", "log_decay")))
    return found


def _plan(p: Problem) -> config.Plan:
    gpu, dtype = hardware.describe(p.q.device), p.q.dtype
    precision = hardware.fp32_products(gpu) if dtype == torch.float32 or gpu.vendor != "cuda" else "tf32"
    gate = "none" if p.log_decay is None else "head" if p.log_decay.dim() == 3 else "channel"
    formula = "given" if p.A_log is None else "softplus" if p.lower_bound is None else "bounded"
    return config.choose(gpu, dtype, precision, int(p.q.shape[3]), int(p.v.shape[3]), gate, formula, p.normalize_qk)


def _new_scratch(p: Problem, cfg: config.Config, for_backward: bool) -> _Scratch:
    batch, length, heads, _ = p.v.shape
    entries, dtype = sequences.slots(batch, length, p.cu_seqlens, cfg.chunk) * heads, config.operand_dtype(p.v.dtype)
    new = p.v.new_empty
    return _Scratch(
        new((entries, 2, cfg.chunk, cfg.chunk), dtype=dtype),
        new((entries, tiles.DECAY.value * cfg.chunk + cfg.keys), dtype=torch.float32),
        new((entries, cfg.values, cfg.keys), dtype=dtype) if for_backward else None,
        new((entries, cfg.values, cfg.chunk), dtype=dtype) if for_backward else None,
        new((entries, 3, cfg.chunk, cfg.keys), dtype=dtype) if cfg.gate == "channel" else None,
    )


class _Call:
    """The launches for one problem, and the arguments that they share."""

    def __init__(self, p: Problem) -> None:
        self.p, self.plan = p, _plan(p)
        self.batch, self.length, self.heads, _ = p.v.shape
        self.count, self.group = sequences.count(self.batch, p.cu_seqlens), self.heads // p.q.shape[2]
        self.slots = self._slots(self.plan.sweep.chunk)
        q, k = readable(p.q), readable(p.k)
        g = readable(p.log_decay) if p.log_decay is not None and p.log_decay.dim() == 4 else p.log_decay
        self.qk = q, q.stride(), k, k.stride()
        self.gates = (
            p.beta,
            p.beta.stride(),
            g,
            strides(g),
            dense(p.A_log),
            dense(p.dt_bias),
            p.beta_scale,
            p.lower_bound,
        )
        self.layout = dense(p.cu_seqlens), self.count, self.length, self.heads, self.group

    def forward(self, out: Tensor | None, final: Tensor | None, for_backward: bool) -> _Scratch:
        p, plan = self.p, self.plan
        scratch = _new_scratch(p, plan.sweep, for_backward)
        squares, columns, states, errors, operands = scratch
        prepare.launch(
            self.slots * p.q.shape[2], plan.prepare, *self.qk, *self.gates, p.query_scale,
            squares, columns, operands, states, errors, *self.layout,
        )  # fmt: skip
        outputs = out, strides(out), states, errors
        self._walk(sweep, plan.sweep, readable(p.v), scratch, dense(p.initial_state), final, outputs)
        return scratch

    def backward(self, scratch: _Scratch, d_out: Tensor, d_final: Tensor | None) -> dict[str, Tensor]:
        p, plan, cfg = self.p, self.plan, self.plan.gradients
        found = {name: p.new_gradient(name) for name in p.differentiable if name not in ("A_log", "dt_bias")}
        squares, columns, states, errors, _ = scratch
        d_v, d_states = found["v"], squares.new_empty(len(squares), cfg.values, cfg.keys)
        outputs = d_v, d_v.stride(), d_states
        self._walk(reverse_sweep, plan.reverse_sweep, d_out, scratch, d_final, found.get("initial_state"), outputs)

        shape = (self.batch, self.length, self.heads, cfg.key_size)
        shares = {name: found[name] if self.group == 1 else squares.new_empty(shape) for name in "qk"}
        width = cfg.keys if cfg.gate == "channel" else 1
        gate_sums = None if p.A_log is None else columns.new_zeros(self.slots, self.heads, 2, width)
        gradients.launch(
            self.slots * self.heads, cfg, *self.qk, *self.gates, d_out, d_out.stride(), d_v,
            squares, columns, states, errors, d_states,
            shares["q"], shares["k"], found["beta"], found.get("log_decay"), gate_sums, *self.layout,
        )  # fmt: skip
        if self.group > 1 or p.normalize_qk:
            key_heads = p.q.shape[2]
            rows = self.batch * self.length * key_heads
            for name, source in (("q", self.qk[:2]), ("k", self.qk[2:])):
                finish.launch(
                    ceil_div(rows, plan.finish.chunk), plan.finish, *source, shares[name], found[name],
                    self.length, rows, key_heads, self.group,
                )  # fmt: skip
        if gate_sums is not None:
            d_rate, d_raw = gate_sums.sum(0)[..., : cfg.key_size].unbind(1)
            found["A_log"] = d_rate.sum(1)
            if p.dt_bias is not None:
                found["dt_bias"] = p.new_gradient("dt_bias").copy_(d_raw.reshape(p.dt_bias.shape))
        return found

    def _slots(self, tile: int) -> int:
        return sequences.slots(self.batch, self.length, self.p.cu_seqlens, tile)

    def _walk(
        self, kernel: Kernel, cfg: config.Config, values: Tensor, scratch: _Scratch, first: Tensor | None,
        last: Tensor | None, outputs: tuple[Any, ...],
    ) -> None:  # fmt: skip
        """Run one of the two sweeps, over whole sequences or over segments of them."""
        inputs = *self.qk, values, values.stride(), scratch.squares, scratch.columns, scratch.operands
        gpu, heads, units = hardware.describe(values.device), self.heads, self.count
        segment = 0 if self.p.deterministic else config.segment_length(gpu, cfg, units, self.batch * self.length, heads)
        if segment:
            units, rows = self._slots(segment), cfg.values + cfg.keys
            maps = scratch.columns.new_empty((units, heads, rows, cfg.keys))
            starts = scratch.columns.new_empty((units, heads, cfg.key_size, cfg.value_size))
            programs = units * heads * ceil_div(rows, cfg.value_block)
            kernel.launch(programs, cfg, *inputs, None, None, maps, *[None] * len(outputs), segment, *self.layout)
            programs = self.count * heads * (cfg.values // self.plan.stitch.value_block)
            backwards = int(kernel is reverse_sweep)
            stitch.launch(programs, self.plan.stitch, maps, first, starts, segment, backwards, *self.layout[:4])
            first = starts
        programs = units * heads * (cfg.values // cfg.value_block)
        kernel.launch(programs, cfg, *inputs, first, last, None, *outputs, segment or None, *self.layout)
