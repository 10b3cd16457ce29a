"""Processes that die, hang or run out of memory, and the service's shutdown."""

import os
import resource
import signal
import socket
from pathlib import Path

import httpx
import pytest
from numpy.testing import assert_array_equal

from tests.service.harness import Service, make_fault_environment, wait_until
from tests.service.raw import RawSocketClient, X, build_copy_request, hold_job, release_job


@pytest.fixture(scope="module")
def faulty_service(job_log_path):
    with Service("--watchdog-s", 5, env=make_fault_environment(job_log_path)) as service:
        yield service


def store_tensor(service, name):
    service.http.put(f"/v1/tensors/{name}", json={"data": [1, 2]}).raise_for_status()


def read_tensor(service, name):
    return service.http.post("/v1/copy", json={"x": {"ref": name}})


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_listening(service):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", service.port))


def test_a_killed_worker_fails_its_requests_at_once_and_is_replaced(faulty_service, job_log_path):
    for name in ("lost", "stored-again", "deleted"):
        store_tensor(faulty_service, name)
    faulty_service.http.delete("/v1/tensors/deleted")
    (before,) = faulty_service.list_workers()
    with hold_job(faulty_service, job_log_path) as running:
        os.kill(before["pid"], signal.SIGKILL)
        running.socket.settimeout(3)  # Sooner than the watchdog would notice.
        response = running.read_response()
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    assert (faulty_service.is_ready(), faulty_service.http.get("/healthz").status_code) == (
        False,
        200,
    )
    assert read_tensor(faulty_service, "lost").status_code == 503

    wait_until(faulty_service.is_ready)
    (after,) = faulty_service.list_workers()
    assert (after["pid"] != before["pid"], after["restarts"]) == (True, before["restarts"] + 1)
    lost = read_tensor(faulty_service, "lost")
    assert (lost.status_code, "signal 9" in lost.json()["error"]) == (410, True)
    store_tensor(faulty_service, "stored-again")
    assert [read_tensor(faulty_service, name).status_code for name in ("stored-again", "deleted")] == [
        200,
        404,
    ]
    wait_until(lambda: not faulty_service.read_metric("tilewire_queued_bytes"), 5)


def test_the_watchdog_replaces_a_worker_that_hangs(faulty_service, job_log_path):
    store_tensor(faulty_service, "hung")
    with hold_job(faulty_service, job_log_path) as running:
        response = running.read_response()
    assert (response.status, "watchdog" in response.error) == (503, True)
    wait_until(faulty_service.is_ready)
    assert "watchdog" in read_tensor(faulty_service, "hung").json()["error"]


def test_a_replacement_that_never_gets_ready_is_replaced(faulty_service):
    (pid,) = faulty_service.list_pids("tilewire.worker")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}").exists())
    wait_until(lambda: faulty_service.list_pids("tilewire.worker"))
    (frozen,) = faulty_service.list_pids("tilewire.worker")
    os.kill(frozen, signal.SIGSTOP)
    wait_until(faulty_service.is_ready)
    assert not is_running(frozen)
    assert "not ready after" in faulty_service.read_log_text()


def test_a_bug_in_one_job_fails_only_that_job(faulty_service):
    store_tensor(faulty_service, "survivor")
    assert faulty_service.http.post("/v1/copy", json={"x": [1]}, headers={"X-Request-Id": "bug"}).status_code == 500
    assert read_tensor(faulty_service, "survivor").status_code == 200
    (entry,) = [entry for entry in faulty_service.read_log() if entry["event"] == "job failed"]
    assert (entry["request_ids"], "ZeroDivisionError" in entry["traceback"]) == (["bug"], True)


