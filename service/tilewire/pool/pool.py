"""An HTTP process's view of the workers: tracks their state, selects one for each job, and waits for the response."""

import asyncio
import socket
from collections.abc import Iterable
from itertools import count
from time import monotonic
from typing import NamedTuple

from tilewire.errors import Overloaded, ServiceError, TimedOut, Unavailable
from tilewire.jobs.types import Space
from tilewire.metrics.families import HTTP_ROWS, QUEUE_DEPTH
from tilewire.metrics.shared_registry import SharedMetricsRegistry
from tilewire.pool import messages
from tilewire.pool.arena import ABANDONED, STARTED, Arena, ArenaBlock
from tilewire.pool.channel import AsyncChannel, Channel
from tilewire.pool.routing import get_worker_index
from tilewire.settings import Settings

_STILL_STARTING = "the workers are still starting; /readyz returns 200 once they are ready"
_NEVER_RAN = "the request never ran, so nothing was written"
_FLAG_DELAY_S = 0.001
"""Python has no memory fence. This is far longer than a store takes to become visible to another core."""


JobRequest = tuple[str, bytes, Space, ArenaBlock, int, messages.WriteIdentity | None]
"""(request_id, pickled_job, space, body_block, body_offset, write_identity)."""


class DispatchOptions(NamedTuple):
    """`response_bytes` is the size of the response block. For a stateful job it is an estimate."""

    stateful: bool
    writes: bool
    response_bytes: int
    timeout_s: float | None


class WorkerConnection:
    """An HTTP process's connection to one worker."""

    def __init__(self, message: messages.WorkerUp, registry: SharedMetricsRegistry, http_process_count: int) -> None:
        self.worker, self.restarts = message
        self.is_connected = self.is_responsive = True
        self.failure_message = f"worker {self.worker.worker_index} stopped, and is being replaced"
        self.channel = AsyncChannel(self._handle_response, self._handle_close)
        self.pending: dict[int, tuple[asyncio.Future[messages.JobResponse | None], ArenaBlock, ArenaBlock]] = {}
        self._message_ids = count()
        self._loop = asyncio.get_running_loop()
        self._depth_gauge = registry.get_series(QUEUE_DEPTH, str(self.worker.worker_index))
        self._depth_gauge.set(0)
        self._depths = registry.get_gauge_view(
            HTTP_ROWS[:http_process_count], QUEUE_DEPTH, str(self.worker.worker_index)
        )

    @property
    def queue_depth(self) -> int:
        """The number of jobs that the worker has not responded to, from all HTTP processes."""
        return int(sum(self._depths))

    @property
    def state(self) -> str:
        return "restarting" if not self.is_connected else "ready" if self.is_responsive else "unresponsive"

    def get_load_key(self) -> tuple[bool, bool, int, int]:
        """The worker with the lowest key gets the next stateless job."""
        return not self.is_connected, not self.is_responsive, self.queue_depth, self.worker.worker_index

    def submit_job(
        self, request: JobRequest, block: ArenaBlock, arrived_at: float
    ) -> asyncio.Future[messages.JobResponse | None]:
        """The result is None if the worker fails. The body and the response `block` are retained until it is done."""
        if not self.is_connected:
            raise Unavailable(self.failure_message)
        message_id = next(self._message_ids)
        request_id, job, (owner, space), body_block, body_offset, identity = request
        # Before the send, or other HTTP processes could see a busy worker as idle.
        self._depth_gauge.set(len(self.pending) + 1)
        self.channel.send(
            (message_id, request_id, job, owner, space, body_offset, block.start, block.size, identity, arrived_at)
        )
        future = self._loop.create_future()
        self.pending[message_id] = future, body_block.retain(), block.retain()
        return future

    def disconnect(self, cause: str) -> None:
        self.failure_message = f"worker {self.worker.worker_index} is being replaced: {cause}"
        self.channel.close()
        self._handle_close()

    def release_blocks(self) -> None:
        """Call only once the worker has exited: a GPU can still write after its process has closed its sockets."""
        for message_id in list(self.pending):
            self._pop_pending(message_id)

    def _handle_response(self, response: messages.JobResponse) -> None:
        if not (future := self._pop_pending(response[0])).done():
            future.set_result(response)

    def _pop_pending(self, message_id: int) -> asyncio.Future[messages.JobResponse | None]:
        future, body_block, response_block = self.pending.pop(message_id)
        self._depth_gauge.set(len(self.pending))
        body_block.release()
        response_block.release()
        return future

    def _handle_close(self) -> None:
        self.is_connected = False
        for future, _, _ in self.pending.values():
            if not future.done():
                future.set_result(None)


