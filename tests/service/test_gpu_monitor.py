"""GPU metrics, on a real GPU and through fakes of the vendors' libraries."""

import os

import pytest

from tests.service.harness import wait_until
from tilewire.metrics.families import open_registry
from tilewire.metrics.gpu_monitor import GpuInfo, watch_gpu
from tilewire.pool.arena import create_memory_file

PCI_ADDRESS = "0000:c5:00.0"
NVML = f"""
from types import SimpleNamespace as Reading
nvmlInit = lambda: None
nvmlDeviceGetHandleByPciBusId = {{"{PCI_ADDRESS}": "handle"}}.__getitem__
nvmlDeviceGetUtilizationRates = lambda handle: Reading(gpu=75, memory=5)
nvmlDeviceGetMemoryInfo = lambda handle: Reading(used=3 << 30, total=80 << 30)
nvmlDeviceGetPowerUsage = lambda handle: 350_000
"""
AMDSMI = f"""
from enum import Enum
AmdSmiMemoryType = Enum("AmdSmiMemoryType", "VRAM GTT")
amdsmi_init = lambda: None
amdsmi_get_processor_handle_from_bdf = {{"{PCI_ADDRESS}": "handle"}}.__getitem__
amdsmi_get_gpu_activity = lambda handle: dict(gfx_activity=75, umc_activity=5)
amdsmi_get_gpu_memory_usage = lambda handle, kind: 3 << 30
amdsmi_get_gpu_memory_total = lambda handle, kind: 80 << 30
amdsmi_get_power_info = lambda handle: dict(socket_power=350, average_socket_power="N/A")
"""
READINGS = {
    "tilewire_gpu_utilization_ratio": 0.75,
    "tilewire_gpu_memory_used_bytes": 3 << 30,
    "tilewire_gpu_memory_total_bytes": 80 << 30,
    "tilewire_gpu_power_watts": 350,
}


@pytest.fixture
def start_monitor(tmp_path, monkeypatch):
    """Monitors GPU 2 through a fake library with the given source. Returns a function that reads its gauges."""
    monitor_sockets = []

    def start_fake_monitor(backend, source):
        (tmp_path / "share/amd_smi").mkdir(parents=True)
        (tmp_path / ("share/amd_smi/amdsmi.py" if backend == "rocm" else "pynvml.py")).write_text(source)
        monkeypatch.setenv("ROCM_PATH", str(tmp_path))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        metrics = create_memory_file("metrics")
        registry = open_registry(metrics, 0)
        monitor_sockets.append(watch_gpu(GpuInfo(backend, 2, PCI_ADDRESS), metrics, 1))
        os.close(metrics)
        return lambda: {
            s.name: s.value for family in registry.collect() for s in family.samples if s.labels["gpu"] == "2"
        }

    yield start_fake_monitor
    for monitor_socket in monitor_sockets:
        monitor_socket.close()


@pytest.mark.parametrize(("backend", "library"), [("cuda", NVML), ("rocm", AMDSMI)], ids=["nvml", "amdsmi"])
def test_readings_come_in_base_units(start_monitor, backend, library):
    read_gauges = start_monitor(backend, library)
    wait_until(lambda: len(read_gauges()) == len(READINGS))
    assert read_gauges() == READINGS


def test_only_a_failing_sensor_is_omitted(start_monitor):
    fails_later = """
loads = iter([75, 75])
amdsmi_get_gpu_activity = lambda handle: dict(gfx_activity=next(loads, "N/A"))
"""
    read_gauges = start_monitor("rocm", AMDSMI + fails_later)
    wait_until(lambda: len(read_gauges()) == len(READINGS))
    wait_until(lambda: READINGS.keys() - read_gauges().keys() == {"tilewire_gpu_utilization_ratio"})


def test_a_library_that_does_not_load_is_logged(start_monitor, capfd):
    read_gauges = start_monitor("rocm", "raise OSError('no libamd_smi.so')")
    assert "no libamd_smi.so" in wait_until(lambda: capfd.readouterr().err)
    assert read_gauges() == {}


@pytest.mark.gpu
def test_a_real_gpu_reports_its_metrics(start_service):
    import torch

    service = start_service("--device", "auto", "--workers", 1)
    assert 10 < wait_until(lambda: service.read_metric("tilewire_gpu_power_watts", gpu="0"), timeout_s=10) < 2000
    total = service.read_metric("tilewire_gpu_memory_total_bytes")
    assert total == pytest.approx(torch.cuda.get_device_properties(0).total_memory, rel=0.05)
    assert 0 < service.read_metric("tilewire_gpu_memory_used_bytes") < total
    assert 'tilewire_gpu_utilization_ratio{gpu="0"}' in service.http.get("/metrics").text
