"""The service on a real GPU: transfers, their overlap, running out of memory, and a fault."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save

from tests.service.harness import Service, make_fault_environment, wait_until
from tests.service.raw import hold_job
from tests.service.uninitialized_output_cases import collect_values_with_unchecked_indices

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu_service(job_log_path):
    flags = ("--device", "auto", "--workers", 1, "--http-workers", 2, "--max-elements", 1 << 50)
    with Service(*flags, env=make_fault_environment(job_log_path)) as service:
        yield service


def test_kernels_come_from_the_pack_without_triton(gpu_service):
    for operation, request, expected in [
        ("copy", {"x": [[1, 2], [3, 4]], "permute": [1, 0]}, [1, 3, 2, 4]),
        ("reduce", {"x": [[1, 2], [3, 4]], "dims": [1]}, [3, 7]),
        ("attention", {"q": [[0]], "k": [[1], [2]], "v": [[1], [3]]}, [2]),
    ]:
        assert gpu_service.http.post(f"/v1/{operation}", json=request).json()["outputs"]["out"]["data"] == expected
    (worker,) = gpu_service.list_workers()
    assert worker["backend"] in ("cuda", "rocm")
    assert "libtriton" not in Path(f"/proc/{worker['pid']}/maps").read_text()


def test_overlapping_requests_each_get_their_own_bytes(gpu_service):
    def check_transpose(seed):
        rng = np.random.default_rng(seed)
        x = rng.integers(1 << 31, size=(rng.choice([0, 1, 33, 700, 5000, 11_000]), 1001), dtype=np.int32)
        response = gpu_service.http.post("/v1/copy?permute=1,0", content=save({"x": x}))
        np.testing.assert_array_equal(load(response.content)["out"], x.T)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check_transpose, range(48)))


def test_no_output_is_left_as_it_was_or_read_from_outside(gpu_service):
    assert collect_values_with_unchecked_indices(gpu_service) <= set(range(9))


def test_running_out_of_memory_spares_the_worker_and_its_state(gpu_service):
    before = gpu_service.list_workers()[0]["pid"]
    gpu_service.http.put("/v1/tensors/kept", json={"data": [1, 2, 3]}).raise_for_status()
    # This reshape needs a dense copy, of 4 TiB.
    view = [{"broadcast": [1 << 39, 2]}, {"reshape": [-1]}, {"slice": [[0, 4]]}]
    response = gpu_service.http.post("/v1/copy", json={"x": {"data": [1, 2], "view": view}})
    assert (response.status_code, response.json()["code"]) == (507, "out_of_memory")
    assert gpu_service.http.post("/v1/copy", json={"x": {"ref": "kept"}}).json()["outputs"]["out"]["data"] == [1, 2, 3]
    assert gpu_service.list_workers()[0]["pid"] == before


def test_a_gpu_that_is_really_full_is_507_too(gpu_service):
    """The service's accounting allows this copy of 90% of the GPU's memory, but another process holds 20%."""
    import torch

    before, (_, total) = gpu_service.list_workers()[0]["pid"], torch.cuda.mem_get_info()
    occupied = torch.empty(total // 5, dtype=torch.uint8, device="cuda")
    view = [{"broadcast": [total * 9 // 80, 2]}, {"reshape": [-1]}, {"slice": [[0, 4]]}]
    response = gpu_service.http.post("/v1/copy", json={"x": {"data": [1, 2], "view": view}})
    del occupied
    torch.cuda.empty_cache()
    assert (response.status_code, "no memory left" in response.text) == (507, True)
    assert gpu_service.http.post("/v1/copy", json={"x": [5]}).json()["outputs"]["out"]["data"] == [5]
    assert gpu_service.list_workers()[0]["pid"] == before


def test_a_killed_worker_fails_its_request_and_is_replaced(gpu_service, job_log_path):
    with hold_job(gpu_service, job_log_path) as running:
        os.kill(gpu_service.list_workers()[0]["pid"], signal.SIGKILL)
        started_at = time.monotonic()
        assert running.read_response().status == 503
    print(f"503 {time.monotonic() - started_at:.2f} s after the kill")
    wait_until(gpu_service.is_ready)


def test_a_fault_replaces_the_worker_and_loses_its_state(gpu_service):
    gpu_service.http.put("/v1/tensors/doomed", json={"data": [1]}).raise_for_status()
    before, started_at = gpu_service.list_workers()[0]["pid"], time.monotonic()
    response = gpu_service.http.post("/v1/copy", json={"x": [1]}, headers={"X-Request-Id": "gpu-fault"})
    print(f"{response.status_code} after {time.monotonic() - started_at:.2f} s")
    assert response.status_code == 503
    assert not gpu_service.is_ready()
    wait_until(gpu_service.is_ready)
    print(f"ready again after {time.monotonic() - started_at:.2f} s")
    assert gpu_service.list_workers()[0]["pid"] != before
    lost = gpu_service.http.post("/v1/copy", json={"x": {"ref": "doomed"}})
    assert lost.status_code == 410
    assert "GPU had a fault" in lost.json()["error"]
    assert gpu_service.http.post("/v1/copy", json={"x": [5]}).json()["outputs"]["out"]["data"] == [5]
