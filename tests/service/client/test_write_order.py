"""A delayed or repeated write never overwrites a later one, and is never applied twice."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from safetensors.numpy import load, save

from tests.service.client.relay import Relay
from tests.service.harness import Service, make_fault_environment, wait_until
from tests.service.raw import RawSocketClient, build_post_request, hold_job
from tilewire import AsyncClient, Client, Pipeline, Ref, errors

ONE, TWO = np.float32([1]), np.float32([2])
ADD_ONE = {"x": [1], "out": {"ref": "x"}, "mode": "add"}


@pytest.fixture(scope="module")
def service(job_log_path):
    """Each forwarded request opens a new connection, so the two HTTP processes both get some."""
    flags = ("--http-workers", 2, "--api-key", "first", "--api-key", "second", "--watchdog-s", 600)
    with Service(*flags, key="first", env=make_fault_environment(job_log_path)) as running:
        yield running


@pytest.fixture
def relay(service):
    with Relay(service) as running:
        yield running


@pytest.fixture
def space():
    return secrets.token_hex(8)


@pytest.fixture
def client(connect, relay, space):
    return connect(relay.url, "first", space=space)


@pytest.fixture
def direct_client(service, space):
    with Client(service.url, "first", space=space) as client:
        yield client


@pytest.fixture
def post_with_key(service, space):
    def post_request(key, path, api_key="first", space=space, **body):
        headers = {"Idempotency-Key": key, "Tilewire-Space": space, "Authorization": f"Bearer {api_key}"}
        return httpx.post(service.url + path, headers=headers, trust_env=False, timeout=60, **body)

    return post_request


@pytest.mark.parametrize("fault", ["disconnect", "bad_gateway"])
def test_a_retried_write_does_not_overwrite_a_later_one(client, relay, fault):
    relay.faults = [fault]
    client.put_tensor("x", ONE)
    client.put_tensor("x", TWO)
    assert relay.deliver_delayed() == [412]
    assert client.get_tensor("x") == 2


def test_a_retried_write_does_not_overwrite_that_of_another_client(client, direct_client, relay):
    relay.faults = ["disconnect"]
    client.put_tensor("x", ONE)
    direct_client.put_tensor("x", TWO)
    relay.deliver_delayed()
    assert client.get_tensor("x") == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda client: client.put_tensor("x", ONE),
        lambda client: client.put_zeros("x", [1], "float32"),
        lambda client: client.delete_tensor("x"),
        lambda client: client.copy(ONE, store_as="x"),
        lambda client: client.copy(ONE, out=Ref("x"), mode="add"),
    ],
    ids=["put", "zeros", "delete", "store_as", "add"],
)
def test_a_failed_write_does_not_overwrite_a_later_one(connect, relay, space, write):
    client = connect(relay.url, "first", retries=0)
    relay.faults = ["disconnect"]
    with pytest.raises(errors.Unavailable):
        write(client.in_space(space))
    client.in_space(space).put_tensor("x", TWO)
    assert relay.deliver_delayed() == [412]
    assert client.in_space(space).get_tensor("x") == 2


def test_a_timed_out_write_does_not_overwrite_a_later_one(client, relay):
    relay.faults = ["stall"]
    with pytest.raises(errors.TimedOut):
        client.copy(ONE, store_as="x", timeout_s=0.1)
    client.put_tensor("x", TWO)
    assert relay.deliver_delayed() == [412]
    assert client.get_tensor("x") == 2


def test_a_cancelled_write_does_not_overwrite_a_later_one(relay, direct_client, space):
    async def cancel_then_write():
        async with AsyncClient(relay.url, "first", space=space) as client:
            task = asyncio.create_task(client.put_tensor("x", ONE))
            await asyncio.to_thread(wait_until, lambda: relay.delayed)
            task.cancel()
            await client.put_tensor("x", TWO)

    relay.faults = ["stall"]
    asyncio.run(cancel_then_write())
    assert relay.deliver_delayed() == [412]
    assert direct_client.get_tensor("x") == 2


def test_a_delayed_append_does_not_truncate_the_cache(client, relay):
    token = np.ones((1, 1, 1, 16), np.float32)
    client.create_cache("c", 1, 16, "float32")
    relay.faults = ["disconnect"]
    for position in range(3):
        client.attention(token, token, token, cache="c", position=position)
    relay.deliver_delayed()
    assert client.get_cache("c")["length"] == 3


def test_a_concurrent_write_survives_the_failure_of_another_thread(relay, space):
    relay.faults = [resume := threading.Event(), "disconnect"]
    with Client(relay.url, "first", space=space, retries=0) as client, ThreadPoolExecutor() as threads:
        slow_write = threads.submit(client.put_tensor, "slow", ONE)
        wait_until(lambda: relay.delayed)
        with pytest.raises(errors.Unavailable):
            client.put_tensor("x", ONE)
        client.put_tensor("x", TWO)
        resume.set()
        slow_write.result()
        relay.deliver_delayed()
        assert (client.get_tensor("slow"), client.get_tensor("x")) == (1, 2)


def test_concurrent_adds_are_each_applied_once(relay, space):
    with Client(relay.url, "first", space=space, retries=20) as client, ThreadPoolExecutor(8) as threads:
        client.put_zeros("x", [1], "float32")
        relay.faults = ["disconnect", None, "drop_response", "bad_gateway", None] * 4
        list(threads.map(lambda index: client.copy(ONE * 2**index, out=Ref("x"), mode="add"), range(20)))
        relay.deliver_delayed()
        assert client.get_tensor("x") == 2**20 - 1


FORK_SCRIPT = """
import os, sys, tilewire
client = tilewire.Client(sys.argv[1], "first", space=sys.argv[2], retries=0)
def put_and_fail(name):
    try:
        client.put_tensor(name, [1])
    except tilewire.errors.Unavailable:
        pass
