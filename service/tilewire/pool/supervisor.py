"""The `serve` process: starts the HTTP processes and the workers, connects them, and replaces any that fail.

No request passes through it. It tracks each worker's resource names and session epochs, so that a replacement can
respond with 410 for lost state and can still reject delayed writes.
"""

import logging
import os
import select
import signal
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import monotonic

from tilewire.logs import log_event
from tilewire.metrics.families import HTTP_ROWS, RESTARTS, SUPERVISOR_ROW, WORKER_ROWS, WORKER_UP, open_registry
from tilewire.pool import messages
from tilewire.pool.arena import create_arena, create_memory_file
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.pool.channel import Channel
from tilewire.pool.subprocesses import spawn_child
from tilewire.settings import Settings

_POLL_INTERVAL_S = 0.1
_UNRESPONSIVE_AFTER_S = 3
_HEARTBEAT_TIMEOUT_S = 15
"""A worker sends heartbeats from a separate thread, so a long job does not stop them."""
_STABLE_UPTIME_S = 10
"""A process that was ready for this long is restarted immediately. Each shorter uptime doubles the delay."""
_MAX_BACKOFF_S = 30
_MAX_SESSIONS = 1 << 16
"""Per API key and worker. Only a session that has had a write with an unknown outcome takes an entry."""


class StartFailed(Exception):
    """The service could not become ready."""


@dataclass(eq=False, kw_only=True)
class _ProcessSlot:
    """The state of one child process, which persists across its restarts."""

    index: int
    metrics_row: int
    process: subprocess.Popen[bytes] = field(init=False)
    channel: Channel | None = None
    is_exiting: bool = False
    """The process has closed its channel, but has not exited yet."""
    start_at: float | None = 0
    started_at: float = 0
    ready_at: float | None = None
    backoff_s: float = 0
    restarts: int = -1
    cause: str | None = None


@dataclass(eq=False, kw_only=True)
class _HttpProcessSlot(_ProcessSlot):
    listener: socket.socket
    arena: int = -1


@dataclass(eq=False, kw_only=True)
class _WorkerSlot(_ProcessSlot):
    ready: messages.WorkerReady | None = None
    heartbeat_age_s: float = 0
    startup_timeout_s: float = inf
    """The first start may compile kernels, so only a restart has a timeout."""
    resources: dict[messages.ResourceKey, bytes | None] = field(default_factory=dict)
    """The names that the worker holds, each with its digest if it is an unmodified `--preload` tensor."""
    preloaded: dict[messages.ResourceKey, bytes] | None = None
    lost: dict[messages.ResourceKey, str] = field(default_factory=dict)
    epochs: messages.SessionEpochs = field(default_factory=lambda: defaultdict(partial(BoundedCache, _MAX_SESSIONS)))


