"""The launches in a plan, and the code paths for very large inputs and unvalidated offsets."""

import numpy as np
import pytest
import torch

from tests.kernels.interpreter import make_interpreter_backend
from tests.kernels.reduce.reference import (
    assert_matches_reference,
    make_random_values,
    reduce_view,
    run_reduce,
    to_wide_array,
)
from tilewire_kernels import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.planning.call import CallSignature, plan_call
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.dispatch import Dispatcher
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout


def plan_reduce(shape, dtype=DType.BFLOAT16, **options):
    operation, inputs = OPERATIONS["reduce"], {"x": Layout.dense(dtype, shape)}
    options = operation.parse_options(options)
    outputs = tuple((name, Destination(out)) for name, out in operation.check(inputs, options).items())
    return plan_call(CallSignature("reduce", tuple(inputs.items()), options, outputs), Target.from_arch("sm_90"))


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT32, DType.INT32, DType.BOOL])
@pytest.mark.parametrize(("shape", "dims"), [((64, 256), 1), ((64, 256), 0), ((8191,), 0), ((4, 3, 32, 32), (0, 2, 3))])
@pytest.mark.parametrize("op", ["sum,mean", "mean,var,std", "min,argmin", "logsumexp", "any"])
def test_a_small_call_is_one_launch_with_no_scratch(op, shape, dims, dtype):
    small = plan_reduce(shape, dtype, op=op, dims=dims)
    assert (len(small.launches), small.scratch_bytes) == (1, 0)


def test_a_huge_input_is_never_copied():
    for op in ("sum", "var", "argmax", "logsumexp"):
        assert plan_reduce((3, 2**32), DType.INT8, op=op, dims=1).scratch_bytes < 1 << 24


@pytest.fixture(scope="module")
def run_in_chunks():
    """A dispatcher whose limit of elements per launch is 512 instead of 2^30."""
    return Dispatcher(
        make_interpreter_backend(
            Target.from_arch("gfx942", sm_count=1).with_tuning({"reduce.grid": {"max_launch_elements": 512}})
        )
    )


@pytest.mark.parametrize(("shape", "dims"), [((1300,), [0]), ((3, 2, 600), [0, 2]), ((2, 2, 600), [1])])
def test_large_inputs_are_reduced_in_chunks(run_in_chunks, shape, dims):
    x = make_random_values(shape, torch.float32)
    for op, result in run_reduce(run_in_chunks, x, ["sum", "argmax", "var"], dims)._asdict().items():
        assert_matches_reference(result, to_wide_array(x), x.dtype, op, dims)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 32, 37), torch.float32), ((2, 16, 34), torch.uint8)])
def test_output_chunks_do_not_split_vectors(run_in_chunks, shape, dtype):
    """The output count is a multiple of the vector length, but the length of an output row is not."""
    x = make_random_values(shape, dtype)
    assert_matches_reference(run_reduce(run_in_chunks, x, "sum", 0), to_wide_array(x), dtype, "sum", [0])


def test_grid_over_the_launch_limit_is_rejected():
    with pytest.raises(SpecError, match=r"request: .* send it in parts"):
        plan_reduce((1 << 35,), op="topk", k=5000)


@pytest.mark.parametrize("offsets", [[0, 3, 3, 1100, 1300], list(range(0, 1300, 2))], ids=["long", "many"])
def test_segments_are_reduced_in_chunks(run_in_chunks, offsets):
    x = make_random_values((1300,), torch.float32)
    expected = [run.mean() if run.size else np.nan for run in np.split(to_wide_array(x), offsets)[1:-1]]
    np.testing.assert_allclose(run_reduce(run_in_chunks, x, "mean", segments=offsets), expected, atol=1e-6)


@pytest.mark.parametrize(("shape", "dim"), [((2, 60_000), 1), ((9000, 16), 0)])
def test_long_segments_are_split(run, shape, dim):
    x, offsets = make_random_values(shape, torch.float16), [5, 8000, 8000, shape[dim]]
    for op, result in run_reduce(run, x, ["mean", "min"], dim, segments=offsets)._asdict().items():
        for index, segment in enumerate(np.split(to_wide_array(x), offsets, dim)[1:-1]):
            assert_matches_reference(result.select(dim, index), segment, x.dtype, op, [dim])


def test_unchecked_offsets_are_clamped(run):
    memory, layout = torch.tensor([100.0, 1, 2, 4, 100]), Layout(DType.FLOAT32, (3,), (1,), offset=1)
    offsets = torch.tensor([-(2**40), 2, 2**40, -1])
    assert reduce_view(run, memory, layout, offsets)["out"].tolist() == [3, 4, 0]
