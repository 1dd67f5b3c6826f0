"""The selective scan's Hopper back end: CUDA kernels for the two passes, among the Triton back end's small ones."""

from collections.abc import Sequence

from seqmix.ops.selective.hopper import kernels, segments
from seqmix.ops.selective.hopper.kernels import Form, Variant
from seqmix.ops.selective.problem import Problem, Step
from seqmix.ops.selective.triton.passes import Passes
from seqmix.runtime import fields
from seqmix.runtime.hopper.launch import NUMBER_DTYPES, integers, numbers
from seqmix.runtime.plans.buffers import Array, Arrays
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.protocols import Gradients
from seqmix.runtime.triton.launch import ceil_div


class _Passes(Passes):
    LEAST_ROWS = kernels.ROWS

    def adders(self) -> int:
        return ceil_div(self.p.x.shape[2] // self.p.B.shape[2], kernels.CHANNELS)

    def launch_forward(self, count: int, given: Arguments) -> None:
        own = {"out": _strided(given["out"]), "initial": _states(given["initial"]), "final": _states(given["final"])}
        self._launch("forward", count, given, self._variant(given, "out", "out"), own)

    def launch_backward(self, count: int, given: Arguments, deterministic: bool) -> None:
        own = {name: given[name] for name in ("totals", "copy_size", "shares", "bias_shares", "d_dt", "d_z")}
        own |= {name: _strided(given[name]) for name in ("d_out", "d_x")}
        own |= {name: _states(given[name]) for name in ("d_final", "d_initial")}
        self._launch("backward", count, given, self._variant(given, "d_out", "d_x"), own)

    def _variant(self, given: Arguments, out: str, result: str) -> Variant:
        def form(name: str) -> Form:
            x = given["x"] if given[name] is None else given[name]
            return Form(x.dtype, f"{name}_strides" in given)

        return Variant(
            x=form("x"), dt=form("dt"), z=form("z"), out=form(out), result_in_runs=form(result).in_runs,
            gated=given["z"] is not None, softplus=self.p.dt_softplus, restarts=given["seq_idx"] is not None,
        )  # fmt: skip

    def _launch(self, direction: str, count: int, given: Arguments, variant: Variant, own: Arguments) -> None:
        plan, parameters = self.plan, given["parameters"]
        scan: Arguments = {name: _strided(given[name]) for name in ("x", "dt", "z")}
        scan |= {name: numbers(plan, getattr(parameters, name)) for name in ("A", "D", "dt_bias")}
        scan |= {name: given[name] for name in ("projections", "transitions", "checkpoints", "total", "width")}
        scan |= {"seq_idx": integers(plan, given["seq_idx"]), "segments": segments.table(plan, count, given)}
        scan |= {"size": parameters.size, "groups": parameters.groups, "segment_length": given["segment"] or 0}
        blocks = count * parameters.groups * self.adders()
        plan.launch(kernels.kernel(direction, variant), blocks, scan=scan, **own)


saved_layout = _Passes.saved_layout


def unsupported(p: Problem | Step) -> str | None:
    if p.A.shape[1] > kernels.ROWS:
        return f"it needs N up to {kernels.ROWS}, got {p.A.shape[1]}"
    for name, x in fields.tensors(p).items():
        if x.dtype.is_floating_point and x.dtype not in NUMBER_DTYPES:
            return f"it needs {name} in bfloat16, float16 or float32, got {x.dtype}"
    return None


def slower(p: Problem | Step, direction: str) -> str | None:
    return f"it would pad N = {p.A.shape[1]} to {kernels.ROWS}" if 2 * p.A.shape[1] <= kernels.ROWS else None


def forward(plan: Plan, p: Problem, out: Array, final: Array) -> None:
    _Passes(plan, p).forward(out, final)


def backward(plan: Plan, p: Problem, kept: Sequence[Array], grads: Gradients[Array]) -> Arrays:
    return _Passes(plan, p).backward(grads)


def step(plan: Plan, p: Step, out: Array) -> None:
    _Passes(plan, p).step(out)


def _strided(x: Array | None) -> Arguments:
    return kernels.STRIDED.zeros() if x is None else dict(zip(kernels.STRIDED.fields, (x, *x.stride())))


def _states(x: Array | None) -> Arguments:
    if x is None:
        return kernels.STATES.zeros()
    return dict(zip(kernels.STATES.fields, ({"data": x, "format": NUMBER_DTYPES.index(x.dtype)}, *x.stride())))