class Supervisor:
    def __init__(
        self, settings: Settings, listeners: list[socket.socket], on_ready: Callable[[list[str]], None]
    ) -> None:
        self._settings = settings
        self._on_ready = on_ready  # Takes the device of each worker.
        self._metrics_fd = create_memory_file("tilewire-metrics")
        self._metrics = open_registry(self._metrics_fd, SUPERVISOR_ROW)
        for label in RESTARTS.labels["process"]:
            self._metrics.get_series(RESTARTS, label).add(0)  # Prometheus sees no increase in a counter's first sample.
        self._http_processes = [
            _HttpProcessSlot(index=index, metrics_row=HTTP_ROWS[index], listener=listener)
            for index, listener in enumerate(listeners)
        ]
        self._workers: list[_WorkerSlot] = []
        # On GPUs, worker 0 starts first: it counts the devices, and builds the kernel pack that the others need.
        self._add_workers((settings.workers or 1) if settings.device == "cpu" else 1)
        self._has_started = False
        self._signal_count = 0

    def run(self) -> None:
        """Serve until SIGTERM or Ctrl+C, then drain. A second signal aborts the drain."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._count_signal)
        try:
            while not self._signal_count:
                self._start_due_children()
                self._poll_children()
            self._drain_requests()
        finally:
            for child in (*self._http_processes, *self._workers):
                if child.channel or child.is_exiting:
                    _kill_process_group(child)
                    child.process.wait()

    def _count_signal(self, signal_number: int, frame: object) -> None:
        self._signal_count += 1

    def _drain_requests(self) -> None:
        log_event("draining")
        for http_process in self._http_processes:
            http_process.listener.close()
            if http_process.channel:
                http_process.process.terminate()
        deadline = monotonic() + self._settings.drain_timeout_s + 2
        while (
            any(http_process.channel for http_process in self._http_processes)
            and monotonic() < deadline
            and self._signal_count < 2
        ):
            self._poll_children()

    def _add_workers(self, worker_count: int) -> None:
        indices = range(len(self._workers), worker_count)
        self._workers += [_WorkerSlot(index=index, metrics_row=WORKER_ROWS[index]) for index in indices]

    def _start_due_children(self) -> None:
        for child in (*self._workers, *self._http_processes):
            if child.start_at is not None and child.start_at <= monotonic():
                child.process, parent_socket = spawn_child(
                    "tilewire.worker" if isinstance(child, _WorkerSlot) else "tilewire.api"
                )
                child.channel, child.start_at, child.ready_at, child.cause = Channel(parent_socket), None, None, None
                child.restarts, child.started_at = child.restarts + 1, monotonic()
                self._send_start_message(child, child.channel)

    def _send_start_message(self, child: _ProcessSlot, channel: Channel) -> None:
        settings = self._settings
        if isinstance(child, _WorkerSlot):
            start = messages.StartWorker(
                settings, child.metrics_row, child.index, child.lost, child.preloaded, child.epochs
            )
            channel.send(start, [self._metrics_fd])
        elif isinstance(child, _HttpProcessSlot):
            child.arena = create_arena(settings.limits)
            descriptors = [self._metrics_fd, child.arena, child.listener.fileno()]
            channel.send(messages.StartHttp(settings, child.metrics_row), descriptors)
            for worker in self._workers:
                self._connect_processes(child, worker)

    def _connect_processes(self, http_process: _HttpProcessSlot, worker: _WorkerSlot) -> None:
        if http_process.channel and worker.channel and worker.ready:
            http_end, worker_end = socket.socketpair()
            with http_end, worker_end:
                worker.channel.send(messages.Attach(), [worker_end.fileno(), http_process.arena])
                http_process.channel.send(messages.WorkerUp(worker.ready, worker.restarts), [http_end.fileno()])

    def _poll_children(self) -> None:
        running = {child.channel: child for child in (*self._http_processes, *self._workers) if child.channel}
        poll_start = monotonic()
        for channel in select.select(running, [], [], _POLL_INTERVAL_S)[0]:
            self._receive_messages(running[channel], channel)
        for child in (*self._http_processes, *self._workers):
            if child.is_exiting and (status := child.process.poll()) is not None:
                self._handle_child_exit(child, status)
        # Capped, so that time during which the supervisor itself was suspended does not count against the workers.
        elapsed_s = min(monotonic() - poll_start, 2 * _POLL_INTERVAL_S)
        for worker in self._workers:
            if worker.ready and worker.channel:
                self._check_worker_health(worker, worker.heartbeat_age_s + elapsed_s)
            elif worker.channel and not worker.cause and monotonic() - worker.started_at > worker.startup_timeout_s:
                self._kill_child(worker, f"it was not ready after {worker.startup_timeout_s:.0f} s, so it was killed")
                worker.startup_timeout_s *= 2  # It may have been slow rather than hung.
            is_up = worker.ready is not None and worker.heartbeat_age_s < _UNRESPONSIVE_AFTER_S
            self._metrics.get_series(WORKER_UP, str(worker.index)).set(is_up)

    def _receive_messages(self, child: _ProcessSlot, channel: Channel) -> None:
        try:
            received = channel.receive()
        except EOFError:
            channel.socket.close()
            child.channel, child.is_exiting = None, True
            return
        for message in received:
            if isinstance(message, messages.FatalError):
                self._kill_child(child, message.cause)
            elif isinstance(child, _WorkerSlot):
                self._handle_worker_message(child, message)
            else:
                child.ready_at = monotonic()
        if not self._has_started and all(http_process.ready_at for http_process in self._http_processes):
            self._has_started = True
            self._on_ready([worker.ready.device for worker in self._workers if worker.ready])

    def _handle_worker_message(self, worker: _WorkerSlot, message: object) -> None:
        match message:
            case messages.WorkerReady():
                worker.ready, worker.ready_at, worker.heartbeat_age_s = message, monotonic(), 0
                worker.startup_timeout_s = monotonic() - worker.started_at + self._get_watchdog_s(message)
                log_event("worker ready", worker=worker.index, worker_pid=message.pid, device=message.device)
                self._add_workers(message.worker_count)
                for http_process in self._http_processes:
                    self._connect_processes(http_process, worker)
            case messages.NameUpdate(key, exists, preload_digest):
                worker.lost.pop(key, None)
                worker.resources[key] = preload_digest
                if not exists:
                    del worker.resources[key]
            case messages.EpochUpdate(owner, session_id, epoch):
                worker.epochs[owner].put(session_id, epoch)
            case messages.Heartbeat(busy_s):
                self._check_worker_health(worker, 0, busy_s)

    def _check_worker_health(self, worker: _WorkerSlot, heartbeat_age_s: float, busy_s: float = 0) -> None:
        assert worker.ready
        if (is_responsive := heartbeat_age_s < _UNRESPONSIVE_AFTER_S) != (
            worker.heartbeat_age_s < _UNRESPONSIVE_AFTER_S
        ):
            self._notify_http_processes(messages.WorkerHealth(worker.index, is_responsive))
        worker.heartbeat_age_s = heartbeat_age_s
        watchdog_s = self._get_watchdog_s(worker.ready)
        if not worker.cause and (busy_s > watchdog_s or heartbeat_age_s > min(watchdog_s, _HEARTBEAT_TIMEOUT_S)):
            self._kill_child(worker, f"it hung for {max(busy_s, heartbeat_age_s):.0f} s, and the watchdog killed it")

    def _get_watchdog_s(self, ready: messages.WorkerReady) -> float:
        return self._settings.limits.with_backend_defaults(ready.backend).watchdog_s

    def _notify_http_processes(self, message: object) -> None:
        for http_process in self._http_processes:
            if http_process.channel:
                http_process.channel.send(message)

    def _kill_child(self, child: _ProcessSlot, cause: str) -> None:
        """Fail a worker's requests immediately: a process that is blocked in a GPU driver can take long to exit."""
        child.cause = child.cause or cause
        child.process.kill()
        if isinstance(child, _WorkerSlot):
            self._notify_http_processes(messages.WorkerDown(child.index, child.cause))

    def _handle_child_exit(self, child: _ProcessSlot, status: int) -> None:
        child.is_exiting = False
        _kill_process_group(child)  # Any compiler subprocesses.
        if self._signal_count and isinstance(child, _HttpProcessSlot):
            return
        kind = "worker" if isinstance(child, _WorkerSlot) else "HTTP process"
        exit_description = f"it was killed by signal {-status}" if status < 0 else f"it exited with status {status}"
        cause = child.cause or exit_description
        if not self._has_started:
            raise StartFailed(child.cause or f"{kind} {child.index} did not start: {exit_description}")
        was_stable = child.ready_at is not None and monotonic() - child.ready_at > _STABLE_UPTIME_S
        delay_s = 0 if was_stable else child.backoff_s
        child.start_at, child.backoff_s = monotonic() + delay_s, min(max(2 * delay_s, 0.5), _MAX_BACKOFF_S)
        log_event(f"{kind} lost", logging.ERROR, number=child.index, cause=cause, restart_in_s=delay_s)
        self._metrics.clear_gauges(child.metrics_row)
        self._metrics.get_series(RESTARTS, "worker" if kind == "worker" else "http").add()
        if isinstance(child, _HttpProcessSlot):
            os.close(child.arena)
        elif isinstance(child, _WorkerSlot):
            self._mark_state_lost(child, cause)

    def _mark_state_lost(self, worker: _WorkerSlot, cause: str) -> None:
        lost = [*worker.lost.items(), *((key, cause) for key, digest in worker.resources.items() if not digest)]
        worker.lost, worker.ready = dict(lost[-self._settings.limits.max_names :]), None
        worker.preloaded = {key: digest for key, digest in worker.resources.items() if digest}
        worker.resources = dict(worker.preloaded)
        self._notify_http_processes(messages.WorkerDown(worker.index, cause))
        self._notify_http_processes(messages.WorkerExited(worker.index))


def _kill_process_group(child: _ProcessSlot) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.process.pid, signal.SIGKILL)
