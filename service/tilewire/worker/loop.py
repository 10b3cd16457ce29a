"""A worker's event loop: receives requests, keeps a few batches on the device, and responds as they complete."""

import logging
import os
import select
import socket
import threading
from collections.abc import Sequence
from operator import attrgetter
from time import monotonic, sleep

import torch

from tilewire.errors import OutOfMemory, ServiceError, as_service_error
from tilewire.logs import log_event
from tilewire.metrics.kernel_metrics import KernelMetrics
from tilewire.pool.channel import Channel
from tilewire.pool.messages import Heartbeat, ResponseBufferTooSmall
from tilewire.worker.context import WorkerContext
from tilewire.worker.executor import Executor
from tilewire.worker.request import HttpProcessConnection, StageTimings, WorkerRequest
from tilewire.worker.scheduler import Scheduler
from tilewire.worker.state.store import StateStore
from tilewire.worker.transfers.base import PendingBatch
from tilewire.worker.write_order import WriteOrder

_MAX_IN_FLIGHT = 3
"""One batch each to upload, compute and download. The rest stay in the queue, where they can still be abandoned."""
_HEARTBEAT_INTERVAL_S = 0.25
_MAINTENANCE_INTERVAL_S = 0.25
_OUT_OF_MEMORY_MESSAGES = ("can't allocate memory", "bad_alloc")
"""On the CPU, torch raises a plain RuntimeError with one of these."""


class WorkerLoop:
    def __init__(self, supervisor: Channel, context: WorkerContext, store: StateStore, write_order: WriteOrder) -> None:
        self._supervisor = supervisor
        self._store = store
        self._write_order = write_order
        self._transfers = context.transfers
        self._busy_poll_s = context.settings.busy_poll_s
        self._metrics = KernelMetrics(context.metrics)
        self._scheduler = Scheduler()
        self._executor = Executor(context, store, self._scheduler)
        self._peers: dict[int, HttpProcessConnection] = {}
        self._poll = select.poll()
        self._poll.register(supervisor, select.POLLIN)
        self._in_flight: list[tuple[PendingBatch, Sequence[WorkerRequest]]] = []
        self._progress_at = monotonic()
        self._busy_poll_until = 0.0

    def run_forever(self) -> None:
        """Return when the supervisor exits. Raise `DeviceError` if the device fails."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        scheduler, maintenance_at = self._scheduler, 0.0
        try:
            while True:
                polled_at = monotonic()
                is_busy = scheduler.waiting or self._in_flight or polled_at < self._busy_poll_until
                self._receive_messages(0 if is_busy else _MAINTENANCE_INTERVAL_S * 1e3)
                if polled_at > maintenance_at:
                    maintenance_at = polled_at + _MAINTENANCE_INTERVAL_S
                    scheduler.expire_placeholders(polled_at)
                    self._store.delete_expired(scheduler.get_oldest_arrival(polled_at))
                if scheduler.waiting and len(self._in_flight) < _MAX_IN_FLIGHT and (request := scheduler.take_next()):
                    self._start_batch(request)
                elif is_busy:
                    os.sched_yield()  # The HTTP process may have been woken on this core.
                if self._in_flight:
                    self._complete_batches()
                else:
                    self._progress_at = monotonic()
        except EOFError:
            return
        except RuntimeError:
            self._transfers.check_device()
            raise

    def _send_heartbeats(self) -> None:
        while True:
            self._supervisor.send(Heartbeat(monotonic() - self._progress_at))
            sleep(_HEARTBEAT_INTERVAL_S)

    def _receive_messages(self, timeout_ms: float) -> None:
        """Read every channel to its end, so that requests from several HTTP processes can be sorted by arrival."""
        requests = []
        while events := self._poll.poll(timeout_ms):
            for descriptor, _ in events:
                if peer := self._peers.get(descriptor):
                    try:
                        requests += [WorkerRequest(peer, message) for message in peer.channel.receive()]
                    except EOFError:
                        self._remove_peer(descriptor)
                else:
                    for _ in self._supervisor.receive():
                        self._add_peer(self._supervisor.descriptors.popleft(), self._supervisor.descriptors.popleft())
            timeout_ms = 0
        for request in sorted(requests, key=attrgetter("arrived_at")):
            self._scheduler.add_request(request, self._write_order.admit_request)

    def _add_peer(self, descriptor: int, arena_descriptor: int) -> None:
        self._peers[descriptor] = HttpProcessConnection(Channel(socket.socket(fileno=descriptor)), arena_descriptor)
        self._poll.register(descriptor, select.POLLIN)

    def _remove_peer(self, descriptor: int) -> None:
        peer = self._peers.pop(descriptor)
        peer.is_connected = False
        self._poll.unregister(descriptor)
        peer.channel.socket.close()
        self._transfers.unpin_memory(peer)

    def _start_batch(self, request: WorkerRequest) -> None:
        if not request.mark_started():
            request.failure = ServiceError("the request was abandoned")
            self._send_response(request, (0.0, 0.0, 0.0))
            return
        # A name expires by the arrival time of the requests, so the time that they wait in the queue does not count.
        self._store.delete_expired(self._scheduler.get_oldest_arrival(request.arrived_at))
        batch = [request]
        self._transfers.begin_batch()
        try:
            self._executor.run_batch(batch)
        except Exception as error:
            failure = self._convert_error(error, batch)
            for member in batch:
                member.failure = member.failure or failure
        pending = self._transfers.end_batch()
        for member in [member for member in batch if isinstance(member.failure, ResponseBufferTooSmall)]:
            # The device has not used its blocks, so it need not wait for the batches before it.
            batch.remove(member)
            self._scheduler.await_resubmission(member)
            self._send_response(member, (0.0, 0.0, 0.0))
        self._in_flight.append((pending, batch))

    def _convert_error(self, error: Exception, batch: Sequence[WorkerRequest]) -> ServiceError | ResponseBufferTooSmall:
        """Return a new exception, because the traceback of `error` keeps the batch's tensors alive."""
        if known := error if isinstance(error, ResponseBufferTooSmall) else as_service_error(error):
            return type(known)(*known.args)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            map(str(error).count, _OUT_OF_MEMORY_MESSAGES)
        ):
            return OutOfMemory("the device has no memory left for this request; free resident state, or send less")
        self._transfers.check_device()
        log_event("job failed", logging.ERROR, error, request_ids=[request.request_id for request in batch])
        return ServiceError(
            "the worker failed on this request; the service's log has the cause, under the request's id"
        )

    def _complete_batches(self) -> None:
        for entry in self._in_flight[:]:
            pending, batch = entry
            if timings := pending.poll_timings():
                for request in batch:
                    self._send_response(request, timings)
                if costs := [request.cost for request in batch if request.cost and not request.failure]:
                    self._metrics.record_batch(costs, kernel_s=timings[1])
                self._in_flight.remove(entry)
                self._progress_at = monotonic()
                self._busy_poll_until = self._progress_at + self._busy_poll_s

    def _send_response(self, request: WorkerRequest, timings: StageTimings) -> None:
        # First, because the HTTP process may reuse the block that this copies as soon as it has the response.
        duplicates = self._write_order.complete_request(request)
        request.send_response(timings)
        for duplicate in duplicates:
            self._scheduler.add_request(duplicate, self._write_order.admit_request)
