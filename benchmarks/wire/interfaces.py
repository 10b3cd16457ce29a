"""Times each operation through each interface, in median milliseconds. Every result is checked.

python -m benchmarks.wire.interfaces [PATTERN]

JSON, safetensors and /v2 send a body that was built beforehand, and don't parse the response, so they time the service.
The client's column is the whole call, including encoding and decoding.
"""

import re
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import click
import torch

import tilewire_kernels
from benchmarks.wire.cases import WorkloadData
from benchmarks.wire.socket_client import RepeatingClient, measure_median_ms, print_header, print_row
from tests.service.harness import Service
from tilewire import Client
from tilewire.client.tensors import pack_torch
from tilewire.loadtest.workloads import WORKLOADS, DecodeWorkload
from tilewire_kernels.runtime.devices import choose_device

COLUMNS = ("In process", "JSON", "safetensors", "/v2", "tilewire.Client")
MAX_JSON_NUMBERS = 1 << 18


def get_first_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def make_in_process_call(problem: WorkloadData, device: torch.device) -> Callable[[], object]:
    operation = getattr(tilewire_kernels, problem.workload.operation)
    inputs = {
        name: torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape).to(device)
        for name, (dtype, shape, data) in problem.tensors.items()
    }

    def run_operation() -> Any:
        result = operation(**inputs, **problem.workload.options)
        if device.type != "cpu":
            torch.cuda.synchronize()
        return result

    problem.check_result(pack_torch("out", get_first_output(run_operation())).numpy())
    return run_operation


def measure_interfaces(
    problem: WorkloadData, service: Service, device: torch.device, seconds: float
) -> dict[str, float]:
    workload = problem.workload
    client_call = partial(getattr(Client(service.url), workload.operation), **problem.inputs, **workload.options)
    problem.check_result(get_first_output(client_call()))
    calls = {
        "In process": make_in_process_call(problem, device),
        "safetensors": RepeatingClient(service.port, problem.encode_safetensors()),
        "/v2": RepeatingClient(service.port, problem.encode_v2()),
        "tilewire.Client": client_call,
    }
    if sum(array.size for array in problem.inputs.values()) <= MAX_JSON_NUMBERS:
        calls["JSON"] = RepeatingClient(service.port, problem.encode_json())
    return measure_median_ms(calls, seconds)


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--seconds", default=0.5, help="Seconds for each table cell.")
def main(pattern: str, seconds: float) -> None:
    device, start_time = choose_device("auto"), perf_counter()
    with Service("--device", "auto", "--workers", 1) as service:
        click.echo(f"{service.list_workers()[0]['device']}: ready in {perf_counter() - start_time:.1f} s")
        print_header("Median ms", *COLUMNS)
        for workload in WORKLOADS:
            if re.search(pattern, workload.name) and not isinstance(workload, DecodeWorkload):
                times = measure_interfaces(WorkloadData(workload), service, device, seconds)
                print_row(workload.name, *(times.get(name, "") for name in COLUMNS))


if __name__ == "__main__":
    main()
