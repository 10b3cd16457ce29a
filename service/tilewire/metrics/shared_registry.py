"""Metrics in shared memory. Each process adds to its own row with no lock, and a scrape sums the rows.

prometheus_client's own multiprocess mode keeps files that outlive a killed service, and locks on every sample.
"""

import mmap
import os
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


@dataclass(frozen=True, eq=False)
class MetricFamily:
    """A metric, with every value that each of its labels can take."""

    kind: Literal["counter", "gauge", "histogram"]
    name: str
    description: str
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    buckets: Sequence[float] = ()

    @property
    def cell_count(self) -> int:
        """A histogram has cells for its sum, its buckets and +Inf. Other metrics have a value and an is-set flag."""
        return len(self.buckets) + 2


class Series:
    """This process's cells for one combination of label values."""

    def __init__(self, cells: "memoryview[float]", buckets: Sequence[float]) -> None:
        self._cells = cells
        self._buckets = buckets

    def add(self, amount: float = 1) -> None:
        self._cells[0] += amount
        self._cells[1] = 1

    def set(self, value: float) -> None:
        self._cells[0] = value
        self._cells[1] = 1

    def clear(self) -> None:
        """Omit a gauge from scrapes until it is set again."""
        self._cells[0] = self._cells[1] = 0

    def observe(self, value: float) -> None:
        cells = self._cells
        cells[0] += value
        cells[1 + bisect_left(self._buckets, value)] += 1


class SharedMetricsRegistry(Collector):
    def __init__(self, families: Sequence[MetricFamily], descriptor: int, row_count: int, own_row: int) -> None:
        self._offsets: dict[MetricFamily, dict[tuple[str, ...], int]] = {}
        cell_count = 0
        for family in families:
            combinations = list(product(*family.labels.values()))
            self._offsets[family] = {
                labels: cell_count + i * family.cell_count for i, labels in enumerate(combinations)
            }
            cell_count += len(combinations) * family.cell_count
        os.ftruncate(descriptor, row_count * cell_count * 8)
        self._rows = np.frombuffer(mmap.mmap(descriptor, 0), np.float64).reshape(row_count, cell_count)
        self._own_cells = self._rows[own_row].data.cast("B").cast("d")

    def get_series(self, family: MetricFamily, *labels: str) -> Series:
        start = self._offsets[family][labels]
        return Series(self._own_cells[start : start + family.cell_count], family.buckets)

    def get_gauge_view(self, rows: range, family: MetricFamily, *labels: str) -> "memoryview[float]":
        """Return a live view of a gauge's value in each of `rows`."""
        return self._rows[rows.start : rows.stop, self._offsets[family][labels]].data  # type: ignore[return-value]

    def clear_gauges(self, row: int) -> None:
        """Clear the gauges of a process that has exited. Its counters stay, and its replacement adds to them."""
        for family, offsets in self._offsets.items():
            if family.kind == "gauge":
                for start in offsets.values():
                    self._rows[row, start : start + family.cell_count] = 0

    def read_totals(self) -> Iterator[tuple[MetricFamily, dict[tuple[str, ...], list[float]]]]:
        """Yield each family with the cells of its non-empty series, summed over all processes."""
        totals = self._rows.sum(axis=0).tolist()
        for family, offsets in self._offsets.items():
            cells = {labels: totals[start : start + family.cell_count] for labels, start in offsets.items()}
            yield family, {labels: values for labels, values in cells.items() if any(values[1:])}

    def collect(self) -> Iterator[Metric]:
        return (_build_metric(family, series) for family, series in self.read_totals())


def _build_metric(family: MetricFamily, series: Mapping[tuple[str, ...], list[float]]) -> Metric:
    if family.kind == "histogram":
        histogram = HistogramMetricFamily(family.name, family.description, labels=list(family.labels))
        bounds = [*map(floatToGoString, family.buckets), "+Inf"]
        for labels, (total, *counts) in series.items():
            histogram.add_metric(labels, list(zip(bounds, np.cumsum(counts).tolist(), strict=True)), total)
        return histogram
    kind = CounterMetricFamily if family.kind == "counter" else GaugeMetricFamily
    metric = kind(family.name, family.description, labels=list(family.labels))
    for labels, (value, _) in series.items():
        metric.add_metric(labels, value)
    return metric
