"""Full queues, clients that disconnect, and timeouts."""

import os
import signal
from contextlib import ExitStack

import pytest
from numpy.testing import assert_array_equal

from tests.service.harness import make_fault_environment, wait_until
from tests.service.raw import (
    RawSocketClient,
    X,
    build_copy_request,
    build_post_request,
    build_request_head,
    hold_job,
    make_random_matrix,
    release_job,
)


@pytest.fixture(autouse=True)
def _check_worker_survives(low_limit_service):
    (before,) = low_limit_service.list_workers()
    yield
    wait_until(lambda: not low_limit_service.list_workers()[0]["queued"])
    assert low_limit_service.list_workers()[0]["pid"] == before["pid"]


def test_a_full_queue_gives_429_before_the_body_and_status_routes_still_respond(low_limit_service, job_log_path):
    with ExitStack() as stack:
        clients = [stack.enter_context(hold_job(low_limit_service, job_log_path))]
        clients += [stack.enter_context(RawSocketClient(low_limit_service, build_copy_request(X))) for _ in range(3)]
        wait_until(lambda: low_limit_service.list_workers()[0]["queued"] == 4)
        response = stack.enter_context(
            RawSocketClient(low_limit_service, build_request_head("/v1/copy", 1 << 20))
        ).read_response()
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert "--max-queued-requests" in response.error
        assert [low_limit_service.http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [
            200
        ] * 3
        assert low_limit_service.list_workers()[0]["queued"] == 4
        release_job(job_log_path)
        for client in clients:
            assert_array_equal(client.read_response().out, X)


def test_the_queue_is_bounded_in_bytes_and_a_connection_is_reusable_after_429(low_limit_service):
    request = build_copy_request(x := make_random_matrix(30 << 20))
    with (
        RawSocketClient(low_limit_service, request[: 10 << 20]) as first,
        RawSocketClient(low_limit_service, request) as second,
    ):
        response = second.read_response()
        assert (response.status, "--max-queued-bytes" in response.error) == (429, True)
        first.send(request[10 << 20 :])
        assert_array_equal(first.read_response().out, x)
        second.send(request)
        assert_array_equal(second.read_response().out, x)


@pytest.mark.parametrize("nbytes", [1 << 10, 64 << 10, 1 << 20])
def test_queued_work_never_runs_once_its_client_has_disconnected(low_limit_service, job_log_path, nbytes):
    disconnect_count = low_limit_service.read_metric("tilewire_requests_total", status="499")
    with hold_job(low_limit_service, job_log_path) as first:
        with RawSocketClient(low_limit_service, build_copy_request(make_random_matrix(nbytes), X_Request_Id="left")):
            wait_until(lambda: low_limit_service.list_workers()[0]["queued"] == 2)
        wait_until(lambda: low_limit_service.read_metric("tilewire_requests_total", status="499") > disconnect_count)
        release_job(job_log_path)
        assert first.read_response().status == 200
    wait_until(lambda: not low_limit_service.list_workers()[0]["queued"])
    assert "left" not in job_log_path.read_text()


def test_a_write_never_runs_if_its_client_disconnected_before_it_was_read(low_limit_service):
    """It could otherwise overwrite a later write."""
    (http_pid,) = low_limit_service.list_pids("tilewire.api")
    for _ in range(20):
        disconnect_count = low_limit_service.read_metric("tilewire_requests_total", status="499")
        os.kill(http_pid, signal.SIGSTOP)
        try:
            RawSocketClient(low_limit_service, build_post_request("/v1/copy?store_as=abandoned", {"x": [1]})).close()
        finally:
            os.kill(http_pid, signal.SIGCONT)
        wait_until(lambda: low_limit_service.read_metric("tilewire_requests_total", status="499") > disconnect_count)  # noqa: B023
        assert low_limit_service.http.get("/v1/tensors/abandoned").status_code == 404


def test_a_timeout_in_the_queue_reports_that_nothing_ran(low_limit_service, job_log_path):
    with hold_job(low_limit_service, job_log_path) as first:
        response = low_limit_service.http.post("/v1/copy", json={"x": [1], "store_as": "late", "timeout_s": 0.1})
        assert response.status_code == 504
        assert "never ran, so nothing was written" in response.json()["error"]
        release_job(job_log_path)
        assert first.read_response().status == 200
    assert low_limit_service.http.get("/v1/tensors/late").status_code == 404


@pytest.mark.parametrize(("extra", "message"), [({}, "writes nothing"), ({"store_as": "t"}, "write may have happened")])
def test_a_timeout_while_running_reports_whether_a_write_may_have_happened(
    low_limit_service, job_log_path, extra, message
):
    with hold_job(
        low_limit_service, job_log_path, build_post_request("/v1/copy?timeout_s=1", {"x": [1], **extra})
    ) as client:
        response = client.read_response()
    assert (response.status, message in response.error) == (504, True)


def test_an_abandoned_job_keeps_its_block_until_the_worker_is_done_with_it(low_limit_service, job_log_path):
    request = build_copy_request(x := make_random_matrix(30 << 20))
    with (
        hold_job(low_limit_service, job_log_path, request) as disconnected_client,
        RawSocketClient(low_limit_service) as client,
    ):
        disconnected_client.close()
        wait_until(lambda: not low_limit_service.read_metric("tilewire_active_requests"))
        client.send(request)
        assert client.read_response().status == 429
        release_job(job_log_path)
        wait_until(lambda: not low_limit_service.list_workers()[0]["queued"])
        client.send(request)
        assert_array_equal(client.read_response().out, x)


def test_no_http_process_gives_work_to_a_worker_that_another_keeps_busy(start_service, job_log_path):
    service, processes = (
        start_service("--workers", 2, "--http-workers", 2, env=make_fault_environment(job_log_path)),
        set(),
    )
    with hold_job(service, job_log_path):
        while len(processes) < 2:
            with RawSocketClient(service, build_copy_request(X, "?timeout_s=10")) as client:
                response = client.read_response()
            assert_array_equal(response.out, X)
            processes.add(response.headers["x-request-id"].partition("-")[0])
