"""Clocks and peak memory."""

import ctypes
import itertools
import re
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], Any]
SAMPLE_SECONDS = 0.005  # calls are repeated back to back for at least this long
SLOW_SECONDS = 2  # a slower call is only timed twice


def seconds(call: Call, device: str, repeats: int = 1) -> float:
    """Per call, from an idle device until it is idle again."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def in_turn(calls: list[Call]) -> Call:
    """Rotates through the same call on copies of the input, so that no cache holds it."""
    following = itertools.cycle(calls).__next__
    return calls[0] if len(calls) == 1 else lambda: following()()


def race(calls: dict[str, Call], device: str, budget: float) -> dict[str, dict[str, float]]:
    """Times the calls in turn. Each gets 2 to 25 samples, in about `budget` seconds."""
    once = {name: seconds(call, device) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [t] * (t > SLOW_SECONDS) for name, t in once.items()}
    for lap in range(25):
        for name, call in calls.items():
            if (
                lap < (1 if once[name] > SLOW_SECONDS else 3)
                or lap * (once[name] + SAMPLE_SECONDS) < budget
            ):
                if once[name] < 0.05:
                    call()  # the contender before may have left its own threads spinning
                repeats = int(SAMPLE_SECONDS / once[name]) + 1
                samples[name].append(seconds(call, device, repeats))
    found = {}
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, method="inclusive")
        found[name] = {
            "ms": median * 1e3,
            "best_ms": min(times) * 1e3,
            "spread": (high - low) / median,
        }
        if device == "cuda":
            found[name]["latency_ms"] = 1e3 * min(seconds(calls[name], device) for _ in range(3))
    return found


def resident_bytes(field: str = "VmRSS", table: str = "/proc/self/status") -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path(table).read_text())[0])


def available_bytes() -> int:
    return resident_bytes("MemAvailable", "/proc/meminfo")


@contextmanager
def memory_cap(room: int) -> Iterator[None]:
    """Wanting too much memory raises an exception in here, where Linux would kill the process."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (resident_bytes("VmSize") + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def peak_bytes(call: Call, device: str) -> int:
    """How far memory rises during one call. On the CPU that is Linux's resident set."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes()
    call()
    return max(resident_bytes("VmHWM") - before, 0)
