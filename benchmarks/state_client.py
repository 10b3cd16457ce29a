"""Decode loops for the benchmarks. Each appends the same token to its KV caches at every step."""

import multiprocessing
import re
import select
import socket
import time
from collections.abc import Sequence
from statistics import median

import torch
from safetensors.torch import load, save

from tilewire import Client

HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM = 32, 8, 128
_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_SERVER_TIMING_PATTERN = re.compile(rb"(\w+);dur=([\d.]+)")


def make_qkv(batch_size: int = 1) -> dict[str, torch.Tensor]:
    head_counts = {"q": HEAD_COUNT, "k": KV_HEAD_COUNT, "v": KV_HEAD_COUNT}
    return {name: torch.randn(batch_size, count, 1, HEAD_DIM).bfloat16() for name, count in head_counts.items()}


class ClientDecoder:
    """Sends decode steps through `tilewire.Client`."""

    def __init__(self, client: Client, cache_names: list[str], position: int) -> None:
        self.qkv, self.cache_names, self.position = make_qkv(len(cache_names)), cache_names, position
        self._client = client
        self._cache = cache_names if len(cache_names) > 1 else cache_names[0]

    def run_step(self) -> torch.Tensor:
        self.position += 1
        return self._client.attention(**self.qkv, cache=self._cache, position=self.position - 1)

    fetch_output = run_step


class SocketDecoder:
    """Sends pre-encoded decode steps on a raw socket, so that the client's time is negligible."""

    def __init__(self, port: int, cache_names: list[str], position: int, query_prefix: str = "") -> None:
        self.qkv, self.cache_names, self.position = make_qkv(len(cache_names)), cache_names, position
        body = save(self.qkv)
        self._prefix = f"POST /v1/attention?{query_prefix}cache={','.join(cache_names)}&position=".encode()
        self._suffix = b" HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        self._buffer = bytearray(len(body) + 4096)
        self._view = memoryview(self._buffer)
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send_request(self) -> None:
        self.socket.sendmsg([self._prefix, b"%d" % self.position, self._suffix])
        self.position += 1

    def receive_response(self) -> memoryview:
        received_bytes, header_end = 0, -1
        while header_end < 0:
            received_bytes += self._receive_into(self._view[received_bytes:])
            header_end = self._buffer.find(b"\r\n\r\n", 0, received_bytes)
        body_end = header_end + 4 + int(_CONTENT_LENGTH_PATTERN.search(self._buffer, 0, header_end)[1])
        while received_bytes < body_end:
            received_bytes += self._receive_into(self._view[received_bytes:body_end], socket.MSG_WAITALL)
        if not self._buffer.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(self._buffer[: min(body_end, 1000)])
        return self._view[header_end + 4 : body_end]

    def run_step(self) -> memoryview:
        self.send_request()
        return self.receive_response()

    def fetch_output(self) -> torch.Tensor:
        return load(bytes(self.run_step()))["out"]

    def measure_stages(self) -> str:
        """Return the median microseconds of each stage in the Server-Timing header, as text."""
        samples = [_SERVER_TIMING_PATTERN.findall(self._buffer, 0, 1000) for _ in range(21) if self.run_step()]
        stages = {stage[0][0].decode(): median(float(ms) for _, ms in stage) for stage in zip(*samples, strict=True)}
        return ", ".join(f"{name} {ms * 1e3:.0f}" for name, ms in stages.items())

    def _receive_into(self, view: memoryview, flags: int = 0) -> int:
        if not (byte_count := self.socket.recv_into(view, 0, flags)):
            raise ConnectionError("the server closed the connection")
        return byte_count


Decoder = ClientDecoder | SocketDecoder


def measure_step_rate(decoders: Sequence[SocketDecoder], process_count: int, seconds: float) -> float:
    """Return the total steps per second of `decoders`. Each waits for a response before it sends its next step."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(process_count), context.Queue()

    def run_decoders(process_index: int) -> None:
        barrier.wait(60)
        start_time, own_decoders = time.perf_counter(), decoders[process_index::process_count]
        _decode_until(own_decoders, start_time + seconds)
        results.put((process_index, start_time, time.perf_counter(), [decoder.position for decoder in own_decoders]))

    processes = [context.Process(target=run_decoders, args=(index,)) for index in range(process_count)]
    for process in processes:
        process.start()
    reports = [results.get(timeout=seconds + 60) for _ in processes]
    step_count = 0
    for process_index, _, _, positions in reports:
        for decoder, position in zip(decoders[process_index::process_count], positions, strict=True):
            step_count, decoder.position = step_count + position - decoder.position, position
    return step_count / (max(report[2] for report in reports) - min(report[1] for report in reports))


def _decode_until(decoders: Sequence[SocketDecoder], deadline: float) -> None:
    pending, poll = {decoder.socket.fileno(): decoder for decoder in decoders}, select.epoll()
    for descriptor, decoder in pending.items():
        poll.register(descriptor, select.EPOLLIN)
        decoder.send_request()
    while pending:
        for descriptor, _ in poll.poll():
            pending[descriptor].receive_response()
            if time.perf_counter() < deadline:
                pending[descriptor].send_request()
            else:
                del pending[descriptor]
