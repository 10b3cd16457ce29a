"""Connections, retries and deadlines, against a fake server."""

import asyncio
import os
import re
import socket
import ssl
import subprocess

import numpy as np
import pytest

from tests.service.client.fake_server import (
    DISCONNECT,
    DRAIN,
    NO_RESPONSE,
    RESPONSE_BODY,
    FakeServer,
    build_error_response,
    build_response,
)
from tests.service.harness import wait_until
from tilewire import AsyncClient, Client, Pipeline, Ref, errors
from tilewire.client.response import Response

X = np.ones(3, np.float32)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%b0\r\n\r\n" % b"".join(
    b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (RESPONSE_BODY[:5], RESPONSE_BODY[5:])
)
CLOSE_DELIMITED = b"HTTP/1.0 200 OK\r\n\r\n" + RESPONSE_BODY
AFTER_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n" + build_response()


def run_appending_pipeline(client):
    steps = Pipeline()
    steps.attention(X, X, X, cache="c", position=3)
    return client.pipeline(steps)


IDEMPOTENT_CALLS = {
    "read": lambda client: client.copy(Ref("x")),
    "append": lambda client: client.attention(X, X, X, cache="c", position=3),
    "get": lambda client: client.get_tensor("x"),
}
KEYED_CALLS = {
    "add": lambda client: client.copy(X, out=Ref("sum"), mode="add"),
    "store": lambda client: client.matmul(Ref("x"), Ref("w"), store_as="x"),
    "pipeline": run_appending_pipeline,
    "fork": lambda client: client.fork_cache("b", "a"),
    "delete": lambda client: client.delete_tensor("x"),
}


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("tilewire.client.session._INITIAL_BACKOFF_S", 0.001)


@pytest.mark.parametrize(
    "response_bytes", [CHUNKED, [CLOSE_DELIMITED, DISCONNECT], AFTER_CONTINUE], ids=["chunked", "closed", "100"]
)
def test_parses_responses_without_a_content_length(connect, response_bytes):
    with FakeServer(response_bytes, response_bytes) as server:
        client = connect(server.url, retries=0)
        assert client.copy(X).tolist() == client.copy(X).tolist() == [0, 1, 2]


@pytest.mark.parametrize("response_bytes", [build_response(), CHUNKED, AFTER_CONTINUE], ids=["sized", "chunked", "100"])
def test_a_response_can_be_split_at_any_offset(response_bytes):
    for size in range(1, len(response_bytes)):
        response, rest = Response(memoryview(bytearray(size))), response_bytes
        while not response.is_complete:
            nbytes = min(size, len(response.buffer), len(rest))
            response.buffer[:nbytes], rest = rest[:nbytes], rest[nbytes:]
            response.consume_bytes(nbytes)
        assert (response.status, bytes(response.body), rest) == (200, RESPONSE_BODY, b"")


@pytest.mark.parametrize(
    "failure",
    [DISCONNECT, [build_response()[:-1], DISCONNECT], build_error_response(503), build_response(502, b"<h1>Bad</h1>")],
)
def test_retries_after_an_unknown_outcome(connect, failure):
    for call in IDEMPOTENT_CALLS.values():
        with FakeServer(failure, build_response()) as server:
            assert call(connect(server.url)).tolist() == [0, 1, 2]
    for name, call in KEYED_CALLS.items():
        with FakeServer(failure, build_error_response(422)) as server, pytest.raises(errors.Invalid):
            call(connect(server.url))
        first_key, second_key = (re.search(rb"idempotency-key: (\w+)", head)[1] for head in server.heads)
        assert first_key == second_key, name


def test_a_write_is_retried_after_429(connect):
    with FakeServer(*[build_error_response(429)] * 5, build_response()) as server:
        client = connect(server.url, retries=2)
        with pytest.raises(errors.Overloaded, match="rejected with 429"):
            KEYED_CALLS["add"](client)
        assert len(server.heads) == 3
        KEYED_CALLS["add"](client)
        assert (len(server.heads), server.opened_count) == (6, 1)


def test_fails_immediately_if_retry_after_exceeds_the_deadline(connect):
    with (
        FakeServer(build_error_response(429, b"retry-after: 60\r\n"), build_response()) as server,
        pytest.raises(errors.Overloaded),
    ):
        connect(server.url, timeout_s=30).copy(X)


