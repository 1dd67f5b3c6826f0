"""What the delta rule's GPU back ends do alike on the host."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.delta.problem import Problem, Step
from seqmix.ops.delta.triton import config
from seqmix.ops.delta.triton.finishing import finish_gates, finish_keys
from seqmix.ops.delta.triton.sweeps import stitch
from seqmix.runtime import sequences
from seqmix.runtime.triton import hardware
from seqmix.runtime.triton.launch import aligned, ceil_div, dense, strides


def gate_kinds(p: Problem | Step) -> tuple[str, str]:
    """A configuration's `gate` and `formula`."""
    gate = "none" if p.log_decay is None else "head" if p.log_decay.dim() == 3 else "channel"
    return gate, "given" if p.A_log is None else "softplus" if p.lower_bound is None else "bounded"


def gate_arguments(p: Problem | Step) -> tuple[Any, ...]:
    g = aligned(p.log_decay) if p.log_decay is not None and p.log_decay.dim() == 4 else p.log_decay
    return p.beta, p.beta.stride(), g, strides(g), dense(p.A_log), dense(p.dt_bias), p.beta_scale, p.lower_bound


def plan_for(p: Problem, dtype: torch.dtype | None = None) -> config.Plan:
    gpu, dtype = hardware.describe(p.q.device), dtype or p.q.dtype
    precision = hardware.fp32_products(gpu) if dtype == torch.float32 or gpu.vendor != "cuda" else "tf32"
    return config.choose(gpu, dtype, precision, int(p.q.shape[3]), int(p.v.shape[3]), *gate_kinds(p), p.normalize_qk)


class Call:
    """A problem's sizes, and the groups of arguments that its kernels share."""

    def __init__(self, p: Problem, planned_as: torch.dtype | None = None) -> None:
        self.p, self.plan = p, plan_for(p, planned_as)
        self.batch, self.length, self.heads, _ = p.v.shape
        self.count, self.group = sequences.count(self.batch, p.cu_seqlens), self.heads // p.q.shape[2]
        self.chunks = self.slots(self.plan.sweep.chunk)
        self.gates = gate_arguments(p)
        self.bounds = dense(p.cu_seqlens)
        self.layout = self.bounds, self.count, self.length, self.heads

    def slots(self, tile: int) -> int:
        return sequences.slots(self.batch, self.length, self.p.cu_seqlens, tile)

    def new_floats(self, *shape: int) -> Tensor:
        return self.p.v.new_empty(shape, dtype=torch.float32)

    def new_maps(self, segment: int) -> Tensor:
        cfg = self.plan.stitch
        return self.new_floats(self.slots(segment), self.heads, cfg.values + cfg.keys, cfg.keys)

    def stitch(self, maps: Tensor, first: Tensor | None, segment: int, backwards: bool) -> Tensor:
        """From the segments' maps and the state that opens each sequence, the state that opens each segment."""
        cfg = self.plan.stitch
        # Fetching maps ahead pays on long chains. A packed batch has many short ones, which it would crowd out.
        if self.bounds is None and hardware.describe(maps.device).hopper:
            cfg = cfg._replace(stages=3)
        starts = self.new_floats(maps.shape[0], self.heads, cfg.key_size, cfg.value_size)
        programs = self.count * self.heads * (cfg.values // cfg.value_block)
        stitch.launch(programs, cfg, maps, first, starts, segment, int(backwards), *self.layout)
        return starts

    def new_gate_sums(self) -> Tensor | None:
        """Room for each chunk's shares of the gradients of A_log and dt_bias."""
        cfg = self.plan.gradients
        width = cfg.keys if cfg.gate == "channel" else 1
        return None if self.p.A_log is None else self.new_floats(self.chunks, self.heads, 2, width).zero_()

    def finish_keys(self, x: Tensor, shares: Tensor, gradient: Tensor, normalize: bool) -> None:
        """The gradient of q or k, from the value heads' shares of it."""
        cfg, heads = self.plan.finish_keys._replace(normalize=normalize), x.shape[2]
        rows, sharing = self.batch * self.length * heads, shares.shape[2] // heads
        finish_keys.launch(
            ceil_div(rows, cfg.chunk), cfg, x, x.stride(), shares, gradient, self.length, rows, heads, sharing
        )

    def finish_gates(self, token_sums: Tensor, found: dict[str, Tensor], gate_sums: Tensor | None) -> dict[str, Tensor]:
        """Fill in the gradients of beta and of a gate per head, and return those of A_log and dt_bias."""
        cfg = self.plan.edges._replace(parts=token_sums.shape[1])
        gradients = found["beta"], found.get("log_decay"), gate_sums
        finish_gates.launch(self.chunks * self.heads, cfg, *self.gates, token_sums, *gradients, *self.layout)
        if gate_sums is None:
            return {}
        d_rate, d_raw = gate_sums.sum(0)[..., : self.plan.gradients.key_size].unbind(1)
        formula = {"A_log": d_rate.sum(1)}
        if self.p.dt_bias is not None:
            formula["dt_bias"] = self.p.new_gradient("dt_bias").copy_(d_raw.reshape(self.p.dt_bias.shape))
        return formula
