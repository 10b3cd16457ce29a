"""The jobs that an HTTP process sends to a worker. A job omits its body's address, so equal requests share one."""

import pickle
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar, NamedTuple, cast

from tilewire.pool.bounded_cache import BoundedCache
from tilewire.wire.tensors import BodyTensorRef, HostTensor
from tilewire_kernels.program.ir import Program, Step, StepOutput, TensorRef, build_program
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout, Shape

_MAX_CACHED_JOB_BYTES = 1 << 18
_jobs: BoundedCache[bytes, Any] = BoundedCache(1024, 16 << 20)

ResourceNames = Set[tuple[str, str]]
"""Pairs of a kind ("tensor", "cache" or "region") and a name."""


class Space(NamedTuple):
    """A namespace for resident state, which lives on one worker."""

    owner: str
    """The hash of the client's API key; empty if the service has no keys."""
    name: str


class Job:
    """Each subclass is a frozen dataclass that `worker/executor.py` handles."""

    @property
    def stateful(self) -> bool:
        """Whether it must run on the worker that holds its space. If not, the HTTP process knows every shape."""
        return True

    @property
    def writes(self) -> bool:
        """Whether it modifies resident state."""
        return bool(self.written_names)

    @property
    def read_names(self) -> ResourceNames:
        """The scheduler keeps jobs in arrival order if one writes a name that the other reads or writes."""
        return set()

    @property
    def written_names(self) -> ResourceNames:
        return set()


def load_job(pickled: bytes) -> Any:
    """Unpickle a job. Equal bytes give the same object, so its cached properties are computed once."""
    if (job := _jobs.get(pickled)) is None:
        job = pickle.loads(pickled)
        # A KVCacheJob differs at every step. The ComputeJob inside it is what repeats.
        if len(pickled) <= _MAX_CACHED_JOB_BYTES and not isinstance(job, KVCacheJob):
            _jobs.put(pickled, job, len(pickled))
    return job


class RegionTensorRef(NamedTuple):
    """A tensor at `offset` bytes in a region of system shared memory."""

    dtype: DType
    shape: Shape
    region: str
    offset: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


InlineTensor = BodyTensorRef | HostTensor | RegionTensorRef
"""A tensor that came with the request: in its body, decoded from JSON, or in the client's shared memory."""

CacheUse = tuple[tuple[str, ...], tuple[int, ...] | None]
"""The `cache` names and `position` values of an attention step, one for each sequence. A read may omit the positions.

Every decode step sends one, and a plain tuple pickles fastest.
"""


@dataclass(frozen=True, eq=False)
class ComputeJob(Job):
    """A program with the values of its inputs. A request for one operation is a program of one step."""

    steps: tuple[Step, ...]
    outputs: Mapping[str, StepOutput] | None = None
    """See `Program.outputs`."""
    as_text: bool = False
    """Whether the response is JSON, whose lower size limit must reject the job before it writes."""
    uses: ClassVar[Mapping[int, CacheUse]] = {}

    @property
    def compute(self) -> "ComputeJob":
        return self

    @cached_property
    def lowered(self) -> tuple[Program, list[InlineTensor], tuple[Layout, ...]]:
        """The program, and the value and layout of each of its inputs."""
        program, values = build_program(self.steps, self.outputs)
        tensors = cast(list[InlineTensor], values)
        return program, tensors, tuple(Layout.dense(tensor.dtype, tensor.shape) for tensor in tensors)

    @cached_property
    def stateful(self) -> bool:
        return bool(self.written_names or self.read_names)

    @cached_property
    def read_names(self) -> ResourceNames:
        sources = [source for step in self.steps for source, _ in step.inputs.values()]
        return {("tensor", source.name) for source in sources if isinstance(source, TensorRef)}

    @cached_property
    def written_names(self) -> ResourceNames:
        names = [name for step in self.steps for name in step.store_as.values()]
        names += [cast(TensorRef, source).name for step in self.steps for source, _ in step.out.values()]
        return {("tensor", name) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached properties."""
        return ComputeJob, (self.steps, self.outputs, self.as_text)


@dataclass(frozen=True, eq=False)
class KVCacheJob(Job):
    """A `ComputeJob` of which some steps attend to KV caches.

    Consecutive decode steps differ only in `uses`, so the rest is parsed, pickled and compiled once.
    """

    pickled: bytes
    """The `ComputeJob`."""
    uses: Mapping[int, CacheUse]
    """By step index."""

    @cached_property
    def compute(self) -> ComputeJob:
        return cast(ComputeJob, load_job(self.pickled))

    @property
    def writes(self) -> bool:
        return any("k" in self.compute.steps[step_index].inputs for step_index in self.uses) or self.compute.writes

    @cached_property
    def read_names(self) -> ResourceNames:
        return self.compute.read_names | {("cache", name) for names, _ in self.uses.values() for name in names}

    @cached_property
    def written_names(self) -> ResourceNames:
        appended = [names for index, (names, _) in self.uses.items() if "k" in self.compute.steps[index].inputs]
        return self.compute.written_names | {("cache", name) for names in appended for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return KVCacheJob, (self.pickled, self.uses)
