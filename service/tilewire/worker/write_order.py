"""Rejects delayed writes, and applies a write with an idempotency key only once.

Fencing: a client session increments its epoch whenever an attempt to write ends with an unknown outcome. Its later
writes carry the new epoch, and once one has arrived, any write with a lower epoch is rejected.

Deduplication: a successful write's idempotency key is recorded with its response, and a duplicate gets that response.

Both checks run when a request arrives, so the scheduler never sees a delayed write or a duplicate. Each API key has
its own tables, so no client can evict the entries of another key.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import inf
from time import monotonic

from tilewire.errors import Conflict, Invalid, ServiceError, StaleEpoch
from tilewire.jobs.types import Space
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.pool.channel import Channel
from tilewire.pool.messages import EpochUpdate, ResponseBufferTooSmall, SessionEpochs
from tilewire.worker.request import SavedResponse, WorkerRequest

_MAX_RECORDS = 1 << 16
_MAX_RESPONSE_BYTES = 4 << 20
_MAX_TOTAL_RESPONSE_BYTES = 64 << 20
_TRANSIT_MARGIN_S = 5
"""Added to the age that a retry reports, for the time that the retry itself took to arrive."""

_Key = tuple[Space, bytes]


class WriteOrder:
    def __init__(self, supervisor: Channel, epochs: SessionEpochs) -> None:
        self._supervisor = supervisor
        self._epochs = epochs
        self._duplicates: dict[_Key, list[WorkerRequest]] = {}
        """For each write that is queued or running, the requests with its key that wait for its outcome."""
        self._records = defaultdict[str, BoundedCache[_Key, tuple[bytes, float]]](partial(BoundedCache, _MAX_RECORDS))
        """By owner: the request digest and the completion time of each applied write."""
        self._responses = defaultdict[str, BoundedCache[_Key, SavedResponse | None]](
            partial(BoundedCache, _MAX_RECORDS, _MAX_TOTAL_RESPONSE_BYTES)
        )
        self._evicted_until: dict[str, float] = {}
        """By owner: the latest completion time of any evicted record."""

    def admit_request(self, request: WorkerRequest) -> bool:
        """Return whether `request` must run. If not, it has a response, or `complete_request` returns it later."""
        if not request.write_identity:
            return True
        session_id, epoch, retry_age_s, idempotency_key, digest = request.write_identity
        try:
            if session_id:
                self._check_epoch(request.space.owner, session_id, epoch)
            return not idempotency_key or self._deduplicate_write(request, idempotency_key, digest, retry_age_s)
        except (ServiceError, ResponseBufferTooSmall) as error:
            request.failure = error.with_traceback(None)
            request.send_response()
            return False

    def complete_request(self, request: WorkerRequest) -> Sequence[WorkerRequest]:
        """Record the outcome of an admitted request, before its response is sent. Return its waiting duplicates."""
        if not (request.write_identity and (idempotency_key := request.write_identity[3])):
            return ()
        key, owner = (request.space, idempotency_key), request.space.owner
        if not request.failure:
            if evicted := self._records[owner].put(key, (request.write_identity[4], monotonic())):
                self._evicted_until[owner] = max(evicted[1], self._evicted_until.get(owner, -inf))
            # An entry is always written, to replace that of an evicted record with the same key.
            fits = request.response_bytes <= _MAX_RESPONSE_BYTES
            self._responses[owner].put(key, request.save_response() if fits else None, fits * request.response_bytes)
        return self._duplicates.pop(key)

    def _check_epoch(self, owner: str, session_id: bytes, epoch: int) -> None:
        current_epoch = self._epochs[owner].get(session_id) or 0
        if epoch < current_epoch:
            message = f"Tilewire-Session: got epoch {epoch}, but a write with epoch {current_epoch} arrived before it"
            raise StaleEpoch(f"{message}; nothing was written").with_header("tilewire-epoch", current_epoch)
        if epoch > current_epoch:
            self._epochs[owner].put(session_id, epoch)
            self._supervisor.send(EpochUpdate(owner, session_id, epoch))

    def _deduplicate_write(
        self, request: WorkerRequest, idempotency_key: bytes, digest: bytes, retry_age_s: float | None
    ) -> bool:
        key, owner = (request.space, idempotency_key), request.space.owner
        if key in self._duplicates:
            self._duplicates[key].append(request)
            return False
        if not (record := self._records[owner].get(key)):
            evicted_age_s = monotonic() - self._evicted_until.get(owner, -inf)
            if retry_age_s is not None and evicted_age_s < retry_age_s + _TRANSIT_MARGIN_S:
                raise Conflict(
                    f"Idempotency-Key: the first attempt was {retry_age_s:g} s ago, and keys that old have been "
                    "evicted, so it may have been applied; this retry was not"
                )
            self._duplicates[key] = []
            return True
        if record[0] != digest:
            raise Invalid("Idempotency-Key: was already used with a different method, URL or body; use a new key")
        if not (response := self._responses[owner].get(key)):
            raise Conflict(
                "Idempotency-Key: this write was already applied, and was not applied again, but its response was "
                f"evicted or exceeded {_MAX_RESPONSE_BYTES} bytes; read the resident state instead"
            )
        request.restore_response(response)
        request.send_response()
        return False
