"""Serves a request that runs a job, in any format: socket, arena, worker, arena, socket."""

import asyncio
import pickle
from functools import partial
from time import perf_counter
from typing import Any

from tilewire.api.auth import check_write_allowed, get_space
from tilewire.api.body import BodyReceiver
from tilewire.api.busy_poll import BusyPoller
from tilewire.api.endpoint import Endpoint, HttpResponse, Request
from tilewire.api.json_subprocess import MAX_INLINE_JSON_BYTES, JsonSubprocess
from tilewire.api.parse_cache import MAX_CACHED_HEAD_BYTES, ParseCache, PreparedRequest
from tilewire.api.write_identity import read_write_identity
from tilewire.jobs.validation import check_response_size
from tilewire.metrics.families import ACTIVE_REQUESTS, QUEUED_BYTES
from tilewire.metrics.requests import RequestMetrics
from tilewire.metrics.shared_registry import SharedMetricsRegistry
from tilewire.pool.arena import compute_output_offsets
from tilewire.pool.pool import WorkerPool
from tilewire.settings import Settings
from tilewire.wire.exchange import Exchange
from tilewire.wire.tensors import Bytes, HostTensor

_GAUGE_INTERVAL_S = 0.25
_MAX_REUSED_HEAD_BYTES = 1 << 11
_TIMING = b"%bserver-timing: receive;dur=%.3f, queue;dur=%.3f, upload;dur=%.3f, kernel;dur=%.3f, download;dur=%.3f\r\n"


class JobDispatcher:
    def __init__(self, settings: Settings, pool: WorkerPool, registry: SharedMetricsRegistry) -> None:
        self.settings = settings
        self.pool = pool
        self.registry = registry
        self.metrics = RequestMetrics(registry)
        self._active_count = 0
        self._json_subprocess = JsonSubprocess()
        self._parse_cache = ParseCache(self._json_subprocess)
        self._busy_poller = BusyPoller(settings.busy_poll_s)
        self._sample_gauges()

    async def serve_request(
        self, exchange: Exchange, endpoint: Endpoint, path_parameters: tuple[str, ...], request_id: str, owner: str
    ) -> None:
        pool, headers = self.pool, exchange.headers
        space = get_space(owner, headers)
        pool.check_capacity(self._active_count)
        receiver, response_block, unmask, identity = BodyReceiver(pool.arena, pool.limits), None, None, None
        self._active_count += 1
        try:
            tensor_start = endpoint.get_tensor_start(headers) if endpoint.get_tensor_start else 0
            body = await receiver.receive_body(exchange, tensor_start)
            head: Any = body[: endpoint.get_head_length(headers, body)]
            if len(head) <= MAX_CACHED_HEAD_BYTES:
                head, unmask = endpoint.mask_head(bytes(head)) if endpoint.mask_head else (bytes(head), None)
            request = Request(path_parameters, exchange.query, headers.get(b"accept", b""), head, len(body))
            prepared, job = await self._parse_cache.prepare_job(endpoint, request, pool.limits)
            if prepared.options.writes:
                check_write_allowed(space, headers)
                identity = await read_write_identity(exchange, body)

            receive_s = perf_counter() - exchange.started
            self._busy_poller.extend_deadline()
            assert receiver.block
            (_, outputs, metadata, upload_s, kernel_s, download_s), response_block = await pool.run_job(
                (request_id, job, space, receiver.block, receiver.start, identity), prepared.options, receive_s
            )
            completed = perf_counter()
            receiver.release_block()

            memory, last = pool.arena.memory[response_block.start :], prepared.last_response
            if last and last[0] == outputs and last[1] == metadata:
                _, _, response, ranges = last
            else:
                response, ranges = await self._encode_response(prepared, memory, outputs, metadata)
            response_head = unmask(response.head) if unmask else response.head
            parts: list[Bytes] = [response_head, *[memory[start:end] for start, end in ranges]]
            queue_s = max(completed - exchange.started - receive_s - upload_s - kernel_s - download_s, 0)
            stages = receive_s, queue_s, upload_s, kernel_s, download_s
            await exchange.send_response(200, _TIMING % (response.headers, *[1e3 * value for value in stages]), parts)
            self._busy_poller.extend_deadline()
            self.metrics.record_success(
                endpoint.op, (*stages, perf_counter() - completed), len(body), sum(map(len, parts))
            )
        finally:
            self._active_count -= 1
            receiver.release_block()
            if response_block:
                response_block.release()

    def _sample_gauges(self) -> None:
        """Update the queue gauges on a timer, so that they cost requests nothing."""
        self.registry.get_series(ACTIVE_REQUESTS).set(self._active_count)
        self.registry.get_series(QUEUED_BYTES).set(self.pool.arena.bodies.used)
        asyncio.get_running_loop().call_later(_GAUGE_INTERVAL_S, self._sample_gauges)

    async def _encode_response(
        self, prepared: PreparedRequest, memory: memoryview, outputs: Any, metadata: Any
    ) -> tuple[HttpResponse, list[tuple[int, int]]]:
        """Return the response, and the byte ranges of `memory` that follow its head."""
        layouts = pickle.loads(outputs) if outputs else prepared.outputs
        check_response_size(layouts, self.pool.limits, prepared.encodes_text)
        offsets, nbytes = compute_output_offsets(layouts)
        ranges = {name: (offsets[name], offsets[name] + layout.nbytes) for name, layout in layouts.items()}
        tensors = {
            name: HostTensor(out.dtype, out.shape, memory[slice(*ranges[name])]) for name, out in layouts.items()
        }
        if prepared.encodes_text and nbytes > MAX_INLINE_JSON_BYTES:
            response = await self._json_subprocess.run_function(
                # A memoryview cannot be pickled.
                lambda: partial(
                    prepared.encode,
                    {name: out._replace(data=bytes(out.data)) for name, out in tensors.items()},
                    metadata,
                )
            )
        else:
            response = prepared.encode(tensors, metadata)
        encoded = response, [ranges[name] for name in response.tensor_names]
        if not prepared.encodes_text and len(response.head) <= _MAX_REUSED_HEAD_BYTES:
            prepared.last_response = outputs, metadata, *encoded
        return encoded