@pytest.mark.parametrize(
    ("status", "error_type"), [(410, errors.Lost), (504, errors.TimedOut), (500, errors.ServiceError)]
)
def test_other_errors_are_not_retried(connect, status, error_type):
    with (
        FakeServer(build_error_response(status), build_response()) as server,
        pytest.raises(error_type, match=f"rejected with {status}") as raised,
    ):
        connect(server.url).copy(X)
    assert type(raised.value) is error_type


def test_an_error_response_during_an_upload_is_raised(connect):
    with FakeServer([build_response(413, b"too big for this proxy"), DISCONNECT], reads_bodies=False) as server:
        with pytest.raises(errors.TooLarge, match="HTTP 413: too big for this proxy"):
            connect(server.url, retries=0).copy(np.zeros(64 << 20, np.uint8))
        assert len(server.heads) == 1


def test_a_rejected_upload_stops(connect):
    with FakeServer([build_error_response(429), DRAIN], reads_bodies=False) as server:
        with pytest.raises(errors.Overloaded):
            connect(server.url, retries=0).copy(np.zeros(1 << 30, np.uint8))
        wait_until(lambda: server.closed_count)
        assert server.drained_bytes < 1 << 28


def test_a_late_response_cannot_reach_the_next_call(connect):
    with FakeServer(NO_RESPONSE, build_response()) as server:
        client = connect(server.url, timeout_s=0.3)
        with pytest.raises(errors.TimedOut, match=r"no response in 0\.3 s"):
            client.copy(X)
        wait_until(lambda: server.closed_count)
        assert client.copy(X).tolist() == [0, 1, 2]


def test_cancellation_closes_the_connection():
    async def cancel_first_call(server):
        async with AsyncClient(server.url) as client:
            task = asyncio.create_task(client.copy(X))
            await asyncio.to_thread(wait_until, lambda: server.heads)
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: server.closed_count)
            return await client.copy(X)

    with FakeServer(NO_RESPONSE, build_response()) as server:
        assert asyncio.run(cancel_first_call(server)).tolist() == [0, 1, 2]


def test_a_connection_that_closed_while_idle_costs_no_attempt(connect):
    with FakeServer([build_response(), DISCONNECT], build_response()) as server:
        client = connect(server.url, retries=0)
        client.copy(X)
        wait_until(lambda: server.closed_count)
        assert KEYED_CALLS["add"](client).tolist() == [0, 1, 2]


def test_a_forked_process_opens_its_own_connection(monkeypatch):
    with FakeServer(build_response(), build_response()) as server, Client(server.url) as client:
        client.copy(X)
        child_pid = os.getpid() + 1
        monkeypatch.setattr(os, "getpid", lambda: child_pid)
        client.copy(X)
        assert server.opened_count == 2


def test_a_connection_error_names_the_address(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(errors.Unavailable, match=f"could not connect to http://{address}"):
            connect(address).info()


def test_sends_the_prefix_and_only_the_headers_it_was_given(connect):
    with FakeServer(build_response(), build_response()) as server:
        connect(f" {server.url}/gpu/ ").copy(X)
        connect(server.url, "secret\n").in_space("mine").copy(X)
    plain_head, authorized_head = server.heads
    assert plain_head.startswith(b"POST /gpu/v1/copy HTTP/1.1\r\n")
    assert b"authorization" not in plain_head
    assert b"space" not in plain_head
    assert b"authorization: Bearer secret\r\ntilewire-space: mine\r\n" in authorized_head


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "ftp://127.0.0.1"},
        {"url": "http://user:secret@127.0.0.1"},
        {"api_key": "secret\r\nx: y"},
        {"space": "a\nb"},
        {"returns": "jax"},
        {"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "url": "http://127.0.0.1"},
    ],
)
def test_rejects_invalid_settings_without_showing_secrets(arguments):
    with pytest.raises(ValueError, match=r"^(?!.*secret)"):
        Client(**arguments)


def test_tls_and_keys(start_service, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    output_flags = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *output_flags], check=True, capture_output=True)
    tls = ssl.create_default_context(cafile=certificate)
    url = start_service("--ssl-certfile", certificate, "--ssl-keyfile", key, "--api-key", "right", verify=tls).url
    for size in 3, 3 << 20:
        x = np.random.default_rng(0).standard_normal(size)
        assert np.array_equal(Client(url, "right", tls=tls).copy(x), x)
        assert np.array_equal(asyncio.run(AsyncClient(url, "right", tls=tls).copy(x)), x)
        with pytest.raises(errors.Unauthorized, match="is not a key of this service"):
            Client(url, "wrong", tls=tls).copy(x)
    with pytest.raises(errors.Unavailable, match="certificate verify failed"):
        Client(url, "right").info()
