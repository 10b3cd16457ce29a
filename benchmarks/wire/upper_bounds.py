"""Compares the service with its upper bounds: a bare loopback socket, the CPU cores, and host-GPU bandwidth.

python -m benchmarks.wire.upper_bounds
"""

import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import click
import numpy as np
import torch

from benchmarks.wire.cases import COPIES_AND_SUMS, EncodedRequest, WorkloadData
from benchmarks.wire.socket_client import (
    CLIENT_COUNT,
    RepeatingClient,
    measure_median_ms,
    measure_throughput,
    print_header,
    print_row,
)
from tests.service.harness import Service
from tests.service.raw import build_post_request
from tests.service.v2.inference import create_shared_object, describe_input, describe_region_slice
from tilewire.wire.congestion_control import disable_loopback_pacing
from tilewire.wire.json_format import dumps

HTTP_WORKERS = (1, 2, 4)
OVERLAP_CLIENT_COUNT = 3
"""Enough clients for one request's upload to overlap another's download."""


def start_bare_server(request: bytes, response_bytes: int) -> RepeatingClient:
    """Return a client of a server that only reads each request into one buffer and writes a fixed response."""

    def serve_requests() -> None:
        response = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (response_bytes, request[-response_bytes:])
        connection, buffer = listener.accept()[0], bytearray(len(request))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv_into(buffer, 0, socket.MSG_WAITALL):
            connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        disable_loopback_pacing(listener)
        multiprocessing.get_context("fork").Process(target=serve_requests, daemon=True).start()
        return RepeatingClient(listener.getsockname()[1], EncodedRequest(request, lambda *response: None))


def compare_with_bare_socket(service: Service, problems: list[WorkloadData], seconds: float) -> None:
    print_header("Median ms", "Service", "Bare socket", "Share of its rate")
    for problem in problems:
        case = problem.encode_safetensors()
        calls = {
            "tilewire": RepeatingClient(service.port, case),
            "bare": start_bare_server(case.request, 4 * problem.expected.size),
        }
        service_ms, bare_ms = measure_median_ms(calls, seconds).values()
        print_row(problem.workload.name, service_ms, bare_ms, f"{bare_ms / service_ms:.0%}")


def compare_http_worker_counts(services: list[Service], problems: list[WorkloadData], seconds: float) -> None:
    print_header(f"Requests/s, {CLIENT_COUNT} clients", *(f"--http-workers {count}" for count in HTTP_WORKERS))
    for problem in problems:
        case = problem.encode_safetensors()
        print_row(problem.workload.name, *(measure_throughput(service.port, case, seconds) for service in services))


def compare_with_pinned_transfers(service: Service, problem: WorkloadData, seconds: float) -> None:
    x, workload, out_bytes = problem.inputs["x"], problem.workload, 4 * problem.expected.size
    inputs = [describe_input("x", x, **describe_region_slice("both", x.nbytes))]
    outputs = [{"name": "out", "parameters": describe_region_slice("both", out_bytes, x.nbytes)}]
    body = dumps({"inputs": inputs, "outputs": outputs, "parameters": workload.options})
    host, host_output = torch.from_numpy(x.ravel()).pin_memory(), torch.empty(out_bytes // 4, pin_memory=True)
    device_buffer = host.cuda()
    host.copy_(device_buffer)  # Evicts it from the CPU caches, from which the GPU may read more slowly.

    def run_transfers() -> None:
        device_buffer.copy_(host, non_blocking=True)
        host_output.copy_(device_buffer[: len(host_output)], non_blocking=True)
        torch.cuda.synchronize()

    with create_shared_object(x.nbytes + out_bytes) as (key, memory):
        region = "/v2/systemsharedmemory/region/both"
        service.http.post(f"{region}/register", json={"key": key, "byte_size": len(memory)}).raise_for_status()
        memory[: x.nbytes] = x.ravel().view(np.uint8)
        out = memory[x.nbytes :].view(np.float32).reshape(problem.expected.shape)
        case = EncodedRequest(
            build_post_request(f"/v2/models/{workload.operation}/infer", body),
            lambda *response: problem.check_result(out),
        )
        service_ms, bare_ms = measure_median_ms(
            {"tilewire": RepeatingClient(service.port, case), "bare": run_transfers}, seconds
        ).values()
        concurrent_gb_per_s = measure_throughput(service.port, case, seconds, OVERLAP_CLIENT_COUNT) * len(memory) / 1e9
        service.http.post(f"{region}/unregister").raise_for_status()
    print_row(
        workload.name,
        service_ms,
        bare_ms,
        f"{bare_ms / service_ms:.0%}",
        len(memory) / service_ms / 1e6,
        concurrent_gb_per_s,
    )


@click.command(help=__doc__)
@click.option("--seconds", default=1.0, help="Seconds for each table cell.")
def main(seconds: float) -> None:
    def start_service(count: int) -> Service:
        return Service("--device", "auto", "--workers", 1, "--http-workers", count, "--allow-shared-memory")

    with ExitStack() as stack:
        with ThreadPoolExecutor(len(HTTP_WORKERS)) as threads:
            starting = threads.map(start_service, HTTP_WORKERS)
            problems = [WorkloadData(workload) for workload in COPIES_AND_SUMS]
            largest = WorkloadData(replace(COPIES_AND_SUMS[-1], size="256 MiB", shapes={"x": (16384, 4096)}))
            services = [stack.enter_context(service) for service in starting]
        click.echo(services[0].list_workers()[0]["device"])
        compare_with_bare_socket(services[0], problems, seconds)
        compare_http_worker_counts(
            services, [problem for problem in problems if "copy" in problem.workload.name], seconds
        )
        if torch.cuda.is_available():
            rates = ("GB/s", f"GB/s, {OVERLAP_CLIENT_COUNT} clients")
            print_header("Median ms", "Shared memory", "Bare pinned transfers", "Share of their rate", *rates)
            for problem in (*problems, largest):
                if "MiB" in problem.workload.size:
                    compare_with_pinned_transfers(services[0], problem, seconds)


if __name__ == "__main__":
    main()
