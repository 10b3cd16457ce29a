"""`Planner` collects an operation's launches and scratch allocations, and builds a `Plan` from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Param, Value, Variant
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

_SCRATCH_ALIGNMENT = 256
_MAX_GRID = ((1 << 31) - 1, 65535, 65535)


class Destination(NamedTuple):
    """The layout of one output, and whether to accumulate into it. It aliases no input."""

    layout: Layout
    add: bool = False


Destinations = Mapping[str, Destination]


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: tuple[int, ...]
    values: Mapping[str, tuple[tuple[Param, Value], ...]]


@dataclass(frozen=True)
class Plan:
    """A sequence of launches. Buffer slots are numbered in this order: inputs, outputs, scratch memory."""

    launches: tuple[Launch, ...]
    scratch_bytes: int


class Planner:
    def __init__(self, target: Target, scratch_slot: int) -> None:
        self.target = target
        self._scratch_slot = scratch_slot
        self._scratch_bytes = 0
        self._launches: list[Launch] = []

    def allocate_scratch(self, dtype: DType, shape: Sequence[int]) -> Layout:
        """Return a contiguous, uninitialized scratch tensor that is valid until the call ends."""
        layout = Layout.dense(dtype, shape)._replace(
            offset=self._scratch_bytes // dtype.itemsize, slot=self._scratch_slot
        )
        self._scratch_bytes += ceil_div(max(layout.nbytes, 1), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return layout

    def add_launch(self, variant: Variant, grid: Sequence[int], /, **values: Any) -> None:
        """Add a launch, unless `grid` is empty. In `values`, pointers and tensor maps are given as layouts."""
        if 0 in grid:
            return
        grid = (*grid, 1, 1)[:3]
        if any(size > limit for size, limit in zip(grid, _MAX_GRID, strict=True)):
            raise OverflowError(f"{variant.name} has grid {grid}, which exceeds the limit {_MAX_GRID}")
        self._launches.append(Launch(variant, grid, variant.bind(values)))

    def build_plan(self) -> Plan:
        return Plan(tuple(self._launches), self._scratch_bytes)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
