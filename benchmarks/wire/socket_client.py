"""A minimal HTTP client, so that benchmarks time the server: it has one pre-encoded request and one buffer."""

import multiprocessing
import re
import socket
from collections.abc import Callable, Mapping
from itertools import pairwise
from statistics import median
from time import perf_counter

import click

from benchmarks.wire.cases import EncodedRequest

CLIENT_COUNT = 8
_ROUND_COUNT = 8
_CONTENT_LENGTH_PATTERN = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class RepeatingClient:
    """Sends the same request on each call, and checks the first response."""

    def __init__(self, port: int, case: EncodedRequest) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._request = case.request
        self._buffer = bytearray(len(case.request) * 5 // 4 + 4096)
        self._view = memoryview(self._buffer)
        self()
        case.check_result(self._buffer[: self._start], self._view[self._start : self._end])

    def __call__(self) -> None:
        if self.send_request() != 200:
            raise RuntimeError(self._buffer[: min(self._end, 1000)])

    def send_request(self) -> int:
        """Send the request, and return the response's status code."""
        self._socket.sendall(self._request)
        received_bytes, start = 0, -1
        while start < 0:
            received_bytes += self._receive_into(self._view[received_bytes:])
            start = self._buffer.find(b"\r\n\r\n", 0, received_bytes)
        end = start + 4 + int(_CONTENT_LENGTH_PATTERN.search(self._buffer, 0, start)[1])
        while received_bytes < end:
            received_bytes += self._receive_into(self._view[received_bytes:end], socket.MSG_WAITALL)
        self._start, self._end = start + 4, end
        return int(self._buffer[9:12])

    def __del__(self) -> None:
        self._socket.close()

    def _receive_into(self, view: memoryview, flags: int = 0) -> int:
        if not (count := self._socket.recv_into(view, 0, flags)):
            raise ConnectionError("the server closed the connection")
        return count


def sample_latencies(call: Callable[[], object], seconds: float) -> list[float]:
    """Run `call` for `seconds`, and at least once. Return the latency of each call."""
    timestamps = [perf_counter()]
    while timestamps[-1] < timestamps[0] + seconds:
        call()
        timestamps.append(perf_counter())
    return [end - start for start, end in pairwise(timestamps)]


def measure_median_ms(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Time each call for `seconds` in interleaved rounds, so that machine load affects all equally."""
    rounds = [
        {name: sample_latencies(call, seconds / _ROUND_COUNT) for name, call in calls.items()}
        for _ in range(_ROUND_COUNT)
    ]
    return {name: 1e3 * median(latency for samples in rounds for latency in samples[name]) for name in calls}


def measure_throughput(port: int, case: EncodedRequest, seconds: float, client_count: int = CLIENT_COUNT) -> float:
    """Return the requests per second of `client_count` processes, each with one request in flight."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(client_count), context.SimpleQueue()

    def run_client(client_index: int) -> None:
        client = RepeatingClient(
            port, case if client_index == 0 else case._replace(check_result=lambda *response: None)
        )
        barrier.wait(60)
        results.put((perf_counter(), len(sample_latencies(client, seconds)), perf_counter()))

    processes = [context.Process(target=run_client, args=[client_index]) for client_index in range(client_count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a client failed")
    start_times, counts, end_times = zip(*(results.get() for _ in processes), strict=True)
    return sum(counts) / (max(end_times) - min(start_times))


def print_header(*columns: str) -> None:
    click.echo(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def print_row(*cells: str | float) -> None:
    texts = [cell if isinstance(cell, str) else f"{cell:,.0f}" if cell >= 100 else f"{cell:#.3g}" for cell in cells]
    click.echo(f"| {' | '.join(texts)} |")
