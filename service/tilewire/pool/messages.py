"""The messages between the supervisor, the HTTP processes and the workers."""

from typing import Any, NamedTuple

from tilewire.errors import ServiceError
from tilewire.jobs.types import Space
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.settings import Settings

# Between an HTTP process and a worker. Every request sends one of each, so they are plain tuples, which pickle fastest.

WriteIdentity = tuple[bytes | None, int, float | None, bytes | None, bytes]
"""(session_id, epoch, retry_age_s, idempotency_key, request_digest). See `worker/write_order.py`."""

JobMessage = tuple[int, str, bytes, str, str, int, int, int, WriteIdentity | None, float]
"""(message_id, request_id, pickled_job, space_owner, space_name, body_offset, response_offset, response_capacity,
write_identity, arrived_at). The offsets are into the arena. `arrived_at` is the first submission's `monotonic()`."""

JobResponse = tuple[int, "bytes | ServiceError | ResponseBufferTooSmall | None", Any, float, float, float]
"""(message_id, outputs, metadata, upload_s, kernel_s, download_s). `outputs` is the pickled output layouts, None if the
HTTP process already has them, or the error."""

SessionEpochs = dict[str, BoundedCache[bytes, int]]
"""The highest epoch of each client session, by space owner and session id. A `defaultdict`."""


class ResponseBufferTooSmall(Exception):
    """The response needs a block of `args[0]` bytes. Nothing ran, and the HTTP process must resubmit the job."""


class ResourceKey(NamedTuple):
    """Identifies a resident tensor, KV cache or shared memory region."""

    space: Space
    kind: str
    """Such as "tensor" or "cache"."""
    name: str


# From the supervisor.


class StartHttp(NamedTuple):
    """Sent with the file descriptors of the metrics registry, the arena and the listening socket."""

    settings: Settings
    metrics_row: int


class StartWorker(NamedTuple):
    """Sent with the file descriptor of the metrics registry."""

    settings: Settings
    metrics_row: int
    worker_index: int
    lost: dict[ResourceKey, str]
    """The resources that earlier workers with this index held, each with the cause of that worker's exit."""
    preloaded: dict[ResourceKey, bytes] | None
    """The digests of the `--preload` tensors that the last worker held unmodified. None for the first worker."""
    epochs: SessionEpochs
    """The session epochs that earlier workers with this index reported."""


class Attach(NamedTuple):
    """To a worker, with the file descriptors of a socket to an HTTP process and of that process's arena."""


class WorkerUp(NamedTuple):
    """To an HTTP process, with the file descriptor of a socket to the worker."""

    ready: "WorkerReady"
    restarts: int


class WorkerDown(NamedTuple):
    """To an HTTP process, as soon as a worker has failed. Its process may not have exited yet."""

    worker_index: int
    cause: str


class WorkerExited(NamedTuple):
    """To an HTTP process, once the worker's process has exited and can no longer write to any arena."""

    worker_index: int


class WorkerHealth(NamedTuple):
    """To an HTTP process, when a worker's heartbeats stop and when they resume."""

    worker_index: int
    is_responsive: bool


# To the supervisor.


class HttpReady(NamedTuple):
    """From an HTTP process, once it is connected to every worker."""


class WorkerReady(NamedTuple):
    worker_index: int
    worker_count: int
    pid: int
    device: str
    backend: str
    details: dict[str, Any]
    """Additional fields for /v1/info."""


class Heartbeat(NamedTuple):
    busy_s: float
    """Seconds since the worker last completed a batch or was idle."""


class NameUpdate(NamedTuple):
    """The worker has created or deleted a resource, or has modified a preloaded tensor."""

    key: ResourceKey
    exists: bool
    preload_digest: bytes | None


class EpochUpdate(NamedTuple):
    """A client session has advanced to `epoch`."""

    owner: str
    session_id: bytes
    epoch: int


class FatalError(NamedTuple):
    """Sent before a child process exits on a fatal error. `cause` is the error message."""

    cause: str
