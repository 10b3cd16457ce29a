"""Measures the time and memory of large and rejected requests, and the latency that they cause for other clients.

python -m benchmarks.wire.limits

Each rejection runs with every process of the service capped at 2 GiB more than it had when idle.
"""

import gzip
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, sleep

import click
import numpy as np
from safetensors.numpy import save

from benchmarks.wire.socket_client import print_header, print_row
from tests.service.harness import Service, read_memory_bytes
from tests.service.raw import RawSocketClient, X, build_copy_request, build_post_request, build_request_head

MIB = 1 << 20
MEMORY_HEADROOM_BYTES = 2 << 30
COLUMNS = ("Status", "ms", "Peak MiB", "Others' longest wait, ms")


def make_broadcast_input(*shape: int) -> dict:
    return {"data": 1, "view": [{"broadcast": shape}]}


def make_json_copy(count: int) -> bytes:
    return build_post_request("/v1/copy", {"x": np.random.default_rng(0).random(count).round(6).tolist()})


def iter_large_requests() -> Iterator[tuple[str, bytes]]:
    for mebibytes in (102, 1024):
        yield (
            f"Copy of {mebibytes} MiB",
            build_post_request("/v1/copy", save({"x": np.ones(mebibytes * MIB // 4, "f4")})),
        )
    for count in (100_000, 1_000_000):
        yield f"Copy of {count:,} numbers as JSON", make_json_copy(count)


def iter_rejected_requests() -> Iterator[tuple[str, bytes]]:
    yield "A declared body of 2⁶⁰ bytes", build_request_head("/v1/copy", 1 << 60)
    yield "A broadcast to 2⁵⁰ elements", build_post_request("/v1/reduce", {"x": make_broadcast_input(1 << 50)})
    yield (
        "A shape of [2⁶² + 1, 1024]",
        build_post_request("/v1/copy", {"x": {"data": [], "shape": [(1 << 62) + 1, 1024]}}),
    )
    yield (
        "Attention over 2⁴⁰ scores",
        build_post_request("/v1/attention", dict.fromkeys("qkv", make_broadcast_input(1 << 20, 1))),
    )
    yield "JSON nested a million deep", build_post_request("/v1/copy", b'{"x":' + b"[" * 1_000_000)
    yield "100 MiB of JSON", build_post_request("/v1/copy", b'{"x":[' + b"0," * (50 * MIB) + b"0]}")
    for count in (200_000, 2_000_000):
        yield (
            f"A pipeline of {count:,} steps",
            build_post_request("/v1/pipeline", {"steps": [{"copy": {"x": 1}}] * count}),
        )
    yield (
        "300 MiB of zeros, gzipped",
        build_post_request("/v1/copy", gzip.compress(bytes(300 * MIB), 1), Content_Encoding="gzip"),
    )


def track_peak_memory(service: Service) -> Callable[[], int]:
    """Return a function that gives the peak memory increase since now. The shared arena is counted once."""
    pids = service.list_pids()
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")

    def sum_memory_bytes(field: str) -> int:
        shared = [read_memory_bytes(pid, "RssShmem") for pid in pids]
        return sum(read_memory_bytes(pid, field) for pid in pids) - sum(shared) + max(shared)

    before = sum_memory_bytes("VmRSS")
    return lambda: sum_memory_bytes("VmHWM") - before


def time_request(client: RawSocketClient, request: bytes) -> tuple[int, float]:
    """Return the status code, and the seconds until the response's last byte."""
    start_time = perf_counter()
    client.send(request)
    status, headers = client.read_head()
    remaining_bytes, buffer = int(headers["content-length"]), memoryview(bytearray(MIB))
    while remaining_bytes and (count := client.file.readinto(buffer[:remaining_bytes])):
        remaining_bytes -= count
    return status, perf_counter() - start_time


def time_with_background_requests(service: Service, request: bytes) -> tuple[int, float, float]:
    """As `time_request`, plus the maximum latency of small requests that another client sends meanwhile."""
    with (
        RawSocketClient(service) as client,
        RawSocketClient(service) as background_client,
        ThreadPoolExecutor(1) as thread,
    ):
        future, small, latencies = thread.submit(time_request, client, request), build_copy_request(X), []
        while not (latencies and future.done()):
            latencies.append(time_request(background_client, small)[1])
            sleep(0.002)
        return *future.result(), max(latencies)


def measure_request(service: Service, title: str, request: bytes) -> None:
    """Measure memory on the first run, and time on the second, when the arena's pages are already mapped."""
    peak = track_peak_memory(service)
    time_with_background_requests(service, request)
    mebibytes = max(peak(), 0) // MIB
    status, seconds, max_latency = time_with_background_requests(service, request)
    print_row(title, str(status), seconds * 1e3, f"{mebibytes:,}", max_latency * 1e3)


def start_service(*flags: object) -> Service:
    service = Service(*flags)
    time_with_background_requests(service, make_json_copy(20_000))  # Starts the process that parses large JSON bodies.
    return service


@click.command(help=__doc__)
def main() -> None:
    print_header("Request", *COLUMNS)
    for title, request in iter_large_requests():
        with start_service() as service:  # A new service each time, since the arena keeps the pages that it has used.
            measure_request(service, title, request)
    print_header("Rejection", *COLUMNS)
    with start_service("--max-body-bytes", "256MiB") as service:
        for pid in service.list_pids():
            memory_limit = read_memory_bytes(pid, "VmData") + MEMORY_HEADROOM_BYTES
            resource.prlimit(pid, resource.RLIMIT_DATA, (memory_limit, memory_limit))
        for title, request in iter_rejected_requests():
            measure_request(service, title, request)
        if service.list_workers()[0]["restarts"]:
            raise click.ClickException("a worker was replaced")


if __name__ == "__main__":
    main()
