"""A worker's kernel metrics. FLOPs or bytes divided by kernel time give the achieved FLOP/s or bandwidth."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewire.metrics.families import BATCH_SIZE, KERNEL_BYTES, KERNEL_FLOPS, KERNEL_SECONDS, OPS
from tilewire.metrics.shared_registry import SharedMetricsRegistry


class KernelCost(NamedTuple):
    """The nominal cost of one request, excluding padding and repeated reads in the kernels."""

    op: str
    flops: int
    nbytes: int


class KernelMetrics:
    def __init__(self, registry: SharedMetricsRegistry) -> None:
        families = (BATCH_SIZE, KERNEL_SECONDS, KERNEL_FLOPS, KERNEL_BYTES)
        self._series = {op: [registry.get_series(family, op) for family in families] for op in OPS}

    def record_batch(self, batch: Sequence[KernelCost], kernel_s: float) -> None:
        """Record one batch, whose requests all have the same operation."""
        size, seconds, flops, nbytes = self._series[batch[0].op]
        size.observe(len(batch))
        seconds.add(kernel_s)
        for cost in batch:
            flops.add(cost.flops)
            nbytes.add(cost.nbytes)
