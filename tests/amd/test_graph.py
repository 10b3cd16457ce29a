"""An executable that runs again on the same addresses is captured and replayed as a HIP graph."""

import gc

import numpy as np
import pytest
import torch

from tests.amd.fake_hip import EmulatedBackend, get_fake_runtime
from tilewire.jobs.pipeline import parse_pipeline
from tilewire.jobs.types import ComputeJob
from tilewire_kernels.program.executable import Executable
from tilewire_kernels.program.graph import capture_graph
from tilewire_kernels.program.shape_inference import infer_shapes
from tilewire_kernels.program.typed import Signature
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

pytestmark = pytest.mark.usefixtures("llvm")

STREAM = 7
STEPS = [
    {"name": "h", "matmul": {"a": np.zeros((4, 16)).tolist(), "b": {"ref": "weights"}}},
    {"name": "t", "copy": {"x": {"step": "h"}, "permute": [1, 0]}},
    {"reduce": {"x": {"step": "t"}, "op": "max", "dims": [1]}},
]


def create_backend(stream=STREAM):
    backend = EmulatedBackend(device_index=1, stream=stream)
    backend.shared_scratch = torch.empty(1 << 20, dtype=torch.uint8)
    return backend


class StagedProgram:
    """Runs `STEPS` as a worker does, with its input and output in staging memory."""

    def __init__(self, backend):
        program, _, inputs = ComputeJob(*parse_pipeline({"steps": STEPS}, {})[:2]).lowered
        typed = infer_shapes(program, Signature(inputs, (Layout.dense(DType.FLOAT32, (16, 8)),)))
        self.executable = Executable(backend, typed, (), staged=True)
        self._workspace = torch.empty(self.executable.workspace_bytes, dtype=torch.uint8)
        self._staging = torch.empty(self.executable.io_offsets[-1] // 4)

    def check_run(self, seed, weights, may_capture=True):
        """Check the result on a new input, and return the names of what was launched."""
        x, launches = torch.randn(4, 16, generator=torch.manual_seed(seed)), get_fake_runtime().launches
        self._staging[:64] = x.flatten()
        launches.clear()
        addresses = tuple(tensor.data_ptr() for tensor in (self._workspace, self._staging, weights))
        is_graph = self.executable.run(addresses, may_capture=may_capture)
        out = self._staging[self.executable.io_offsets[1] // 4 :][:8]
        torch.testing.assert_close(out, (x.double() @ weights.double()).amax(0).float())
        assert is_graph == (launches[0].kernel == "graph")
        assert {(record.device_index, record.stream) for record in launches} <= {(1, STREAM), (1, 0)}
        return [record.kernel for record in launches]


def test_a_repeat_is_one_graph_launch_that_reads_its_own_data():
    program, weights, other_weights = StagedProgram(create_backend()), torch.randn(16, 8), torch.randn(16, 8)
    eager_launches = program.check_run(0, weights)
    assert len(eager_launches) >= len(STEPS) + 2
    for seed in 1, 2:
        assert program.check_run(seed, weights.mul_(2)) == ["graph"]
    assert program.check_run(3, other_weights) == eager_launches
    assert program.check_run(4, weights) == ["graph"]

    assert len(get_fake_runtime().graphs) == 1
    del program
    gc.collect()
    assert not get_fake_runtime().graphs


def test_launches_stay_eager_without_may_capture():
    program, weights = StagedProgram(create_backend()), torch.randn(16, 8)
    assert program.check_run(0, weights, may_capture=False) == program.check_run(1, weights, may_capture=False)


def test_launches_stay_eager_where_capture_is_unsupported():
    program, weights = StagedProgram(create_backend(stream=0)), torch.randn(16, 8)
    assert program.check_run(0, weights) == program.check_run(1, weights) == program.check_run(2, weights)


def test_an_exception_ends_the_capture():
    backend = create_backend()
    with pytest.raises(ZeroDivisionError):
        capture_graph(backend, lambda: 1 / 0)
    assert not get_fake_runtime().graphs
    assert "graph" not in StagedProgram(backend).check_run(0, torch.randn(16, 8))
