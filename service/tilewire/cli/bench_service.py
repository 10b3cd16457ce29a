"""`tilewire bench --url`. It runs a closed loop: each thread sends its next request when it receives a response."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import click
import numpy as np

from tilewire.client import Client
from tilewire.errors import TooLarge
from tilewire.loadtest.workloads import WORKLOADS, Workload

_ROW_FORMAT = "{:<27}{:>9}{:>10}{:>10}{:>10}{:>12}{:>8}"
_WARM_UP_FRACTION = 0.1


class Measurement(NamedTuple):
    name: str
    correct: bool
    requests: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    requests_per_s: float
    bytes_per_s: float
    """Tensor bytes sent plus received."""


def bench_service(url: str, api_key: str | None, pattern: str, client_count: int, seconds: float) -> dict[str, Any]:
    """Print each measurement when it finishes, and return all of them."""
    workloads = [workload for workload in WORKLOADS if re.search(pattern, workload.name, re.IGNORECASE)]
    if not workloads:
        raise click.UsageError(f"no case matches {pattern!r}; the cases are {', '.join(w.name for w in WORKLOADS)}")
    try:
        client = Client(url, api_key, retries=0)  # A retry would be measured as a slow request.
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with client:
        info = client.info()
        devices = ", ".join(worker["device"] for worker in info["workers"])
        machine = f"Tilewire {info['version']} on {devices}"
        click.echo(f"{machine}; {client_count} client{'s' * (client_count > 1)}, {seconds:g} s per case\n")
        click.echo(_ROW_FORMAT.format("", "requests", "p50 ms", "p90 ms", "p99 ms", "requests/s", "GB/s"))
        cases = [
            case._asdict() for workload in workloads if (case := _run_workload(client, workload, client_count, seconds))
        ]
    return {"machine": machine, "callers": client_count, "cases": cases}


def _run_workload(client: Client, workload: Workload, client_count: int, seconds: float) -> Measurement | None:
    try:
        case = _measure_workload(client, workload, client_count, seconds)
    except TooLarge as error:
        click.echo(f"{workload.name}: skipped, since {error}")
        return None
    latencies = (f"{ms:.3f}" for ms in (case.p50_ms, case.p90_ms, case.p99_ms))
    row = _ROW_FORMAT.format(
        case.name, case.requests, *latencies, f"{case.requests_per_s:.1f}", f"{case.bytes_per_s / 1e9:.2f}"
    )
    click.echo(row if case.correct else f"{row}  WRONG RESULT")
    return case


def _measure_workload(client: Client, workload: Workload, client_count: int, seconds: float) -> Measurement:
    inputs = workload.make_inputs()
    with ExitStack() as stack:
        calls = [stack.enter_context(workload.open_request_loop(client, inputs)) for _ in range(client_count)]
        first_result = calls[0]()
        outputs = first_result if isinstance(first_result, tuple) else (first_result,)
        correct = workload.is_close(outputs[0], workload.compute_expected(inputs))
        _run_concurrently(calls, seconds * _WARM_UP_FRACTION)
        start_time = perf_counter()
        latencies = _run_concurrently(calls, seconds)
        rate = len(latencies) / (perf_counter() - start_time)
    bytes_per_request = workload.count_request_bytes(inputs) + sum(output.nbytes for output in outputs)
    p50, p90, p99 = (np.percentile(latencies, (50, 90, 99)) * 1e3).tolist()
    return Measurement(workload.name, correct, len(latencies), p50, p90, p99, rate, rate * bytes_per_request)


def _run_concurrently(calls: list[Callable[[], Any]], seconds: float) -> list[float]:
    stop = threading.Event()
    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(_repeat_until_stopped, call, stop) for call in calls]
        try:
            wait(futures, seconds, FIRST_EXCEPTION)
        finally:
            stop.set()
    return [latency for future in futures for latency in future.result()]


def _repeat_until_stopped(call: Callable[[], Any], stop: threading.Event) -> list[float]:
    latencies: list[float] = []
    while not (latencies and stop.is_set()):
        start_time = perf_counter()
        call()
        latencies.append(perf_counter() - start_time)
    return latencies
