"""The objects that all parts of a worker share."""

from dataclasses import dataclass

from tilewire.metrics.shared_registry import SharedMetricsRegistry
from tilewire.settings import Limits, Settings
from tilewire.worker.name_registry import NameRegistry
from tilewire.worker.transfers.base import Transfers
from tilewire_kernels.runtime.backend import Backend


@dataclass(frozen=True)
class WorkerContext:
    backend: Backend
    transfers: Transfers
    settings: Settings
    limits: Limits
    """`settings.limits`, with the defaults for this device."""
    worker_index: int
    worker_count: int
    name_registry: NameRegistry
    metrics: SharedMetricsRegistry
