"""The client process of `compare_checkouts`. It runs with one checkout's `tilewire` package on its path.

It reads commands from stdin and prints responses, one JSON value per line:

- the service's URL: responds with the path of the `tilewire` package and the names of the workloads;
- a workload's name: prepares the workload and responds with its title;
- a number of seconds: times the workload for that long and responds with the seconds per request;
- null: checks the workload's result, frees its state and responds with null.
"""

import asyncio
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from time import perf_counter
from urllib.parse import urlsplit

import numpy as np
import torch

import tilewire
from benchmarks.state_client import ClientDecoder, SocketDecoder, measure_step_rate
from benchmarks.state_setup import sample_latencies
from benchmarks.state_workloads import (
    CLIENT_COUNT,
    CacheFactory,
    PipelineWorkload,
    prepare_matmul_chain,
    prepare_search,
    scale_size,
)
from tilewire import AsyncClient, Client

Workload = Iterator[tuple[str, Callable[[float], float]]]
"""Yields a title and a function that times one round. Checks the result when it is resumed."""

_STATELESS_SHAPES = {"4 KiB": (4, 256), "1 MiB": (256, 1024), "64 MiB": (4096, 4096)}


def measure_latency(call: Callable[[], object], seconds: float) -> float:
    return median(sample_latencies(call, seconds))


def open_decode(url: str, device: torch.device, kv_len: int, cache_count: int, use_socket: bool = False) -> Workload:
    with Client(url) as client:
        caches, kv_len = CacheFactory(client, device), scale_size(kv_len, device)
        names = caches.create_caches(kv_len, cache_count)
        decoder = (
            SocketDecoder(urlsplit(url).port, names, kv_len) if use_socket else ClientDecoder(client, names, kv_len)
        )

        def time_round(seconds: float) -> float:
            decoder.position = kv_len  # Truncate the caches, or the faster checkout would have the longer ones.
            return measure_latency(decoder.run_step, seconds)

        title = "One decode step" if cache_count == 1 else f"{cache_count} caches in one request"
        yield f"{title} at {kv_len} keys, {'a bare socket' if use_socket else 'Client'}", time_round
        caches.check_step(decoder)
        caches.delete_caches()


def open_concurrent_decode(url: str, device: torch.device, use_socket: bool = False) -> Workload:
    with Client(url) as client:
        caches, kv_len = CacheFactory(client, device), scale_size(8192, device)
        names = caches.create_caches(kv_len, CLIENT_COUNT)
        decoders = [SocketDecoder(urlsplit(url).port, [name], kv_len) for name in names]

        async def run_decoder(async_client: AsyncClient, decoder: SocketDecoder, deadline: float) -> None:
            while perf_counter() < deadline:
                await async_client.attention(**decoder.qkv, cache=decoder.cache_names[0], position=decoder.position)
                decoder.position += 1

        async def measure_async_step_rate(seconds: float) -> float:
            async with AsyncClient(url) as async_client:
                await asyncio.gather(*(async_client.get_cache(name) for name in names))  # Opens the connections.
                start_step_count, start_time = sum(decoder.position for decoder in decoders), perf_counter()
                await asyncio.gather(*(run_decoder(async_client, each, start_time + seconds) for each in decoders))
                step_count = sum(decoder.position for decoder in decoders) - start_step_count
                return step_count / (perf_counter() - start_time)

        def time_round(seconds: float) -> float:
            if use_socket:
                return 1 / measure_step_rate(decoders, 4, seconds)
            return 1 / asyncio.run(measure_async_step_rate(seconds))

        title = f"{CLIENT_COUNT} concurrent clients at {kv_len} keys, each step"
        yield f"{title}, {'bare sockets' if use_socket else 'AsyncClient'}", time_round
        for decoder in decoders[0], decoders[-1]:
            caches.check_step(decoder)
        caches.delete_caches()


def open_pipeline(url: str, device: torch.device, prepare_workload: Callable[..., PipelineWorkload]) -> Workload:
    with Client(url) as client:
        workload = prepare_workload(client, device)
        yield workload.title, partial(measure_latency, partial(client.pipeline, workload.steps))
        workload.check_result()
        for name in workload.tensor_names:
            client.delete_tensor(name)


def open_stateless(url: str, device: torch.device, operation: str, size: str) -> Workload:
    row_count, column_count = _STATELESS_SHAPES[size]
    row_count = min(row_count, 1024) if device.type == "cpu" else row_count
    # Small integers, so that float32 sums are exact in any order.
    x = np.random.default_rng(0).integers(-1000, 1000, (row_count, column_count), np.int16).astype(np.float32)
    with Client(url) as client:
        call = partial(client.copy, x) if operation == "copy" else partial(client.reduce, x, "sum", dims=1)
        size = f"{x.nbytes >> 20} MiB" if x.nbytes >> 20 else size
        yield f"Stateless {operation} of {size}", partial(measure_latency, call)
        assert np.array_equal(call(), x if operation == "copy" else x.sum(1, np.float64)), f"{operation} is wrong"


WORKLOADS = {
    "decode": partial(open_decode, kv_len=32_768, cache_count=1),
    "decode socket": partial(open_decode, kv_len=32_768, cache_count=1, use_socket=True),
    "pipeline": partial(open_pipeline, prepare_workload=prepare_matmul_chain),
    "search": partial(open_pipeline, prepare_workload=prepare_search),
    "caches": partial(open_decode, kv_len=8192, cache_count=CLIENT_COUNT),
    "clients": open_concurrent_decode,
    "clients socket": partial(open_concurrent_decode, use_socket=True),
    **{
        f"{operation} {size}": partial(open_stateless, operation=operation, size=size)
        for operation in ("copy", "sum")
        for size in _STATELESS_SHAPES
    },
}


def send_response(value: object) -> None:
    print(json.dumps(value), flush=True)


def main() -> None:
    device = torch.device("cuda" if sys.argv[1] != "cpu" and torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take cores from the other checkout's round.
    torch.zeros(1, device=device)  # Initializes the GPU while the service starts.
    commands = map(json.loads, sys.stdin)
    url = next(commands)
    send_response([tilewire.__file__, list(WORKLOADS)])
    for name in commands:
        torch.manual_seed(0)
        with contextmanager(WORKLOADS[name])(url, device) as (title, time_round):
            send_response(title)
            while seconds := next(commands):
                send_response(time_round(seconds))
        send_response(None)


if __name__ == "__main__":
    main()
