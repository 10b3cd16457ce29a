"""The startup output and startup errors of `tilewire serve`."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.harness import wait_until
from tilewire.pool.listeners import create_listeners
from tilewire.settings import Settings


def run_serve(*flags):
    command = [sys.executable, "-m", "tilewire", "serve", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)


def test_the_printed_example_request_works(service):
    printed = service.process.stdout.readline() + service.process.stdout.readline()
    url, body = re.fullmatch(r"\s*curl (\S+) -d '(.*)'\s*", printed).groups()
    assert service.http.post(url, content=body).json()["outputs"]["out"]["data"] == [3, 7]


def test_only_the_worker_loads_torch_and_nothing_loads_triton(service):
    service.http.post("/v1/copy", json={"x": [1] * 100_000}).raise_for_status()
    libraries = {pid: Path(f"/proc/{pid}/maps").read_text() for pid in service.list_pids()}
    (worker,) = service.list_workers()
    assert [pid for pid, text in libraries.items() if "libtorch" in text] == [worker["pid"]]
    assert not any("libtriton" in text for text in libraries.values())
    assert (worker["backend"], worker["triton_imported"]) == ("cpu", False)


def test_the_service_opens_no_outbound_connection(start_service):
    with socket.create_server(("127.0.0.1", 0)) as collector:
        service = start_service(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}"})
        wait_until(service.is_ready)
        service.process.terminate()
        service.process.wait()
        collector.setblocking(False)
        with pytest.raises(BlockingIOError):
            collector.accept()
    assert [json.loads(line)["event"] for line in service.read_log_text().splitlines()] == ["worker ready", "draining"]


def test_a_port_in_use_is_named(service):
    result = run_serve("--port", service.port)
    assert (result.returncode, "choose another --host or --port" in result.stderr) == (1, True)


def test_a_port_that_several_http_processes_share_is_in_use_too():
    listeners = create_listeners(Settings(port=0, http_workers=2))
    with listeners[0] as first, listeners[1], pytest.raises(OSError, match="in use"):
        create_listeners(Settings(port=first.getsockname()[1], http_workers=2))


def test_a_missing_device_fails_startup_with_the_reason():
    import torch

    result = run_serve("--port", 0, "--device", "cuda" if torch.version.hip else "ROCm")
    assert (result.returncode, "asked for" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
