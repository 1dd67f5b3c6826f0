"""Compile the shipped Triton configurations with no GPU, and fail on shared memory over a chip's limit, or on a
miscompile whose only remedy is slow code.

    python -m tests.compile_kernels [--all] [--quarter=N] [chip ...]

By default each chip gets the configurations that use the most shared memory. `--all` adds the other head sizes.
`--quarter` takes every fourth case, from the one of that number.
"""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

from seqmix.verify import registry
from tests.support import offline


def cases(chip, everything):
    for operator, entry in registry.entries().items():
        yield from ((f"{operator}, {name}", case) for name, case in entry.compiled(chip, everything))


def compile_case(job):
    chip, name, case = job
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "seqmix.*miscompiles")
        binaries = offline.binaries(chip, case)
    shared, limit = max(binary.metadata.shared for binary in binaries), offline.CHIPS[chip][1].shared_bytes
    verdict = "" if shared <= limit else " TOO MANY"
    print(f"{chip:7} {name:44} {len(binaries):2} kernels, {shared:6} of {limit} bytes{verdict}", flush=True)
    return shared <= limit


def main(arguments):
    chips = [name for name in arguments if not name.startswith("--")] or offline.CHIPS
    print(f"Triton {triton.__version__}")
    torch.set_num_threads(1)
    jobs = [(chip, *named) for chip in chips for named in cases(chip, "--all" in arguments)]
    jobs = next((jobs[n::4] for n in range(4) if f"--quarter={n}" in arguments), jobs)
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(compile_case, jobs))
    print(f"{passed} passed, {len(jobs) - passed} failed")
    return int(passed < len(jobs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
