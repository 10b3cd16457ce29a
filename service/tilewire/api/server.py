"""Runs uvicorn on the socket that the supervisor opened."""

import asyncio
import gc
import resource
import socket
from functools import partial

import uvicorn
import uvloop

from tilewire.api.app import create_app
from tilewire.api.dispatcher import JobDispatcher
from tilewire.api.request_handler import RequestHandler
from tilewire.metrics.families import open_registry
from tilewire.pool.arena import Arena
from tilewire.pool.channel import Channel
from tilewire.pool.listeners import BACKLOG
from tilewire.pool.messages import FatalError, StartHttp
from tilewire.pool.pool import WorkerPool
from tilewire.wire.connection import Connection


def serve_http(supervisor: Channel, start: StartHttp, received: list[object]) -> None:
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The usual soft limit of 1,024 is too low for many idle connections.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    uvloop.run(_run_server(supervisor, start, received))


async def _run_server(supervisor: Channel, start: StartHttp, received: list[object]) -> None:
    settings, limits = start.settings, start.settings.limits
    metrics_fd, arena_fd, listener_fd = (supervisor.descriptors.popleft() for _ in range(3))
    registry = open_registry(metrics_fd, start.metrics_row)
    pool = WorkerPool(Arena(arena_fd, limits), settings, registry)
    dispatcher = JobDispatcher(settings, pool, registry)
    app = create_app(dispatcher)
    config = uvicorn.Config(
        app,
        http=partial(Connection, RequestHandler(dispatcher, app).handle_request, limits.stall_timeout_s),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        backlog=BACKLOG,
        timeout_graceful_shutdown=settings.drain_timeout_s,  # type: ignore[arg-type]
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    try:
        config.load()
    except OSError as error:
        supervisor.send(FatalError(f"--ssl-certfile and --ssl-keyfile do not hold a certificate and its key: {error}"))
        return
    gc.freeze()
    async with asyncio.TaskGroup() as tasks:
        supervisor_task = tasks.create_task(pool.watch_supervisor(supervisor, received))
        await uvicorn.Server(config).serve([socket.socket(fileno=listener_fd)])
        supervisor_task.cancel()
