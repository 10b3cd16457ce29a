"""Runs mixed requests against a service whose workers keep being killed, with overload and clients that disconnect.

Every 200 is checked. Fails on a wrong answer, a hung request, or growth in memory or descriptors.

python -m benchmarks.wire.soak --minutes 10
"""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

from benchmarks.wire.soak_clients import SoakClient
from tests.service.harness import Service, read_memory_bytes, wait_until

QUEUE_SIZE = 8
OVERLOAD_FACTOR = 5
ROUND_S = 30
"""Each round kills a worker, and has two bursts of five seconds."""


def run_client(service: Service, client_index: int, start_time: float, seconds: float) -> Counter[str]:
    client = SoakClient(service, client_index, heavy=client_index >= QUEUE_SIZE)
    while (elapsed := time.monotonic() - start_time) < seconds:
        if client_index < QUEUE_SIZE or elapsed % (ROUND_S / 2) > 10:
            client.run_connection()
        else:
            time.sleep(0.1)
    return client.outcomes


def measure_resource_usage(service: Service, surviving_pid: int) -> tuple[int, int, int]:
    """Return the private MiB and open descriptors of the processes that are never killed, and the arena's MiB."""
    (http,) = service.list_pids("tilewire.api")
    pids = [service.process.pid, http, surviving_pid]

    descriptors = sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids)
    return (
        sum(read_memory_bytes(pid, "RssAnon") for pid in pids) >> 20,
        descriptors,
        read_memory_bytes(http, "RssShmem") >> 20,
    )


@click.command(help=__doc__)
@click.option("--minutes", default=10.0, type=click.FloatRange(1))
@click.option("--device", default="cpu")
def main(minutes: float, device: str) -> None:
    flags = ("--device", device, "--workers", 2, "--max-queued-requests", QUEUE_SIZE, "--stall-timeout-s", 5)
    with Service(*flags) as service, ThreadPoolExecutor(OVERLOAD_FACTOR * QUEUE_SIZE) as threads:
        # The second worker is never killed, so that a leak in it would show.
        surviving_pid = service.list_workers()[1]["pid"]
        service.http.post("/v1/copy", json={"x": [0] * 100_000})
        idle, start_time, samples = measure_resource_usage(service, surviving_pid), time.monotonic(), []
        futures = [
            threads.submit(run_client, service, n, start_time, minutes * 60)
            for n in range(OVERLOAD_FACTOR * QUEUE_SIZE)
        ]
        click.echo("seconds  private MiB  descriptors  arena MiB")
        for round_number in range(1, int(minutes * 60 // ROUND_S) + 1):
            time.sleep(max(start_time + round_number * ROUND_S - 3 - time.monotonic(), 0))
            samples.append(measure_resource_usage(service, surviving_pid))
            click.echo("{:7} {:12} {:12} {:10}".format(round_number * ROUND_S - 3, *samples[-1]))
            if (target_worker := service.list_workers()[0])["state"] == "ready":
                os.kill(target_worker["pid"], signal.SIGKILL)
        outcomes = sum((client.result() for client in futures), Counter())
        wait_until(service.is_ready)
        wait_until(lambda: not service.read_metric("tilewire_queued_bytes"))
        after, restarts = (
            measure_resource_usage(service, surviving_pid),
            [worker["restarts"] for worker in service.list_workers()],
        )
    click.echo(f"{dict(sorted(outcomes.items()))}\nrestarts: {restarts}; idle descriptors: {idle[1]}, then {after[1]}")
    early, late = (np.median(half, axis=0)[0] for half in np.array_split(samples, 2))
    problems = {
        "wrong answers": outcomes["wrong"],
        "hung requests": outcomes["hung"],
        "unexpected statuses": outcomes["unexpected"],
        "a worker exited unexpectedly": restarts[1],
        "memory grew": late > 1.1 * early,
        "descriptors grew": after[1] > idle[1],
    }
    if found := [problem for problem, present in problems.items() if present]:
        raise click.ClickException(", ".join(found))


if __name__ == "__main__":
    main()