def test_running_out_of_memory_is_507_and_spares_the_state(faulty_service):
    store_tensor(faulty_service, "spared")
    pid = faulty_service.list_workers()[0]["pid"]
    soft_limit, hard_limit = resource.prlimit(pid, resource.RLIMIT_DATA)
    assert soft_limit != resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_DATA, (min(soft_limit, 4 << 30), hard_limit))
    # This reshape needs a dense copy, of 8 GiB.
    view = [{"broadcast": [1 << 29, 2]}, {"reshape": [-1]}, {"slice": [[0, 4]]}]
    response = faulty_service.http.post("/v1/copy", json={"x": {"dtype": "float64", "data": [1, 2], "view": view}})
    assert (response.status_code, response.json()["code"]) == (507, "out_of_memory")
    assert (
        read_tensor(faulty_service, "spared").status_code,
        faulty_service.list_workers()[0]["pid"],
    ) == (
        200,
        pid,
    )


def test_a_failed_cpp_allocation_is_507(faulty_service):
    response = faulty_service.http.post("/v1/copy", json={"x": [1]}, headers={"X-Request-Id": "bad-alloc"})
    assert (response.status_code, response.json()["code"]) == (507, "out_of_memory")


def test_state_outlives_an_http_process(faulty_service):
    store_tensor(faulty_service, "outlives")
    (pid,) = faulty_service.list_pids("tilewire.api")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    wait_until(lambda: httpx.get(f"{faulty_service.url}/readyz", timeout=60, trust_env=False).is_success)
    assert read_tensor(faulty_service, "outlives").json()["outputs"]["out"]["data"] == [1, 2]


def test_a_worker_that_keeps_dying_is_replaced_ever_more_slowly(faulty_service):
    for _ in range(2):
        (pid,) = wait_until(lambda: faulty_service.list_pids("tilewire.worker"))
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: not Path(f"/proc/{pid}").exists())
    wait_until(lambda: faulty_service.read_log()[-1]["event"] == "worker lost")
    *_, earlier, later = [
        entry["restart_in_s"] for entry in faulty_service.read_log() if entry["event"] == "worker lost"
    ]
    assert later == max(2 * earlier, 0.5)


def test_other_workers_go_on_and_take_what_had_not_started(start_service):
    service = start_service("--workers", 2)
    frozen = service.list_workers()[0]["pid"]
    os.kill(frozen, signal.SIGSTOP)
    with RawSocketClient(service, build_copy_request(X)) as queued:
        wait_until(lambda: service.list_workers()[0]["queued"])
        wait_until(lambda: not service.is_ready())
        assert [worker["state"] for worker in service.list_workers()] == ["unresponsive", "ready"]
        assert service.http.post("/v1/copy", json={"x": [1]}).status_code == 200
        os.kill(frozen, signal.SIGKILL)
        assert_array_equal(queued.read_response().out, X)


@pytest.mark.parametrize("to_every_process", [False, True])
def test_sigterm_drains_and_leaves_nothing(start_service, job_log_path, to_every_process):
    service = start_service(env=make_fault_environment(job_log_path))
    pids, request = service.list_pids(), build_copy_request(X, Expect="100-continue")
    with hold_job(service, job_log_path) as running, RawSocketClient(service, request[:-1]) as uploading:
        assert uploading.read_response().status == 100
        for pid in pids if to_every_process else [service.process.pid]:
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not is_listening(service))
        release_job(job_log_path)
        assert_array_equal(running.read_response().out, X)
        uploading.send(request[-1:])
        assert_array_equal(uploading.read_response().out, X)
        assert service.process.wait(30) == 0
    assert not any(map(is_running, pids))


def test_killing_the_parent_leaves_no_process_and_no_shared_memory(start_service, job_log_path):
    service = start_service(env=make_fault_environment(job_log_path))
    service.http.post("/v1/copy", json={"x": [1] * 100_000}).raise_for_status()
    pids = service.list_pids()
    assert len(pids) == 4
    # Memory that has no name goes with the last process that maps it.
    shared = [line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if " rw-s " in line]
    assert shared
    assert all(line.split()[5].startswith(("/memfd:", "anon_inode:")) for line in shared)
    with hold_job(service, job_log_path):
        service.process.kill()
        wait_until(lambda: not any(map(is_running, pids)), 15)
