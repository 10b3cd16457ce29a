"""Times copies and row sums on the CPU beside NVIDIA's Triton Inference Server, stock and with malloc tuned.

python -m benchmarks.wire.compare_triton_server [PATTERN]
"""

import re
import site
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import click

from benchmarks.wire.cases import COPIES_AND_SUMS, EncodedRequest, WorkloadData
from benchmarks.wire.nvidia import run_triton_server
from benchmarks.wire.socket_client import (
    CLIENT_COUNT,
    RepeatingClient,
    measure_median_ms,
    measure_throughput,
    print_header,
    print_row,
)
from tests.service.harness import Service
from tilewire import Client
from tilewire.loadtest.workloads import Array

TOOLS = Path(__file__).parents[2] / ".tools"
Ports = tuple[int, int, int]
"""The ports of Tilewire, the stock baseline and the tuned baseline."""


def make_requests(problem: WorkloadData, ports: Ports) -> dict[str, tuple[int, EncodedRequest]]:
    (tilewire_port, stock, tuned), v2 = ports, problem.encode_v2()
    return {
        "v2": (tilewire_port, v2),
        "v1": (tilewire_port, problem.encode_safetensors()),
        "stock": (stock, v2),
        "tuned": (tuned, v2),
    }


def measure_latency(problem: WorkloadData, ports: Ports, seconds: float) -> list[float]:
    times = measure_median_ms(
        {name: RepeatingClient(*target) for name, target in make_requests(problem, ports).items()}, seconds
    )
    return [*times.values(), times["stock"] / times["v2"], times["tuned"] / times["v2"]]


def measure_request_rate(problem: WorkloadData, ports: Ports, seconds: float) -> list[float]:
    requests = make_requests(problem, ports)
    rounds = [{name: measure_throughput(*target, seconds / 3) for name, target in requests.items()} for _ in range(3)]
    rates = {name: median(sample[name] for sample in rounds) for name in requests}
    return [*rates.values(), rates["v2"] / rates["stock"], rates["v2"] / rates["tuned"]]


def make_tritonclient_call(problem: WorkloadData, port: int) -> Callable[[], Array]:
    from tritonclient import http

    client, workload, x = http.InferenceServerClient(f"127.0.0.1:{port}"), problem.workload, problem.inputs["x"]

    def run_call() -> Array:
        tensor = http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
        return client.infer(workload.operation, [tensor], parameters=workload.options).as_numpy("out")

    return run_call


def measure_client_call(problem: WorkloadData, ports: Ports, seconds: float) -> list[float]:
    """Time the whole client call, including encoding and decoding."""
    method = getattr(Client(f"127.0.0.1:{ports[0]}"), problem.workload.operation)
    calls = {"client": partial(method, **problem.inputs, **problem.workload.options)}
    calls |= {
        name: make_tritonclient_call(problem, port)
        for name, port in zip(("tilewire", "stock", "tuned"), ports, strict=True)
    }
    for call in calls.values():
        problem.check_result(call())
    times = measure_median_ms(calls, seconds)
    return [*times.values(), times["stock"] / times["client"], times["tuned"] / times["client"]]


TABLES = {
    measure_latency: ("Median ms", "/v2", "safetensors"),
    measure_request_rate: (f"Requests/s, {CLIENT_COUNT} clients", "/v2", "safetensors"),
    measure_client_call: ("Whole call, median ms", "tilewire.Client", "tritonclient"),
}


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--seconds", default=1.5, help="Seconds for each table cell.")
def main(pattern: str, seconds: float) -> None:
    client = TOOLS / "tritonclient"
    if not client.exists():
        pinned = Path(__file__).with_name("tritonclient.txt")
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", client, "-r", pinned], check=True)
    site.addsitedir(str(client))  # Last on the path, so it supplies only what the project lacks.
    problems = [WorkloadData(workload) for workload in COPIES_AND_SUMS]
    with ExitStack() as stack:
        tilewire_port = stack.enter_context(Service()).port
        stock, tuned = (
            stack.enter_context(run_triton_server(TOOLS / "baseline", tuned=tuned)) for tuned in (False, True)
        )
        for measure, columns in TABLES.items():
            print_header(*columns, "Baseline", "Tuned baseline", "Speedup", "Speedup over tuned")
            for problem in problems:
                if re.search(pattern, f"{measure.__name__} {problem.workload.name}"):
                    *figures, speedup, tuned_speedup = measure(problem, (tilewire_port, stock, tuned), seconds)
                    print_row(problem.workload.name, *figures, f"{speedup:.2f}×", f"{tuned_speedup:.2f}×")


if __name__ == "__main__":
    main()
