"""The parse cache: requests that differ only in their binary tensors, `cache` and `position` are parsed once.

A decode loop changes the query's `cache` and `position` on every step. The request is therefore parsed and cached with
placeholders for the two, and each step substitutes its own values in the parsed job.
"""

import pickle
import re
import secrets
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote_plus

from tilewire.api.body_formats import parse_query_value
from tilewire.api.endpoint import Endpoint, HttpResponse, Request
from tilewire.api.json_subprocess import MAX_INLINE_JSON_BYTES, JsonSubprocess
from tilewire.errors import ServiceError, TooLarge
from tilewire.jobs.parse import KVCacheOptions, check_cache_use, validate_model
from tilewire.jobs.types import ComputeJob, KVCacheJob
from tilewire.jobs.validation import check_job, check_response_size
from tilewire.pool.arena import compute_output_offsets
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.pool.pool import DispatchOptions
from tilewire.settings import Limits
from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.operation import Layouts

MAX_CACHED_HEAD_BYTES = 1 << 20
_MAX_ENTRIES = 4096
_MAX_TOTAL_BYTES = 64 << 20
_MAX_MEMOIZED_QUERY_BYTES = 1 << 10
_MIN_RESPONSE_ESTIMATE_BYTES = 1 << 16
_MAX_RESPONSE_ESTIMATE_BYTES = 1 << 22
_CACHE_FIELD = re.compile(rb"(?:^|&)cache=([^&]+)")
_POSITION_FIELD = re.compile(rb"position=(?<![^&]position=)(\d{1,9}(?:,\d{1,9})*)(?![^&])")
# Random, so that no value in a request can equal it.
_PLACEHOLDER = 1 << 61 | secrets.randbits(61)
_PLACEHOLDER_NAMES = (str(_PLACEHOLDER),)


class PreparedRequest:
    """A parsed and validated request, with everything that equal requests can share."""

    last_response: tuple[Any, Any, HttpResponse, list[tuple[int, int]]] | None = None
    """(pickled outputs, metadata, their encoding, its tensors' byte ranges in the response block)."""

    def __init__(self, endpoint: Endpoint, request: Request, limits: Limits) -> None:
        job, self.encode, self.encodes_text, timeout_s = endpoint.parse(request)
        self.outputs: Layouts = {}
        if isinstance(job, ComputeJob) and not job.stateful:
            self.outputs = check_job(job, limits).outputs
            check_response_size(self.outputs, limits, self.encodes_text)
            response_bytes = compute_output_offsets(self.outputs)[1]
        else:
            # Only the worker knows the output shapes. An estimate that is too small costs one more round trip to it.
            estimate = min(request.body_length, _MAX_RESPONSE_ESTIMATE_BYTES, limits.max_output_bytes)
            response_bytes = _MIN_RESPONSE_ESTIMATE_BYTES + estimate
        self.options = DispatchOptions(job.stateful, job.writes, response_bytes, timeout_s)
        self.job = pickle.dumps(job)
        self._compute_job, uses = (job.pickled, job.uses) if isinstance(job, KVCacheJob) else (b"", {})
        steps = pickle.loads(self._compute_job).steps if uses else ()
        self._cache_uses = [(index, *use, steps[index]) for index, use in uses.items()]
        # An unpickled step takes about four times the bytes of its pickle.
        self.nbytes = len(request.head) + len(request.query) + len(self.job) + 5 * len(self._compute_job)

    def substitute_placeholders(self, names: Any, positions: Any) -> bytes | None:
        """Return the pickled job for these cache names and positions, or None if it is not a `KVCacheJob`."""
        uses = {
            index: check_cache_use(
                names if step_names == _PLACEHOLDER_NAMES else step_names,
                positions if step_positions and step_positions[0] == _PLACEHOLDER else step_positions,
                step,
            )
            for index, step_names, step_positions, step in self._cache_uses
        }
        return pickle.dumps(KVCacheJob(self._compute_job, uses)) if uses else None  # type: ignore[arg-type]


class ParseCache:
    def __init__(self, json_subprocess: JsonSubprocess) -> None:
        self._json_subprocess = json_subprocess
        self._entries = BoundedCache[tuple[Endpoint, Request], PreparedRequest](_MAX_ENTRIES, _MAX_TOTAL_BYTES)

    async def prepare_job(self, endpoint: Endpoint, request: Request, limits: Limits) -> tuple[PreparedRequest, bytes]:
        """Return the shared parse of `request`, and its own pickled job. A long `request.head` is a memoryview."""
        if request.query:
            try:
                query, positions = _extract_positions(request.query)
                is_short = len(query) <= _MAX_MEMOIZED_QUERY_BYTES
                query, names = (_extract_names if is_short else _extract_names.__wrapped__)(query)
                if names or positions:
                    prepared = await self._get_or_parse(endpoint, Request(request[0], query, *request[2:]), limits)
                    if job := prepared.substitute_placeholders(names, positions):
                        return prepared, job
            except (ServiceError, SpecError):
                pass  # Parse the request as it was sent, so that the error message has its own values.
        prepared = await self._get_or_parse(endpoint, request, limits)
        return prepared, prepared.job

    async def _get_or_parse(self, endpoint: Endpoint, request: Request, limits: Limits) -> PreparedRequest:
        head_bytes = len(request.head)
        if head_bytes <= MAX_CACHED_HEAD_BYTES and (prepared := self._entries.get((endpoint, request))):
            return prepared
        if head_bytes > limits.max_json_bytes:
            raise TooLarge(
                f"the body has {head_bytes} bytes of JSON, so send its tensors in binary, as safetensors; "
                f"{limits.format_limit_hint('max_json_bytes')}"
            )
        if head_bytes <= MAX_INLINE_JSON_BYTES:
            prepared = PreparedRequest(endpoint, request, limits)
        else:
            prepared = await self._json_subprocess.run_function(
                lambda: partial(PreparedRequest, endpoint, request._replace(head=bytes(request.head)), limits)
            )
        if head_bytes <= MAX_CACHED_HEAD_BYTES:
            self._entries.put((endpoint, request), prepared, prepared.nbytes)
        return prepared


def _extract_positions(query: bytes) -> tuple[bytes, tuple[int, ...] | None]:
    if not (match := _POSITION_FIELD.search(query)):
        return query, None
    return _insert_placeholder(match), tuple(map(int, match[1].split(b",")))


@lru_cache(1024)
def _extract_names(query: bytes) -> tuple[bytes, tuple[str, ...] | None]:
    if not (match := _CACHE_FIELD.search(query)):
        return query, None
    value = parse_query_value("cache", unquote_plus(match[1].decode(errors="replace")))
    return _insert_placeholder(match), validate_model(KVCacheOptions, {"cache": value}).cache


def _insert_placeholder(match: re.Match[bytes]) -> bytes:
    return b"%b%d%b" % (match.string[: match.start(1)], _PLACEHOLDER, match.string[match.end() :])
