"""The regions that a job uses. Equal jobs share a binding, and run one at a time."""

import pickle
from collections.abc import Callable
from itertools import combinations

from tilewire.jobs.regions import RegionSlice, SharedMemoryJob
from tilewire.worker.shared_memory.region import Region
from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.operation import Layouts


class SharedMemoryBinding:
    def __init__(self, job: SharedMemoryJob, get_region: Callable[[str], Region]) -> None:
        self._input_slices, self._output_slices = job.inputs, job.outputs
        slices = [*job.inputs.items(), *job.outputs.items()]
        self._regions = {region: get_region(region) for _, (region, _, _) in slices}
        self.outputs: Layouts = {}
        """The outputs that go into regions, once their shapes are known."""
        self.pickled_outputs = b""
        self._last_redirect: tuple[Layouts, Layouts] | None = None
        for name, (region, offset, nbytes) in slices:
            if offset + nbytes > (size := self._regions[region].request.nbytes):
                problem = f"got {nbytes} bytes from offset {offset}, but region {region!r:.80} has {size}"
                raise SpecError(f"{name:.80}.shared_memory_byte_size", problem)

    def check_region_sizes(self) -> None:
        for region in self._regions.values():
            region.check_size()

    def redirect_outputs(self, outputs: Layouts) -> Layouts:
        """Assign the outputs that go into regions, and return those that remain for the response."""
        if not self._last_redirect or self._last_redirect[0] != outputs:
            self._last_redirect = None  # In case these are rejected.
            self._assign_outputs(outputs)
            self._last_redirect = outputs, {name: out for name, out in outputs.items() if name not in self.outputs}
        return self._last_redirect[1]

    def locate_bytes(self, region_name: str, offset: int) -> tuple[Region, int]:
        region = self._regions[region_name]
        return region, region.start + offset

    def locate_output(self, name: str) -> tuple[Region, int]:
        return self.locate_bytes(*self._output_slices[name][:2])

    def needs_staging(self, name: str) -> bool:
        """Whether a kernel must not write the output directly, because it is misaligned or overlaps an input."""
        if name not in self.outputs:
            return False
        is_misaligned = self.locate_output(name)[1] % self.outputs[name].dtype.itemsize != 0
        written = self._get_written_slice(name)
        return is_misaligned or any(self._slices_overlap(written, read) for read in self._input_slices.values())

    def _assign_outputs(self, outputs: Layouts) -> None:
        self.outputs = {name: outputs[name] for name in self._output_slices}
        self.pickled_outputs = pickle.dumps(self.outputs)
        for name, layout in self.outputs.items():
            if layout.nbytes > (capacity := self._output_slices[name].nbytes):
                problem = f"got {capacity}; {layout.dtype} of shape {list(layout.shape)} takes {layout.nbytes}"
                raise SpecError(f"{name}.shared_memory_byte_size", problem)
        for first, second in combinations(self.outputs, 2):
            if self._slices_overlap(self._get_written_slice(first), self._get_written_slice(second)):
                raise SpecError("outputs", f"{first} and {second} overlap in shared memory; give each its own bytes")

    def _get_written_slice(self, name: str) -> RegionSlice:
        return self._output_slices[name]._replace(nbytes=self.outputs[name].nbytes)

    def _slices_overlap(self, *slices: RegionSlice) -> bool:
        """Two regions can be parts of one shared memory object."""
        regions = [self._regions[each.region] for each in slices]
        starts = [region.request.offset + each.offset for region, each in zip(regions, slices, strict=True)]
        ends = [start + each.nbytes for start, each in zip(starts, slices, strict=True)]
        return len({region.inode for region in regions}) == 1 and max(starts) < min(ends)
