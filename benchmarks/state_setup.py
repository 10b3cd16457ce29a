"""Timing and reporting for the benchmarks of resident state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import click
import torch

from tests.service.harness import Service
from tilewire import Client

_ROUND_COUNT = 4


@dataclass(frozen=True)
class BenchmarkContext:
    service: Service
    client: Client
    baseline_port: int
    device: torch.device
    seconds: float
    """The approximate duration of one comparison."""


def print_comparison(title: str, seconds: float, baseline: str, baseline_seconds: float) -> None:
    ratio = baseline_seconds / seconds
    click.echo(f"| {title} | {seconds * 1e6:,.0f} | {baseline} | {baseline_seconds * 1e6:,.0f} | {ratio:.2f} |")


def print_stages(stages: str) -> None:
    click.echo(f"| In the service: {stages} | | | | |")


def sample_latencies(call: Callable[[], Any], seconds: float) -> list[float]:
    """Run `call` once as a warm-up, then repeatedly for `seconds`. Return the latency of each timed call."""
    call()
    latencies, deadline = [], perf_counter() + seconds
    while (start_time := perf_counter()) < deadline or not latencies:
        call()
        latencies.append(perf_counter() - start_time)
    return latencies


def measure_median_latencies(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Time `calls` in interleaved rounds, for about `seconds` in total."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUND_COUNT):
        for name, call in calls.items():
            samples[name] += sample_latencies(call, seconds / _ROUND_COUNT / len(calls))
    return {name: median(latencies) for name, latencies in samples.items()}
