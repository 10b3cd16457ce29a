"""The service's configuration. Each field is a flag of `tilewire serve` and a `TILEWIRE_*` environment variable."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ByteSize, DirectoryPath, Field, FilePath, model_validator

from tilewire_kernels.specs.fields import CaseInsensitive, FrozenModel

MAX_WORKERS = 64

Count = Annotated[int, Field(ge=1)]
Size = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def format_flag(field: str) -> str:
    return "--" + field.replace("_", "-")


class Limits(FrozenModel):
    """The limits on requests and queues, as /v1/info lists them."""

    max_body_bytes: Size = ByteSize(2 << 30)
    """The maximum size of a request body, after decompression."""
    max_json_bytes: Size = ByteSize(64 << 20)
    """The maximum size of the JSON text in a request, and of the tensor data in a JSON response."""
    max_output_bytes: Size = ByteSize(2 << 30)
    """The maximum size of the tensor data in a response."""
    max_elements: Count = 1 << 38
    """The maximum number of elements that a request reads and writes, after views. [on the CPU: 2^32]"""
    max_flops: Count = 1 << 48
    """The maximum FLOP count of a request. [on the CPU: 2^42]"""
    max_steps: Count = 64
    """The maximum number of steps in a pipeline, or in a view."""
    max_names: Count = 100_000
    """The maximum number of resident tensors and caches on a worker."""
    max_resident_bytes: Size | None = None
    """The maximum resident bytes per worker. [default: 80% of a GPU's memory; half of the host's on the CPU]"""
    max_regions: Count = 256
    """The maximum number of shared memory regions registered with a worker."""
    max_queued_requests: Count = 512
    """The maximum number of requests that an HTTP process handles concurrently; more get 429."""
    max_queued_bytes: Size = ByteSize(4 << 30)
    """The maximum request body bytes buffered per HTTP process; more get 429. Responses have an equal limit."""
    stall_timeout_s: Seconds = 10
    """A connection is closed if its upload or download transfers less than 16 KiB in this time."""
    watchdog_s: Seconds = 60
    """A worker that spends this long on one job is replaced. [on the CPU: 600]"""

    def with_backend_defaults(self, backend: str) -> Self:
        """Return the limits with `backend`'s defaults, so that no request within them triggers the watchdog."""
        cpu_defaults = {"max_elements": 1 << 32, "max_flops": 1 << 42, "watchdog_s": 600} if backend == "cpu" else {}
        return self.model_copy(
            update={name: cpu_defaults[name] for name in cpu_defaults.keys() - self.model_fields_set}
        )

    def format_limit_hint(self, limit: str) -> str:
        """Return the end of an error message: the value of `limit`, and the flag that raises it."""
        return f"{limit} is {getattr(self, limit)}, which the operator can raise with {format_flag(limit)}"


def _split_values(texts: tuple[str, ...]) -> tuple[str, ...]:
    values = tuple(value for text in texts for value in text.replace(",", " ").split())
    if texts and not values:
        raise ValueError("is empty; give a value, or leave the flag out")
    return values


StringList = Annotated[tuple[str, ...], AfterValidator(_split_values)]
"""A flag that can be repeated, or given comma-separated values."""


class Settings(FrozenModel):
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address needs --api-key or --allow-no-key."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 selects a free port."""
    device: Annotated[Literal["auto", "cpu", "cuda", "rocm"], CaseInsensitive] = "auto"
    """auto, cpu, cuda or rocm. auto uses the GPUs if there are any."""
    workers: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """The number of processes that run kernels. [default: one for each GPU; one on the CPU]"""
    http_workers: Annotated[Count, Field(le=MAX_WORKERS)] = 1
    """The number of processes that serve HTTP."""
    api_key: StringList = Field((), repr=False)
    """An API key that clients send as `Authorization: Bearer KEY`. Repeat it, or use commas, for several."""
    allow_no_key: bool = False
    """Allow a non-loopback --host without an API key."""
    allowed_host: StringList = ()
    """A Host name that a service without API keys accepts, besides localhost and IP addresses; * for any."""
    allow_shared_memory: bool = False
    """Let /v2 clients pass tensors in system shared memory. They can then read and write any file in /dev/shm."""
    ssl_certfile: FilePath | None = None
    """Serve HTTPS with this certificate."""
    ssl_keyfile: FilePath | None = None
    """The certificate's private key."""
    preload: DirectoryPath | None = None
    """A directory of safetensors files, whose tensors are made resident at startup."""
    access_log: bool = False
    """Log every request, not only server errors."""
    drain_timeout_s: Seconds = 25
    """How long requests may take to finish after SIGTERM."""
    busy_poll_s: Annotated[float, Field(ge=0, le=1)] = 0.002
    """How long a process busy-polls for more work, since waking a core takes longer than a small request."""
    use_graphs: bool = False
    """Replay a repeated request as a CUDA or HIP graph. This has not been tested on a GPU."""
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        if not (self.api_key or self.allow_no_key or _is_loopback(self.host)):
            raise ValueError(f"--host {self.host} is open to other machines; give --api-key, or --allow-no-key")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
