"""Measures goodput when requests arrive at five times the service's capacity, from clients that never back off.

python -m benchmarks.wire.overload

The service gets half of the cores and the clients the rest, as if they were on another machine.
"""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from time import monotonic, sleep

import click

from benchmarks.wire.cases import WorkloadData
from benchmarks.wire.socket_client import RepeatingClient, print_header, print_row
from tests.service.harness import Service
from tilewire.loadtest.workloads import WORKLOADS
from tilewire_kernels.specs.dtypes import DType

QUEUE_SIZE = 16
OVERLOAD_FACTOR = 5
SHAPES = ((1, 1, 4096, 16), (1, 1, 2048, 32), (1, 4, 256, 64))


def generate_load(clients: list[RepeatingClient], interval_s: float, seconds: float) -> Counter[int]:
    """Return responses per second by status. Each client sends every `interval_s`, or after a late response."""

    def run_client(client_index: int) -> list[int]:
        statuses, send_time = [], start_time + interval_s * client_index / len(clients)
        while max(send_time, monotonic()) < start_time + seconds:
            sleep(max(send_time - monotonic(), 0))
            statuses.append(clients[client_index].send_request())
            send_time += interval_s
        return statuses

    start_time = monotonic()
    with ThreadPoolExecutor(len(clients)) as threads:
        counts = Counter(status for statuses in threads.map(run_client, range(len(clients))) for status in statuses)
    elapsed = monotonic() - start_time
    return Counter({status: count / elapsed for status, count in counts.items()})


def measure_goodput(clients: list[RepeatingClient], seconds: float) -> tuple[float, ...]:
    peak = generate_load(clients[: QUEUE_SIZE // 2], 0, seconds)[200]
    rates = generate_load(clients, len(clients) / (OVERLOAD_FACTOR * peak), seconds)
    return peak, rates.total(), rates[200], rates[200] / peak


@click.command(help=__doc__)
@click.option("--seconds", default=2.0, help="Seconds for each of 3 rounds at capacity and 3 under overload.")
def main(seconds: float) -> None:
    attention = next(workload for workload in WORKLOADS if workload.operation == "attention")
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[: len(cores) // 2])
    with Service("--max-queued-requests", QUEUE_SIZE) as service:
        os.sched_setaffinity(0, cores[len(cores) // 2 :])
        print_header("Causal attention, float32", "Peak/s", "Offered/s", "Answered/s", "Share of peak")
        for shape in SHAPES:
            case = WorkloadData(
                replace(attention, dtype=DType.FLOAT32, shapes=dict.fromkeys("qkv", shape))
            ).encode_safetensors()
            clients = [RepeatingClient(service.port, case) for _ in range(OVERLOAD_FACTOR * QUEUE_SIZE)]
            *rates, fraction = map(median, zip(*(measure_goodput(clients, seconds) for _ in range(3)), strict=True))
            print_row(" × ".join(map(str, shape)), *rates, f"{fraction:.0%}")


if __name__ == "__main__":
    main()
