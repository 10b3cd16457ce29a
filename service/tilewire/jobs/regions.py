"""The jobs that register system shared memory, and the job that computes on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewire.jobs.types import ComputeJob, Job, KVCacheJob, ResourceNames

_ALL_REGIONS = frozenset({("region", "")})
"""Two regions can map the same memory, so the scheduler treats all of a space's regions as one name."""


class RegionSlice(NamedTuple):
    """A byte range of a registered region."""

    region: str
    offset: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class RegisterRegion(Job):
    name: str
    key: str
    """The name that was passed to `shm_open`."""
    offset: int
    nbytes: int
    written_names = _ALL_REGIONS


@dataclass(frozen=True, eq=False)
class UnregisterRegion(Job):
    name: str | None
    """None selects every region of the space, here and in `DescribeRegions`."""
    written_names = _ALL_REGIONS


@dataclass(frozen=True, eq=False)
class DescribeRegions(Job):
    name: str | None


RegionJob = RegisterRegion | UnregisterRegion | DescribeRegions


@dataclass(frozen=True, eq=False)
class SharedMemoryJob(Job):
    """A job that reads some inputs from regions, or writes some outputs to regions instead of the response."""

    compute: ComputeJob | KVCacheJob
    inputs: Mapping[str, RegionSlice]
    outputs: Mapping[str, RegionSlice]

    @property
    def read_names(self) -> ResourceNames:
        return self.compute.read_names | _ALL_REGIONS

    @property
    def written_names(self) -> ResourceNames:
        return self.compute.written_names | (_ALL_REGIONS if self.outputs else set())
