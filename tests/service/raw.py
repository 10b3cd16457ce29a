"""HTTP on a raw socket, for tests that need malformed or partial requests."""

import json
import socket
from contextlib import contextmanager
from http.client import parse_headers
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load, save

from tests.service.harness import wait_until

X = np.arange(4, dtype=np.int32)


def make_random_matrix(nbytes, seed=0):
    return np.random.default_rng(seed).integers(1 << 31, size=(nbytes // 1024, 256), dtype=np.int32)


def build_request_head(target, length=None, **headers):
    fields = {"Host": "localhost", **({} if length is None else {"Content-Length": length})}
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in (fields | headers).items()]
    return f"POST {target} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def build_post_request(target, body, **headers):
    """Return a complete request. A dict is sent as JSON."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    return build_request_head(target, len(data), **headers) + data


def build_copy_request(x, query="", **headers):
    return build_post_request(f"/v1/copy{query}", save({"x": x}), **headers)


class RawResponse(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def out(self):
        assert self.status == 200, self.body
        return load(self.body)["out"]

    @property
    def error(self):
        return json.loads(self.body)["error"]


class RawSocketClient:
    def __init__(self, service, initial_data=b"", receive_buffer=None):
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(30)
        self.socket.connect(("127.0.0.1", service.port))
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        self.send(initial_data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.file.close()
        self.socket.close()

    def read_head(self):
        if not (line := self.file.readline()):
            raise ConnectionError("the service closed the connection")
        return int(line.split()[1]), parse_headers(self.file)

    def read_response(self):
        status, headers = self.read_head()
        return RawResponse(status, headers, self.file.read(int(headers.get("content-length", 0))))

    def is_closed(self):
        """Wait for the service to close the connection, or to send more."""
        try:
            return not self.file.read(1)
        except ConnectionError:
            return True


@contextmanager
def hold_job(service, job_log_path, request=None):
    """Yield a client whose job has started. It blocks the worker until the context exits or `release_job` is called."""
    with RawSocketClient(
        service, (request or build_copy_request(X)).replace(b"\r\n", b"\r\nX-Request-Id: hold-it\r\n", 1)
    ) as client:
        try:
            wait_until(lambda: "hold-it" in job_log_path.read_text())
            yield client
        finally:
            release_job(job_log_path)


def release_job(job_log_path):
    job_log_path.write_text("")
