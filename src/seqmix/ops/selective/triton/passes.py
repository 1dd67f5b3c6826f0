"""The launches of a selective scan. The Hopper back end replaces the two main kernels, and keeps the rest."""

from dataclasses import replace

import torch

from seqmix.ops.selective.problem import Problem, Step
from seqmix.ops.selective.triton import config, projections
from seqmix.ops.selective.triton.backward import scan_backward
from seqmix.ops.selective.triton.forward import scan_forward
from seqmix.ops.selective.triton.splitting import find_transitions
from seqmix.ops.selective.triton.stepping import scan_step, store_states
from seqmix.ops.selective.triton.tiles import Parameters, tiled
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan, Saved
from seqmix.runtime.plans.symbols import sym_min
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.slots import is_prefill
from seqmix.runtime.triton.sequences import layout_arguments
from seqmix.runtime.triton.slots import own_check_arguments, pool_arguments, snapshot_arguments
from seqmix.runtime.triton.sums import sum_shares

_RESIDENT = 8  # programs of the backward that fit on a processor


class Passes:
    LEAST_ROWS = 1  # of the kernels' states, to which N is padded

    def __init__(self, plan: Plan, p: Problem | Step) -> None:
        self.plan, self.p, self.cfg = plan, p, config.choose(p, self.LEAST_ROWS)
        self.blocks = config.blocks(p, self.cfg)

    @classmethod
    def saved_layout(cls, p: Problem | Step) -> Saved:
        cfg = config.choose(p, cls.LEAST_ROWS)
        return {"checkpoints": ((projections.chunks(p), config.blocks(p, cfg), cfg.rows, cfg.channels), torch.float32)}

    def forward(self, out: Array, final: Array) -> None:
        p = self.p
        assert isinstance(p, Problem)
        checkpoints = self.plan.scratch(self.saved_layout(p), True)["checkpoints"] if p.save else None
        results = tiled(p, out=out) | {"final": final if p.return_state else None, "checkpoints": checkpoints}
        self._scan(self._chunked_inputs(), results)

    def backward(self, grads: Gradients[Array]) -> Arrays:
        p = self.p
        assert isinstance(p, Problem)
        plan, (channels, size) = self.plan, p.A.shape
        found: Arrays = {name: p.new_gradient(name) for name in p.differentiable}
        # The blocks of a group add to one total with atomics, or else each writes a copy of its own.
        totals = projections.new_buffer(plan, p, self.cfg, "totals", self.adders() if p.deterministic else 1)
        inputs = self._chunked_inputs(None if p.deterministic else totals)
        checkpoints = plan.scratch(self.saved_layout(p), p.save)["checkpoints"]
        if not p.save:
            self._scan(inputs, {"out": None, "final": None, "checkpoints": checkpoints})
        of_d_out = {name: x for name, x in inputs.items() if name != "x_strides"} | tiled(p, x=grads[0])
        segments, split = self._split(of_d_out, reverse=True)
        shares = plan.new("shares", (segments, size + 1, channels))
        bias_shares = None if p.dt_bias is None else plan.new("bias_shares", (segments, 1, channels))
        arguments = dict(
            **inputs, **split, **tiled(p, d_out=grads[0], d_x=found["x"]), checkpoints=checkpoints,
            d_final=grads[1] if p.return_state else None, d_dt=found["dt"], d_z=found.get("z"),
            d_initial=found.get("initial_state"), totals=totals, copy_size=totals.stride()[0] if p.deterministic else 0,
            shares=shares, bias_shares=bias_shares,
        )  # fmt: skip
        self.launch_backward(segments, arguments, p.deterministic)
        projections.unpack(plan, p, self.cfg, totals, found)
        sum_shares(plan, shares, found["A"], found.get("D"))
        if bias_shares is not None:
            sum_shares(plan, bias_shares, found["dt_bias"])
        return found

    def step(self, out: Array) -> None:
        p = self.p
        assert isinstance(p, Step)
        plan, cfg, programs = self.plan, replace(self.cfg, tokens=1), p.count * self.blocks
        on_pool = self._inputs() | {"B": p.B, "state": p.pool.state} | pool_arguments(plan, p)
        if not is_prefill(p):
            drafts = {"token_slots": plan.dense(p.pool.token_slots)} | own_check_arguments(p)
            plan.launch(scan_step, programs, cfg, **on_pool, z=p.z, C=p.C, out=out, **drafts)
            return
        kept, snapshots = plan.scratch(self.saved_layout(p), False), snapshot_arguments(plan, p)
        self._scan(self._chunked_inputs(), tiled(p, out=out) | {"final": None, **kept})
        stores = 1 if snapshots["snapshots"] is None else 1 + snapshots["snapshots"]
        plan.launch(store_states, programs * stores, cfg, **on_pool, **kept, **snapshots)

    # ---- The main kernels

    def adders(self) -> int:
        """How many programs add to each gradient of B and C."""
        return self.blocks // self.p.B.shape[2]

    def launch_forward(self, segments: int, arguments: Arguments) -> None:
        cfg = config.with_all_registers(self.plan.gpu, self.cfg)
        self.plan.launch(scan_forward, segments * self.blocks, cfg, **arguments)

    def launch_backward(self, segments: int, arguments: Arguments, deterministic: bool) -> None:
        cfg = replace(self.cfg, tokens=config.BACKWARD_TOKENS, deterministic=deterministic)
        works = segments * self.blocks
        programs = sym_min(works, _RESIDENT * self.plan.gpu.processors)
        scratch = self.plan.new("entering", (programs, config.CHUNK // cfg.tokens, cfg.rows, cfg.channels))
        self.plan.launch(scan_backward, programs, cfg, **arguments, works=works, scratch=scratch)

    # ---- Their arguments

    def _inputs(self) -> Arguments:
        """What every kernel takes."""
        plan, p = self.plan, self.p
        (batch, length, channels), groups = p.x.shape, p.B.shape[2]
        parameters = Parameters(plan.dense(p.A), plan.dense(p.D), plan.dense(p.dt_bias), p.A.shape[1], groups)
        given = tiled(p, x=p.x, dt=p.dt) | {"parameters": parameters, "width": channels // groups}
        return given | layout_arguments(batch, length, p.cu_seqlens)

    def _chunked_inputs(self, totals: Array | None = None) -> Arguments:
        plan, p = self.plan, self.p
        seq_idx = plan.dense(p.seq_idx) if isinstance(p, Problem) else None
        packed = projections.pack(plan, p, self.cfg, totals)
        return self._inputs() | tiled(p, z=p.z) | {"seq_idx": seq_idx, "projections": packed}

    def _split(self, inputs: Arguments, reverse: bool = False) -> tuple[int, Arguments]:
        """The number of segments, and the arguments with which a kernel finds its own."""
        plan, p, cfg = self.plan, self.p, replace(self.cfg, reverse=reverse)
        if (segment := config.segment_length(plan.gpu, p, cfg)) is None:
            return p.count, {"segment": None, "transitions": None}
        segments = sequences.tile_ids(p.x.shape[0], p.x.shape[1], p.cu_seqlens, segment)
        transitions = plan.new("transitions", (segments, self.blocks, 2, cfg.rows, cfg.channels))
        split = {"segment": segment, "transitions": transitions}
        cfg = config.with_all_registers(plan.gpu, cfg)
        plan.launch(find_transitions, segments * self.blocks, cfg, **inputs, **split)
        return segments, split

    def _scan(self, inputs: Arguments, results: Arguments) -> None:
        segments, split = self._split(inputs)
        initial, step = (self.p.initial_state, None) if isinstance(self.p, Problem) else (self.p.pool.state, self.p)
        self.launch_forward(segments, inputs | split | {"initial": initial} | pool_arguments(self.plan, step) | results)
