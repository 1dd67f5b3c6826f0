"""Compiling a case's kernels into the caches on disk, without running them."""

from typing import Any

import seqmix
from seqmix.runtime.explain import plans_of
from seqmix.verify.cases import Case


def compile_case(case: Case) -> None:
    """Both directions."""
    if not case.operator.endswith("_step"):
        case = case.with_(**{name: x.detach().requires_grad_() for name, x in case.floats.items()})
    planned = plans_of(getattr(seqmix, case.operator), **case.arguments)
    plans: list[Any] = [x.plan for x in planned.values()]
    launches = [launch for plan in plans for launch in plan.launches]
    compiling = [launch.kernel.start_compiling() for launch in launches]
    for launch, future in zip(launches, compiling):
        if future is None:
            launch.kernel.compile(launch)[0][(1, 1, 1)]  # indexing builds the launcher too
        else:
            future.result()
