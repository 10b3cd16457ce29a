"""The metrics of bytes, work, queues and restarts."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save

from tests.service.harness import Service, wait_until


@pytest.fixture(scope="module")
def service():
    with Service("--http-workers", 2) as running:
        yield running


def test_bytes_and_work_are_counted_by_operation(service):
    body = save({"a": np.ones((8, 16), np.float32), "b": np.ones((16, 4), np.float32)})
    responses = [service.http.post("/v1/matmul", content=body).raise_for_status() for _ in range(3)]
    assert service.http.post("/v1/matmul?no_such_option=1", content=body).status_code == 422
    expected = {
        "tilewire_received_bytes_total": 3 * len(body),
        "tilewire_sent_bytes_total": sum(len(response.content) for response in responses),
        "tilewire_kernel_flops_total": 3 * 2 * 8 * 16 * 4,
        "tilewire_kernel_bytes_total": 3 * 4 * (8 * 16 + 16 * 4 + 8 * 4),
        "tilewire_batch_size_count": 3,
        "tilewire_batch_size_sum": 3,
    }
    wait_until(lambda: {name: service.read_metric(name, op="matmul") for name in expected} == expected, timeout_s=10)
    stage_seconds = service.read_metric("tilewire_stage_duration_seconds_sum", op="matmul", stage="kernel")
    assert service.read_metric("tilewire_kernel_seconds_total", op="matmul") == pytest.approx(stage_seconds)


def test_a_broadcast_input_counts_once(service):
    service.http.post("/v1/copy", json={"x": {"data": [1, 2], "view": [{"broadcast": [100, 2]}]}}).raise_for_status()
    assert wait_until(lambda: service.read_metric("tilewire_kernel_bytes_total", op="copy")) == 4 * (2 + 200)


def test_gauges_follow_the_queue_of_a_stopped_worker(service):
    [worker] = service.list_workers()
    body = save({"x": np.ones(1 << 18, np.float32)})
    with ThreadPoolExecutor(3) as threads:
        os.kill(worker["pid"], signal.SIGSTOP)
        try:
            responses = [threads.submit(service.http.post, "/v1/reduce", content=body) for _ in range(3)]
            wait_until(lambda: service.read_metric("tilewire_queue_depth", worker="0") == 3)
            wait_until(lambda: service.read_metric("tilewire_active_requests") == 3)
            assert service.read_metric("tilewire_queued_bytes") >= 3 * len(body)
            wait_until(lambda: service.read_metric("tilewire_worker_up") == 0)
        finally:
            os.kill(worker["pid"], signal.SIGCONT)
    assert [response.result().status_code for response in responses] == [200] * 3
    gauges = ("tilewire_queue_depth", "tilewire_active_requests", "tilewire_queued_bytes", "tilewire_worker_up")
    wait_until(lambda: [service.read_metric(name) for name in gauges] == [0, 0, 0, 1])


def test_restarts_are_counted_from_zero(service):
    assert 'tilewire_restarts_total{process="worker"} 0' in service.http.get("/metrics").text
    os.kill(service.list_workers()[0]["pid"], signal.SIGKILL)
    wait_until(lambda: service.read_metric("tilewire_restarts_total", process="worker") == 1)
    wait_until(lambda: service.is_ready() and service.read_metric("tilewire_worker_up") == 1)
    assert service.read_metric("tilewire_restarts_total", process="http") == 0
