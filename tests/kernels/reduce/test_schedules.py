"""Every reducer on shapes that select each tiling, split and staging copy."""

import numpy as np
import pytest
import torch

from tests.kernels.reduce.reference import (
    FLOATS,
    INTEGERS,
    OPS,
    assert_matches_reference,
    make_random_values,
    run_reduce,
    to_wide_array,
)
from tilewire_kernels import reduce

ONE_OP_PER_REDUCER = ["sum", "max", "argmin", "var", "logsumexp"]
SHAPES = {
    "wide rows": ((3, 4104), [1]),
    "unaligned rows": ((5, 1031), [1]),
    "one long row": ((150_001,), [0]),
    "narrow rows": ((131, 16), [1]),
    "rows of five vectors": ((131, 40), [1]),
    "short rows": ((203, 3), [1]),
    "short rows of two tiles": ((131, 7), [1]),
    "columns": ((37, 48), [0]),
    "thin columns": ((3, 1040), [0]),
    "long columns": ((5000, 32), [0]),
    "unaligned columns": ((70, 37), [0]),
    "few unaligned rows": ((3, 7, 101), [1]),
    "three channels": ((24_000, 3), [0]),
    "NCHW": ((5, 3, 12, 16), [0, 2, 3]),
    "unaligned NCHW": ((5, 3, 13, 11), [0, 2, 3]),
    "small NCHW": ((200, 8, 7, 7), [0, 2, 3]),
    "scattered": ((2, 3, 2, 3, 2, 3, 2, 8), [0, 2, 4, 6]),
    "scattered rows": ((2, 3, 2, 3, 2, 3, 2, 9), [1, 3, 5, 7]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_layout(run, name):
    shape, dims = SHAPES[name]
    x = make_random_values(shape, torch.float16)
    results = run_reduce(run, x, ONE_OP_PER_REDUCER, dims, out_dtype="float32")
    for op, result in results._asdict().items():
        assert_matches_reference(result, to_wide_array(x), x.dtype, op, dims)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("name", SHAPES)
def test_every_op_and_dtype_on_each_layout(run_natively, name, dtype):
    shape, dims = SHAPES[name]
    x = make_random_values(shape, dtype)
    ops = [op for op in OPS if op != "prod" or x.numel() < 5000 or not dtype.is_floating_point]
    for op, result in run_reduce(run_natively, x, ops, dims)._asdict().items():
        assert_matches_reference(result, to_wide_array(x), dtype, op, dims)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("name", ["unaligned rows", "columns", "few unaligned rows", "unaligned columns"])
def test_integers_at_their_limits_do_not_overflow_in_any_tiling(run, name, dtype):
    shape, dims = SHAPES[name]
    x = torch.full(shape, torch.iinfo(dtype).min, dtype=dtype)
    x.view(-1)[::53] = torch.iinfo(dtype).max
    for op, result in run_reduce(run, x, ["sum", "sumsq", "absmax", "argmin"], dims)._asdict().items():
        assert_matches_reference(result, to_wide_array(x), dtype, op, dims)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("name", SHAPES)
def test_each_op_alone_on_the_cpu(name, dtype):
    """A single op can take a fast path, depending on layout, dtype and size."""
    shape, dims = SHAPES[name]
    x, keepdim = make_random_values(shape, dtype), len(name) % 2 == 0
    for op in OPS:
        if op != "prod" or x.numel() < 5000 or not dtype.is_floating_point:
            result = reduce(x, op, dims, keepdim=keepdim)
            assert result.dtype == reduce(x[:1], [op], dims).dtype
            assert_matches_reference(result.squeeze(dims) if keepdim else result, to_wide_array(x), dtype, op, dims)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int16, torch.bool])
@pytest.mark.parametrize("shape", [(20, 600, 1), (5, 600, 3), (1, 600, 20)])
@pytest.mark.parametrize("segment_count", [10, 150])
def test_segments_of_each_length_and_layout(run_natively, segment_count, shape, dtype):
    x, offsets = (
        make_random_values(shape, dtype),
        sorted([40, 40, *np.random.default_rng(0).integers(3, 598, segment_count).tolist()]),
    )
    if dtype.is_floating_point:
        x[0, ::50, 0] = torch.nan
    for op, result in run_reduce(run_natively, x, ["sum", "mean", "max", "min"], 1, segments=offsets)._asdict().items():
        for index, segment in enumerate(np.split(to_wide_array(x), offsets, 1)[1:-1]):
            assert_matches_reference(result[:, index], segment, dtype, op, [1])
