"""Captures a sequence of launches as a CUDA or HIP graph, which the host then launches with one call."""

from collections.abc import Callable
from functools import partial

import torch

from tilewire_kernels import _launcher
from tilewire_kernels.runtime.backend import Backend
from tilewire_kernels.runtime.gpu import GpuBackend


def capture_graph(backend: Backend, launch: Callable[[], object]) -> Callable[[], object] | None:
    """Record what `launch` queues on the current stream, without running it, and return a function that replays it.

    Return None on the CPU, and if the launches cannot be captured. Launches that allocate temporary memory are among
    those, because a graph would keep using its address after torch has reused it.
    """
    if not isinstance(backend, GpuBackend) or backend.driver is None:
        return None
    stream, allocation_count = backend.get_stream(), _count_allocations(backend.device)
    try:
        graph = _launcher.capture_graph(backend.driver, stream, launch)
    except RuntimeError:  # If the cause is not the capture, the eager run that follows raises it again.
        return None
    if _count_allocations(backend.device) != allocation_count:
        return None
    return partial(_launcher.launch_graph, graph, stream)


def _count_allocations(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]["allocated"])
