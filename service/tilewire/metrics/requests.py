"""Counts and times requests, in an HTTP process."""

from collections.abc import Sequence

from tilewire.errors import OutOfMemory
from tilewire.metrics.families import (
    OPS,
    RECEIVED_BYTES,
    REQUEST_DURATION,
    REQUESTS,
    SENT_BYTES,
    STAGE_DURATION,
    STAGES,
    STATUSES,
)
from tilewire.metrics.shared_registry import SharedMetricsRegistry


class RequestMetrics:
    def __init__(self, registry: SharedMetricsRegistry) -> None:
        self._counts = {
            (op, status): registry.get_series(REQUESTS, op, str(status)) for op in OPS for status in STATUSES
        }
        self._durations = {op: registry.get_series(REQUEST_DURATION, op) for op in OPS}
        self._stages = {op: [registry.get_series(STAGE_DURATION, op, stage) for stage in STAGES] for op in OPS}
        self._bytes = {op: (registry.get_series(RECEIVED_BYTES, op), registry.get_series(SENT_BYTES, op)) for op in OPS}
        # Start at 0: Prometheus sees no increase in a series' first sample, and the first 507 must fire an alert.
        for op in OPS:
            self._counts[op, OutOfMemory.status].add(0)

    def record_request(self, op: str, status: int, seconds: float) -> None:
        (self._counts.get((op, status)) or self._counts[op, 200 if status < 400 else 400]).add()
        self._durations[op].observe(seconds)

    def record_success(self, op: str, stage_seconds: Sequence[float], request_bytes: int, response_bytes: int) -> None:
        for series, seconds in zip(self._stages[op], stage_seconds, strict=True):
            series.observe(seconds)
        received, sent = self._bytes[op]
        received.add(request_bytes)
        sent.add(response_bytes)
