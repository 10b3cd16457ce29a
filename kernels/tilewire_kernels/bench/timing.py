"""Times several implementations in interleaved rounds, so that throttling and noise affect all equally."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

Implementations = Mapping[str, Callable[[], Any]]
RoundTimer = Callable[[Implementations], dict[str, float]]

_GPU_DELAY_CYCLES = 400_000
_CACHE_FLUSH_BYTES = 256 << 20


def measure_medians(
    implementations: Implementations, time_round: RoundTimer, seconds_each: float = 0.04
) -> dict[str, float]:
    """Return each implementation's median seconds over 5 to 40 rounds in random order, after one warm-up round."""
    warm_up = time_round(implementations)
    round_count = min(max(int(seconds_each / statistics.mean(warm_up.values())), 5), 40)
    rng = random.Random(0)
    samples = [
        time_round(dict(rng.sample(list(implementations.items()), len(implementations)))) for _ in range(round_count)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in implementations}


def time_on_device(implementations: Implementations) -> dict[str, float]:
    """Return the GPU seconds of one call of each implementation, with a cold L2 cache."""
    events = {}
    for name, call in implementations.items():
        events[name] = start, stop = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        # The GPU sleeps while the host queues the call, so the measurement excludes Python overhead.
        torch.cuda._sleep(_GPU_DELAY_CYCLES)
        _get_flush_buffer().amax()  # Flush by reading, which leaves no dirty cache lines to write back.
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return {name: start.elapsed_time(stop) / 1e3 for name, (start, stop) in events.items()}


def time_wall_clock(implementations: Implementations, call_count: int = 1) -> dict[str, float]:
    seconds = {}
    for name, call in implementations.items():
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds[name] = (time.perf_counter() - start) / call_count
    return seconds


def measure_copy_bandwidth(device: torch.device) -> float:
    """Return the bytes per second that PyTorch's copy reads and writes: the upper bound for memory-bound kernels."""
    source = torch.rand(1 << (25 if device.type == "cpu" else 28), device=device)
    destination = torch.empty_like(source)
    time_round = time_wall_clock if device.type == "cpu" else time_on_device
    return 2 * source.nbytes / measure_medians({"copy": lambda: destination.copy_(source)}, time_round)["copy"]


@cache
def _get_flush_buffer() -> torch.Tensor:
    return torch.zeros(_CACHE_FLUSH_BYTES // 4, device="cuda")
