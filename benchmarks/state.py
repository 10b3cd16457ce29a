"""Times resident state through HTTP, and compares each workload with a baseline. On the CPU, sizes are reduced.

python -m benchmarks.state [PATTERN]
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import click

from benchmarks import state_decode, state_tensors
from benchmarks.state_baseline import run_baseline_server
from benchmarks.state_setup import BenchmarkContext
from tests.service.harness import Service
from tilewire import Client
from tilewire_kernels.runtime.devices import choose_device, describe_device


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--seconds", default=1.5, help="The approximate time spent on each row.")
def main(pattern: str, seconds: float) -> None:
    device = choose_device()
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        baseline_port = stack.enter_context(run_baseline_server(device.type))

        def start_service(http_workers: int) -> BenchmarkContext:
            service = stack.enter_context(Service("--device", "auto", "--workers", 1, "--http-workers", http_workers))
            return BenchmarkContext(service, stack.enter_context(Client(service.url)), baseline_port, device, seconds)

        default, multi_process = threads.map(start_service, [1, 4])
        click.echo(f"{describe_device(device)}\n\n| Workload | µs | Baseline | µs | Ratio |\n|---|--:|---|--:|--:|")
        for run_benchmark, *contexts in [
            (state_decode.time_one_step, default),
            (state_tensors.time_search, default),
            (state_tensors.time_repeated_pipeline, default),
            (state_decode.time_many_clients, default),
            (state_decode.time_many_clients, multi_process),
            (state_decode.time_many_caches, default),
            (state_decode.time_append, default),
            (state_tensors.time_name_lookup, default, multi_process),
            (state_tensors.time_large_search, default),
            (state_decode.time_one_step, default),  # Repeated, because the host's speed can drift.
        ]:
            if re.search(pattern, run_benchmark.__name__):
                run_benchmark(*contexts)


if __name__ == "__main__":
    main()
