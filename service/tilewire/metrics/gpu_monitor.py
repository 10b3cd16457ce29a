"""Reads a GPU's utilization, memory and power through NVML or amdsmi.

It runs in its own process, so a management library that is slow, hangs or crashes does not affect requests.
"""

import logging
import os
import select
import socket
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewire.logs import log_event
from tilewire.metrics.families import GPU_MEMORY_TOTAL, GPU_MEMORY_USED, GPU_POWER, GPU_UTILIZATION, open_registry
from tilewire.metrics.shared_registry import MetricFamily
from tilewire.pool.channel import Channel
from tilewire.pool.subprocesses import join_parent, receive_start_message, spawn_child

_INTERVAL_S = 1

Sensors = Mapping[MetricFamily, Callable[[], float]]


class GpuInfo(NamedTuple):
    backend: str
    ordinal: int
    pci_address: str
    """The libraries number GPUs in their own order, and ignore the `*_VISIBLE_DEVICES` variables."""


def watch_gpu(gpu: GpuInfo, metrics_descriptor: int, metrics_row: int) -> socket.socket:
    """Monitor `gpu` until the returned socket is closed. Its gauges are in `metrics_row`, and are cleared with it."""
    _, child_socket = spawn_child(__name__)
    Channel(child_socket).send((gpu, metrics_row), [metrics_descriptor])
    return child_socket


def _open_nvml_sensors(pci_address: str) -> Sensors:
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_address)
    return {
        GPU_UTILIZATION: lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        GPU_MEMORY_USED: lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
        GPU_MEMORY_TOTAL: lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        GPU_POWER: lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    }


def _open_amdsmi_sensors(pci_address: str) -> Sensors:
    # ROCm installs amdsmi outside sys.path. Only this process adds it, or torch would use it to count GPUs.
    sys.path.append(f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/share/amd_smi")
    import amdsmi

    amdsmi.amdsmi_init()
    handle = amdsmi.amdsmi_get_processor_handle_from_bdf(pci_address)
    # A missing sensor reads as "N/A", for which `float` raises.
    return {
        GPU_UTILIZATION: lambda: float(amdsmi.amdsmi_get_gpu_activity(handle)["gfx_activity"]) / 100,
        GPU_MEMORY_USED: lambda: amdsmi.amdsmi_get_gpu_memory_usage(handle, amdsmi.AmdSmiMemoryType.VRAM),
        GPU_MEMORY_TOTAL: lambda: amdsmi.amdsmi_get_gpu_memory_total(handle, amdsmi.AmdSmiMemoryType.VRAM),
        GPU_POWER: lambda: float(amdsmi.amdsmi_get_power_info(handle)["socket_power"]),
    }


def _poll_sensors(worker: Channel) -> None:
    (gpu, metrics_row), _ = receive_start_message(worker)
    registry = open_registry(worker.descriptors.popleft(), metrics_row)
    sensors = (_open_amdsmi_sensors if gpu.backend == "rocm" else _open_nvml_sensors)(gpu.pci_address)
    logged_failures: set[MetricFamily] = set()
    while True:
        for family, read_sensor in sensors.items():
            series = registry.get_series(family, str(gpu.ordinal))
            try:
                series.set(read_sensor())
            except Exception as error:  # Virtual machines and partitioned GPUs lack some sensors.
                series.clear()
                if family not in logged_failures:
                    logged_failures.add(family)
                    log_event("GPU sensor unavailable", logging.WARNING, metric=family.name, cause=repr(error))
        if select.select([worker], [], [], _INTERVAL_S)[0]:
            return


if __name__ == "__main__":
    parent = join_parent()
    try:
        _poll_sensors(parent)
    except Exception as error:
        log_event("GPU metrics unavailable", logging.WARNING, cause=repr(error), needs="nvidia-ml-py, or ROCm's amdsmi")
