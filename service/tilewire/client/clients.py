"""`Client` and `AsyncClient`."""

import asyncio
import os
import ssl
from abc import abstractmethod
from collections.abc import Coroutine, Sequence
from copy import copy
from math import inf
from typing import Any, Literal, Self

from tilewire.client import requests
from tilewire.client.io_drivers import ASYNCIO_DRIVER, BLOCKING_DRIVER, IoDriver, run_blocking
from tilewire.client.operands import Step, Tensor
from tilewire.client.operations import AnyDType, Operations
from tilewire.client.pipeline import Pipeline
from tilewire.client.requests import RequestSpec, build_json_request, format_target
from tilewire.client.session import Session, format_header

_BUSY_POLL_S = 0.002 if (os.cpu_count() or 1) > 2 else 0  # On two cores, it would starve a local service.
_DEVICE_SELECTORS: dict[str | None, requests.DeviceSelector] = {
    None: lambda device: device,
    "numpy": lambda device: None,
    "torch": lambda device: device or "cpu",
}


class _BaseClient[Result](Operations[Result]):
    _driver: IoDriver

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        space: str | None = None,
        timeout_s: float | None = 600,
        retries: int = 2,
        tls: ssl.SSLContext | None = None,
        returns: Literal["numpy", "torch"] | None = None,
        busy_poll_s: float = _BUSY_POLL_S,
    ) -> None:
        """No connection is opened until the first call.

        space        The namespace of resident tensors and caches.
        timeout_s    The timeout of a call, including retries, unless the call has its own. None for no limit.
        retries      The maximum number of retries after a transient failure.
        tls          The context for https. By default, it uses the system's trusted certificates.
        returns      The tensor type of results. By default torch if any input is a torch tensor, and otherwise NumPy.
        busy_poll_s  While responses arrive within this time, one thread of a `Client` busy-polls instead of sleeping.
        """
        if returns not in _DEVICE_SELECTORS:
            raise ValueError(f"returns: got {returns!r:.80}; give 'numpy' or 'torch', or leave it out")
        self._session = Session(self._driver, url, inf if timeout_s is None else timeout_s, retries, tls, busy_poll_s)
        self._authorization = format_header("authorization", f"Bearer {api_key.strip()}" if api_key else None)
        self._headers = self._authorization + format_header("tilewire-space", space)
        self._select_device = _DEVICE_SELECTORS[returns]

    @abstractmethod
    def _run_request(self, request: RequestSpec) -> Result: ...

    def _apply_operation(self, operation: str, fields: dict[str, Any]) -> Result:
        return self._run_request(requests.build_operation_request(operation, fields, self._select_device))

    def in_space(self, space: str) -> Self:
        """Return a client for another space, which shares this one's connections."""
        other = copy(self)
        other._headers = self._authorization + format_header("tilewire-space", space)
        return other

    def pipeline(
        self,
        pipeline: Pipeline,
        *outputs: Step,
        timeout_s: float | None = None,
        cache: str | Sequence[str] | None = None,
        position: int | Sequence[int] | None = None,
    ) -> Result:
        """Run the steps. Return one output, a tuple of several, or with no `outputs`, those of the last step.

        cache     For each attention step that has a `layer` and no cache, or for the only attention step.
        position  For each attention step that appends to a cache and has no position.
        """
        options = {"timeout_s": timeout_s, "cache": cache, "position": position}
        return self._run_request(requests.build_pipeline_request(pipeline, outputs, options, self._select_device))

    def put_tensor(self, name: str, tensor: "Tensor | Sequence[Any]", ttl_s: float | None = None) -> Result:
        """Store a resident tensor, for use as `Ref(name)`. Return its description."""
        return self._run_request(requests.build_put_tensor_request(format_target("tensors", name, ttl_s), tensor))

    def put_zeros(self, name: str, shape: Sequence[int], dtype: AnyDType, ttl_s: float | None = None) -> Result:
        """Create a resident tensor of zeros, to be filled through `out`. Return its description."""
        fields = {"shape": shape, "dtype": dtype}
        return self._run_request(build_json_request(b"PUT", format_target("tensors", name, ttl_s), fields))

    def get_tensor(self, name: str) -> Result:
        return self._run_request(requests.build_get_tensor_request(format_target("tensors", name), self._select_device))

    def delete_tensor(self, name: str) -> Result:
        return self._run_request(build_json_request(b"DELETE", format_target("tensors", name)))

    def list_tensors(self) -> Result:
        """Return `{"tensors": [...]}`, with a description of each."""
        return self._run_request(build_json_request(b"GET", "/v1/tensors"))

    def create_cache(
        self,
        name: str,
        kv_heads: int,
        head_dim: int,
        dtype: AnyDType,
        v_head_dim: int | None = None,
        ttl_s: float | None = None,
        *,
        layers: int | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> Result:
        """Create an empty KV cache for one sequence. Return its description. The scales are for a float8 `dtype`."""
        sizes = {"kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": v_head_dim, "layers": layers}
        fields = {**sizes, "dtype": dtype, "k_scale": k_scale, "v_scale": v_scale}
        return self._run_request(build_json_request(b"PUT", format_target("caches", name, ttl_s), fields))

    def fork_cache(self, name: str, source: str, ttl_s: float | None = None) -> Result:
        """Create a cache that starts with the tokens of `source`, and shares their memory. Return its description."""
        return self._run_request(build_json_request(b"PUT", format_target("caches", name, ttl_s), {"fork": source}))

    def get_cache(self, name: str) -> Result:
        """Return its description, with `length` and `bytes`."""
        return self._run_request(build_json_request(b"GET", format_target("caches", name)))

    def delete_cache(self, name: str) -> Result:
        return self._run_request(build_json_request(b"DELETE", format_target("caches", name)))

    def list_caches(self) -> Result:
        """Return `{"caches": [...]}`, with a description of each."""
        return self._run_request(build_json_request(b"GET", "/v1/caches"))

    def info(self) -> Result:
        """Return the service's version, limits and workers."""
        return self._run_request(build_json_request(b"GET", "/v1/info"))


class Client(_BaseClient[Any]):
    """A client of a Tilewire service. It is thread-safe. Failures raise the exceptions of `tilewire.errors`."""

    _driver = BLOCKING_DRIVER

    def _run_request(self, request: RequestSpec) -> Any:
        return run_blocking(self._session.send_request(request, self._headers))

    def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient[Coroutine[Any, Any, Any]]):
    """`Client` for asyncio. Inputs are read as they are sent, so do not modify them until the call returns."""

    _driver = ASYNCIO_DRIVER

    async def _run_request(self, request: RequestSpec) -> Any:
        if request.writes:
            await asyncio.sleep(0)  # Lets a write that was just cancelled advance the epoch before this one reads it.
        async with self._session.get_call_semaphore(asyncio.get_running_loop()):
            return await self._session.send_request(request, self._headers)

    async def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
