"""Measuring a call, and the device's ceilings."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

REPEATS = 10
_FLUSH_BYTES = 2**28  # several times any L2 cache
# A card under load lowers its clock, which would count against whatever is timed next. So it rests for so many times as
# long as it worked, up to so many seconds.
_REST_FACTOR, _LONGEST_REST = 4, 0.6


class Timing(NamedTuple):
    kernel_ms: float | None  # the profiler's sum over a call's kernels, as a mean. None without a GPU.
    wall_ms: float  # from the call until the device is idle, as a median
    host_us: float | None  # until the call returns, as a median
    peak_mib: float | None  # beyond what was allocated before the call


class Ceilings(NamedTuple):
    bytes_per_second: float  # of a large copy, counting reads and writes
    flops: float  # of a large matrix product

    def floor_ms(self, size: float, flops: float) -> float:
        return 1e3 * max(size / self.bytes_per_second, flops / self.flops)


def kernel_times(call: Callable[[], object], repeats: int = REPEATS) -> dict[str, float]:
    """Each GPU kernel's mean milliseconds per call. Every call starts with none of its data in the L2 cache."""
    # No operator fills int16, so the flush has a kernel of its own, which the profile can leave out by name.
    flush = torch.empty(_FLUSH_BYTES // 2, dtype=torch.int16, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(repeats):
            flush.fill_(1)
            call()
        torch.cuda.synchronize()
    times = {event.key: event.self_device_time_total / repeats / 1e3 for event in profiler.key_averages()}
    flushes = [name for name in times if "FillFunctor<short>" in name]
    assert flushes, "the profile does not show the L2 flush, so its time cannot be left out"
    return {name: ms for name, ms in times.items() if ms and name not in flushes}


def measure(call: Callable[[], object], device: torch.device) -> Timing:
    with torch.autograd.set_multithreading_enabled(False):  # waking its thread can cost more than a call
        return _measure(call, device)


def _measure(call: Callable[[], object], device: torch.device) -> Timing:
    call()
    if device.type != "cuda":
        times: list[float] = []
        while len(times) < REPEATS and sum(times) < 2:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return Timing(None, statistics.median(times) * 1e3, None, None)
    call()
    torch.cuda.synchronize()
    kernel_ms = sum(kernel_times(call).values())
    torch.cuda.reset_peak_memory_stats()
    before, returned, finished = torch.cuda.memory_allocated(), [], []
    for _ in range(REPEATS):
        start = time.perf_counter()
        call()
        returned.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        finished.append(time.perf_counter() - start)
    peak_mib = (torch.cuda.max_memory_allocated() - before) / 2**20
    time.sleep(min(_REST_FACTOR * 2 * REPEATS * kernel_ms / 1e3, _LONGEST_REST))
    return Timing(kernel_ms, statistics.median(finished) * 1e3, statistics.median(returned) * 1e6, peak_mib)


def ceilings(device: torch.device) -> Ceilings:
    count, side, dtype = (2**28, 8192, torch.bfloat16) if device.type == "cuda" else (2**25, 1024, torch.float32)
    source, square = torch.randn(count, device=device), torch.randn(side, side, device=device, dtype=dtype)
    target = torch.empty_like(source)
    copy, product = measure(lambda: target.copy_(source), device), measure(lambda: square @ square, device)
    copy_ms, product_ms = copy.kernel_ms or copy.wall_ms, product.kernel_ms or product.wall_ms
    return Ceilings(2e3 * source.nbytes / copy_ms, 2e3 * side**3 / product_ms)