class WorkerPool:
    def __init__(self, arena: Arena, settings: Settings, registry: SharedMetricsRegistry) -> None:
        self.arena = arena
        self.limits = settings.limits
        self.connections: dict[int, WorkerConnection] = {}
        self._http_process_count = settings.http_workers
        self._registry = registry
        self._worker_count = 0  # Unknown until the first worker is ready.

    @property
    def is_ready(self) -> bool:
        return 0 < self._worker_count == sum(connection.state == "ready" for connection in self.connections.values())

    def check_ready(self) -> None:
        if not self.is_ready:
            states = dict.fromkeys(range(self._worker_count or 1), "starting")
            states |= {index: connection.state for index, connection in self.connections.items()}
            raise Unavailable(", ".join(f"worker {index} is {state}" for index, state in states.items()))

    def check_capacity(self, active_count: int) -> None:
        """Raise unless another request fits in the queue. An abandoned job counts until its worker responds."""
        if not self._worker_count:
            raise Unavailable(_STILL_STARTING)
        pending_count = sum([len(connection.pending) for connection in self.connections.values()])
        if max(active_count, pending_count) >= self.limits.max_queued_requests:
            raise Overloaded(f"the queue is full; {self.limits.format_limit_hint('max_queued_requests')}")

    async def watch_supervisor(self, supervisor: Channel, received: Iterable[object]) -> None:
        """Handle the supervisor's messages, starting with those already `received`, until it exits."""
        readable = asyncio.Event()
        loop = asyncio.get_running_loop()
        while True:
            for message in received:
                await self._handle_message(supervisor, message)
            loop.add_reader(supervisor.fileno(), readable.set)
            await readable.wait()
            loop.remove_reader(supervisor.fileno())
            readable.clear()
            received = supervisor.receive()

    async def _handle_message(self, supervisor: Channel, message: object) -> None:
        match message:
            case messages.WorkerUp(ready):
                connection = WorkerConnection(message, self._registry, self._http_process_count)
                await connection.channel.connect(socket.socket(fileno=supervisor.descriptors.popleft()))
                self.connections[ready.worker_index], self._worker_count = connection, ready.worker_count
                self.limits = self.limits.with_backend_defaults(ready.backend)
                if self.is_ready:
                    supervisor.send(messages.HttpReady())
            case messages.WorkerDown(worker_index, cause) if worker_index in self.connections:
                self.connections[worker_index].disconnect(cause)
            case messages.WorkerExited(worker_index) if worker_index in self.connections:
                self.connections[worker_index].release_blocks()
            case messages.WorkerHealth(worker_index, is_responsive):
                self.connections[worker_index].is_responsive = is_responsive

    async def run_job(
        self, request: JobRequest, options: DispatchOptions, elapsed_s: float
    ) -> tuple[messages.JobResponse, ArenaBlock]:
        """Run a job on a worker. Return its response and the response block, which the caller must release."""
        memory, allocator, nbytes = self.arena.memory, self.arena.responses, options.response_bytes
        arrived_at = monotonic()
        deadline = None if options.timeout_s is None else arrived_at + options.timeout_s - elapsed_s
        while True:
            block = allocator.allocate_fifo(nbytes) or await self._wait_for_block(nbytes, options, deadline)
            memory[block.start + ABANDONED] = memory[block.start + STARTED] = 0
            try:
                if deadline is not None and deadline <= monotonic():
                    raise TimeoutError
                connection = self._select_worker(request[2], options.stateful)
                future = connection.submit_job(request, block, arrived_at)
                response = await (future if deadline is None else asyncio.wait_for(future, deadline - monotonic()))
                if response is None:
                    error = Unavailable(f"{connection.failure_message}; {self._describe_outcome(options, block)}")
                    if memory[block.start + STARTED]:
                        # This request may have hung or crashed the worker, and would do the same to the next one.
                        raise error.with_header("x-should-retry", "false")
                    if options.stateful:
                        raise error
                elif isinstance(response[1], ServiceError):
                    raise response[1]
                elif isinstance(response[1], messages.ResponseBufferTooSmall):
                    nbytes = response[1].args[0]
                else:
                    return response, block.retain()
            except TimeoutError:
                memory[block.start + ABANDONED] = 1
                await asyncio.sleep(_FLAG_DELAY_S)
                raise _create_timeout_error(options, self._describe_outcome(options, block)) from None
            finally:
                memory[block.start + ABANDONED] = 1
                block.release()

    async def _wait_for_block(self, nbytes: int, options: DispatchOptions, deadline: float | None) -> ArenaBlock:
        try:
            async with asyncio.timeout(None if deadline is None else deadline - monotonic()):
                return await self.arena.responses.allocate_when_free(nbytes)
        except TimeoutError:
            raise _create_timeout_error(options, _NEVER_RAN) from None

    def _select_worker(self, space: Space, is_stateful: bool) -> WorkerConnection:
        if self._worker_count == 1:
            return self.connections[0]
        if not is_stateful:
            return min(self.connections.values(), key=WorkerConnection.get_load_key)
        if connection := self.connections.get(get_worker_index(space, self._worker_count)):
            return connection
        raise Unavailable(_STILL_STARTING)

    def _describe_outcome(self, options: DispatchOptions, block: ArenaBlock) -> str:
        if not self.arena.memory[block.start + STARTED]:
            return _NEVER_RAN
        effect = "so its write may have happened" if options.writes else "but it writes nothing"
        return f"the request had started, {effect}"


def _create_timeout_error(options: DispatchOptions, outcome: str) -> TimedOut:
    return TimedOut(f"timeout_s: {options.timeout_s:g} s passed; {outcome}")
