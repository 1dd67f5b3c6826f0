"""`seqmix.scan`."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.scan.ops import OPERATOR
from seqmix.ops.scan.problem import Problem, state_shape
from seqmix.ops.scan.rotating import complex_scan
from seqmix.runtime import backends, checks


def scan(
    gates: Tensor,
    inputs: Tensor,
    *,
    dim: int = 1,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    reverse: bool = False,
    log_gates: bool = False,
    cu_seqlens: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """The gated linear scan, h[t] = gates[t] * h[t - 1] + inputs[t], along one dimension.

    Args:
        gates: of the shape of `inputs`, or broadcastable to it, in any floating-point dtype.
        inputs: of any shape. If they are complex, the gates and the state may be too, and the last state is.
        dim: the time dimension.
        initial_state: h[-1], of the shape of `inputs` without `dim`. Zero by default. For a packed batch its first
            size is the number of sequences.
        return_state: also return the last state, in float32 (float64 for float64 inputs).
        reverse: run from the last token to the first: h[t] = gates[t] * h[t + 1] + inputs[t].
        log_gates: `gates` holds the logarithms of the gates.
        cu_seqlens: the boundaries [sequences + 1] of a packed batch, whose first dimension has size 1.
        deterministic: make a sequence's results independent of the rest of its batch, bit for bit, by keeping to one
            tile size. Results repeat from run to run either way.
        backend: "triton" or "eager", to force one.

    Returns:
        h, with the shape and dtype of `inputs`; or (h, last state) with `return_state`.
    """
    if isinstance(inputs, Tensor) and inputs.is_complex():
        options = {"dim": dim, "reverse": reverse, "cu_seqlens": cu_seqlens}
        results = _scan_complex(
            gates,
            inputs,
            initial_state,
            bool(log_gates),
            options | {"deterministic": deterministic, "backend": backend},
        )
        return results if return_state else results[0]
    gates, dim = checked_gates(gates, inputs, dim)
    _check_sequences(inputs, dim, initial_state, cu_seqlens)
    problem = Problem(
        gates=gates, inputs=inputs, initial_state=initial_state, cu_seqlens=cu_seqlens, dim=dim, reverse=bool(reverse),
        log_gates=bool(log_gates), return_state=bool(return_state), deterministic=checks.deterministic(deterministic),
        backend=backends.requested(backend),
    )  # fmt: skip
    out, *rest = OPERATOR(problem)
    return (out, rest[0]) if return_state else out


def _scan_complex(
    gates: Tensor, inputs: Tensor, initial: Tensor | None, log_gates: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    def real(x: Any) -> Any:
        return x.real if isinstance(x, Tensor) and x.is_complex() else x

    def real_scan(sizes: Tensor, terms: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return scan(sizes, terms, initial_state=state, return_state=True, **options)

    _, dim = checked_gates(real(gates), inputs.real, options["dim"])
    _check_sequences(inputs.real, dim, real(initial), options["cu_seqlens"])
    dtype = torch.promote_types(inputs.dtype, torch.complex64)
    tensors = gates.to(dtype).expand_as(inputs), inputs.to(dtype), None if initial is None else initial.to(dtype)
    out, last = complex_scan(real_scan, *tensors, options["cu_seqlens"], dim, bool(options["reverse"]), log_gates)
    return out.to(inputs.dtype), last


def _check_sequences(inputs: Tensor, dim: int, initial_state: Tensor | None, cu_seqlens: Tensor | None) -> None:
    device = inputs.device
    if cu_seqlens is not None:
        if dim == 0:
            raise ValueError("dim must come after the batch dimension when cu_seqlens is given, got 0")
        checks.check_cu_seqlens("cu_seqlens", cu_seqlens, device, inputs.shape[0])
    if initial_state is not None:
        shape = state_shape(inputs, dim, cu_seqlens)
        checks.check_optional("initial_state", initial_state, device, "[sequences, ...] without the time axis", shape)


def checked_gates(gates: Tensor, inputs: Tensor, dim: int) -> tuple[Tensor, int]:
    """The gates in the shape of the inputs, and the time dimension counted from the front."""
    checks.check_float("inputs", inputs)
    device, rank = inputs.device, inputs.dim()
    checks.check_float("gates", gates, device)
    if not checks.is_integer(dim) or not -rank <= dim < rank:
        raise ValueError(f"dim must be an integer from {-rank} to {rank - 1} for {rank}-D inputs, got {dim!r}")
    dim = int(dim) % rank
    if gates.dim() != rank or gates.shape != inputs.shape:
        sizes = zip(reversed(gates.shape), reversed(inputs.shape))
        if gates.dim() > rank or any([a != 1 and a != b for a, b in sizes]):  # noqa: C419
            raise ValueError(f"gates must broadcast to inputs' shape {list(inputs.shape)}, got {list(gates.shape)}")
        gates = gates.expand_as(inputs)
    return gates, dim
