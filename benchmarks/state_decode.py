"""Benchmarks of KV caches."""

from array import array
from functools import partial
from statistics import median

import httpx
import torch

from benchmarks.state_client import HEAD_DIM, KV_HEAD_COUNT, ClientDecoder, SocketDecoder, make_qkv, measure_step_rate
from benchmarks.state_setup import BenchmarkContext, measure_median_latencies, print_comparison, print_stages
from benchmarks.state_workloads import CLIENT_COUNT, CacheFactory, scale_size
from tilewire import Inline
from tilewire_kernels.bench.timing import measure_medians, time_on_device, time_wall_clock
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.paged.format import PageFormat
from tilewire_kernels.ops.attention.paged.operation import attend_pages
from tilewire_kernels.ops.attention.paged.page_table import SequencePages
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.runtime.devices import open_backend
from tilewire_kernels.specs.dtypes import DType


def time_one_step(context: BenchmarkContext) -> None:
    caches, kv_len = CacheFactory(context.client, context.device), scale_size(32_768, context.device)
    socket_decoder = SocketDecoder(context.service.port, caches.create_caches(kv_len), kv_len)
    client_decoder = ClientDecoder(context.client, caches.create_caches(kv_len), kv_len)
    caches.check_step(socket_decoder)
    full_qkv = [tensor.cpu() for tensor in caches.get_full_qkv(socket_decoder)]
    decoders = {"a bare socket": socket_decoder, "tilewire.Client": client_decoder}
    calls = {name: decoder.run_step for name, decoder in decoders.items()}
    times = measure_median_latencies(calls | {"inline": partial(context.client.attention, *full_qkv)}, context.seconds)
    for name, decoder in decoders.items():
        caches.check_step(decoder)
        print_comparison(f"One step at {kv_len} keys, {name}", times[name], "KV inline", times["inline"])
    print_stages(socket_decoder.measure_stages())
    caches.delete_caches()


def time_many_clients(context: BenchmarkContext) -> None:
    caches, kv_len = CacheFactory(context.client, context.device), scale_size(8192, context.device)
    names = caches.create_caches(kv_len, CLIENT_COUNT)
    with httpx.Client(base_url=f"http://127.0.0.1:{context.baseline_port}", timeout=120, trust_env=False) as baseline:
        for name in names:
            baseline.put(f"/v1/caches/{name}?length={kv_len}").raise_for_status()
    ports = context.service.port, context.baseline_port
    decoder_groups = [[SocketDecoder(port, [name], kv_len) for name in names] for port in ports]
    rounds = [[measure_step_rate(group, 4, context.seconds / 3) for group in decoder_groups] for _ in range(4)]
    rate, baseline_rate = (median(rates) for rates in zip(*rounds[1:], strict=True))
    caches.check_step(decoder_groups[0][-1])
    http_worker_count = context.client.info()["http_workers"]
    title = f"{CLIENT_COUNT} clients at {kv_len} keys, each step, with --http-workers {http_worker_count}"
    print_comparison(title, 1 / rate, "FastAPI route", 1 / baseline_rate)
    caches.delete_caches()


def time_many_caches(context: BenchmarkContext) -> None:
    caches, port = CacheFactory(context.client, context.device), context.service.port
    for kv_len in scale_size(8192, context.device), scale_size(32_768, context.device):
        decoders = [SocketDecoder(port, caches.create_caches(kv_len, CLIENT_COUNT), kv_len) for _ in range(3)]
        times = measure_median_latencies({"one request at a time": decoders[0].run_step}, context.seconds / 3)
        times["three at a time"] = 1 / measure_step_rate(decoders, 3, context.seconds / 3)
        kernel_seconds = _time_paged_kernel(context.device, kv_len)
        caches.check_step(decoders[0])
        for concurrency, seconds in times.items():
            title = f"{CLIENT_COUNT} caches a request at {kv_len} keys, {concurrency}"
            print_comparison(title, seconds, "bare kernel", kernel_seconds)
        print_stages(decoders[0].measure_stages())
        caches.delete_caches()


def time_append(context: BenchmarkContext) -> None:
    """Time an append to a long and an empty cache. With `window_left=0`, only the append can depend on the length."""
    kv_len = scale_size(1 << 20, context.device)
    k, v = (Inline(make_qkv()[name]).broadcast(1, KV_HEAD_COUNT, kv_len, HEAD_DIM) for name in "kv")
    context.client.attention(make_qkv()["q"], k, v, cache="long", position=0, window_left=0)
    calls = {
        name: SocketDecoder(context.service.port, [name], position, "window_left=0&").run_step
        for name, position in [("long", kv_len), ("short", 0)]
    }
    times = measure_median_latencies(calls, context.seconds / 2)
    print_comparison(f"Append at {kv_len} tokens", times["long"], "from 0 tokens", times["short"])
    for name in calls:
        context.client.delete_cache(name)


def _time_paged_kernel(device: torch.device, kv_len: int) -> float:
    """Return the seconds of paged attention over `CLIENT_COUNT` sequences of `kv_len` tokens, in this process."""
    format, backend = PageFormat(KV_HEAD_COUNT, HEAD_DIM, HEAD_DIM, DType.BFLOAT16), open_backend(device)
    shape = (CLIENT_COUNT, -(-kv_len // PAGE_TOKENS), format.page_bytes // 2)
    memory = torch.randn(shape, dtype=torch.bfloat16, device=device).view(torch.uint8)
    rows = [SequencePages(array("q", [page.data_ptr() for page in sequence]), kv_len, kv_len) for sequence in memory]
    q = StridedView.from_tensor(make_qkv(CLIENT_COUNT)["q"].to(device))
    outputs = {"out": StridedView.empty(q.layout, device)}
    call = partial(attend_pages, backend, format, rows, {"q": q}, AttentionOptions(), outputs)
    return measure_medians({"kernel": call}, time_wall_clock if backend.name == "cpu" else time_on_device)["kernel"]