put_and_fail("inherited")
if not os.fork():
    client.put_tensor("inherited", [2])
    put_and_fail("child")
    client.put_tensor("child", [2])
    os._exit(0)
os.wait()
client.put_tensor("parent", [2])
"""


def test_writes_stay_ordered_across_a_fork(relay, direct_client, space):
    relay.faults = ["disconnect", None, "disconnect"]
    subprocess.run([sys.executable, "-c", FORK_SCRIPT, relay.url, space], check=True)
    assert relay.deliver_delayed() == [412, 412]
    assert [direct_client.get_tensor(name) for name in ("inherited", "child", "parent")] == [2, 2, 2]


def test_a_retry_gets_the_response_of_the_first_attempt(client, relay):
    client.put_tensor("x", ONE)
    steps = Pipeline()
    steps.copy(Ref("x"), store_as="previous")
    steps.copy(ONE, out=Ref("x"), mode="add")
    steps.copy(Ref("previous").broadcast(1 << 16))  # Larger than the first response block, so the job is resubmitted.
    relay.faults = ["drop_response"]
    np.testing.assert_array_equal(client.pipeline(steps), np.ones(1 << 16))
    assert client.get_tensor("x") == 2
    relay.faults = ["drop_response"]
    assert client.delete_tensor("x") == {"deleted": "x"}


def test_a_response_too_large_to_keep_gives_an_error_and_no_second_write(client, relay):
    client.put_tensor("x", ONE)
    steps = Pipeline()
    steps.copy(ONE, out=Ref("x"), mode="add")
    steps.copy(Ref("x").broadcast(1 << 21))
    relay.faults = ["drop_response"]
    with pytest.raises(errors.Conflict, match="already applied"):
        client.pipeline(steps)
    assert client.get_tensor("x") == 2


def test_an_idempotency_key_applies_a_write_once_on_v1(post_with_key, direct_client):
    direct_client.put_tensor("x", ONE)
    body = {"steps": [{"copy": ADD_ONE}, {"copy": {"x": {"ref": "x"}}}]}
    responses = [post_with_key("k", "/v1/pipeline", json=body).json() for _ in range(6)]
    assert [response["outputs"]["out"]["data"] for response in responses] == [[2]] * 6
    assert post_with_key("other", "/v1/pipeline", json=body).json()["outputs"]["out"]["data"] == [3]


def test_an_idempotency_key_applies_a_write_once_on_v2(post_with_key, direct_client):
    direct_client.put_tensor("x", ONE)
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]
    body = {"id": "a", "inputs": inputs, "parameters": {"out": "x", "mode": "add"}}
    first, second = (post_with_key("k", "/v2/models/copy/infer", json=body) for _ in range(2))
    assert (first.status_code, first.content) == (200, second.content)
    assert direct_client.get_tensor("x") == 2


@pytest.mark.parametrize("size", [1, 1 << 18])
def test_an_idempotency_key_is_rejected_on_a_different_request(post_with_key, direct_client, size):
    ones, twos = (save({"x": np.full(size, value, np.float32)}) for value in (1, 2))
    assert load(post_with_key("k", "/v1/copy?store_as=x", content=ones).content) == {}
    for path, body in ("/v1/copy?store_as=x", twos), ("/v1/copy?store_as=y", ones):
        response = post_with_key("k", path, content=body)
        assert (response.status_code, response.json()["error"].startswith("Idempotency-Key")) == (422, True)
    assert [tensor["name"] for tensor in direct_client.list_tensors()["tensors"]] == ["x"]
    assert direct_client.get_tensor("x").max() == 1


def test_a_failed_write_is_not_recorded(post_with_key, direct_client):
    assert post_with_key("k", "/v1/copy", json=ADD_ONE).status_code == 404
    direct_client.put_tensor("x", ONE)
    assert post_with_key("k", "/v1/copy", json=ADD_ONE).status_code == 200
    assert direct_client.get_tensor("x") == 2


def test_idempotency_keys_are_scoped_by_api_key_and_space(post_with_key, service, space):
    for api_key, name in ("first", space), ("second", space), ("first", f"{space}-other"):
        with Client(service.url, api_key, space=name) as client:
            client.put_tensor("x", ONE)
            post_with_key("k", "/v1/copy", api_key, name, json=ADD_ONE).raise_for_status()
            assert client.get_tensor("x") == 2


@pytest.mark.parametrize("first_is_abandoned", [False, True])
def test_duplicates_that_are_queued_together_apply_once(
    service, job_log_path, direct_client, space, first_is_abandoned
):
    direct_client.put_tensor("x", ONE)
    headers = {"Authorization": "Bearer first", "Tilewire-Space": space}
    request = build_post_request("/v1/copy", ADD_ONE, Idempotency_Key="k", **headers)
    with ExitStack() as stack:
        with hold_job(service, job_log_path, build_post_request("/v1/copy", {"x": [1]}, **headers)):
            clients = []
            for count in range(2, 5):
                clients.append(stack.enter_context(RawSocketClient(service, request)))
                wait_until(lambda count=count: service.list_workers()[0]["queued"] == count)
            if first_is_abandoned:
                clients.pop(0).close()
        assert {client.read_response().status for client in clients} == {200}
    assert direct_client.get_tensor("x") == 2


@pytest.mark.parametrize(
    "header", [{"Idempotency-Key": ""}, {"Idempotency-Key": "k" * 256}, {"Tilewire-Session": "id"}]
)
def test_a_malformed_header_is_rejected(service, header):
    response = service.http.put("/v1/tensors/never", json=[1], headers=header)
    assert (response.status_code, response.json()["error"].split(":")[0]) == (422, *header)


def test_a_replacement_worker_rejects_a_delayed_write(service, relay, space):
    with Client(relay.url, "first", space=space) as client:
        relay.faults = ["disconnect"]
        client.put_tensor("x", ONE)
        client.put_tensor("x", TWO)
        (worker,) = service.list_workers()
        os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: service.list_workers()[0]["restarts"] > worker["restarts"])
        wait_until(lambda: all(httpx.get(f"{service.url}/readyz", trust_env=False).is_success for _ in range(8)))
        assert relay.deliver_delayed() == [412]
        with pytest.raises(errors.Lost):
            client.get_tensor("x")


def test_the_client_does_not_retry_a_request_that_crashed_its_worker(start_service, job_log_path):
    service = start_service("--workers", 2, env=make_fault_environment(job_log_path))
    with Client(service.url) as client, ThreadPoolExecutor() as threads:
        client._headers += b"x-request-id: hold-crash\r\n"
        call = threads.submit(client.copy, ONE)
        try:
            wait_until(lambda: "hold-crash" in job_log_path.read_text())
            (busy_worker,) = [worker for worker in service.list_workers() if worker["queued"]]
            os.kill(busy_worker["pid"], signal.SIGKILL)
            with pytest.raises(errors.Unavailable, match="had started"):
                call.result(20)
            assert job_log_path.read_text().count("hold-crash") == 1
        finally:
            job_log_path.write_text("")


def test_the_client_does_not_retry_a_request_that_tripped_the_watchdog(start_service, job_log_path):
    service = start_service("--workers", 2, "--watchdog-s", 3, env=make_fault_environment(job_log_path))
    with Client(service.url) as client, pytest.raises(errors.Unavailable, match="watchdog"):  # noqa: PT012
        client._headers += b"x-request-id: sleep-600\r\n"
        client.copy(ONE)
    assert job_log_path.read_text().count("sleep-600") == 1
