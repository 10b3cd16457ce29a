"""Every reducer and every tiling in the AMD binaries, against a float64 reference."""

import pytest
import torch

from tests.kernels.reduce.reference import OPS, assert_matches_reference, make_random_values, to_wide_array
from tests.kernels.reduce.test_range import assert_matches_exact, make_extreme_rows

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def check_ops(emulated, x, ops, dims):
    results = emulated("reduce", x=x, op=ops, dims=dims)
    for op, result in zip(ops, results if len(ops) > 1 else [results], strict=True):
        assert_matches_reference(result, to_wide_array(x), x.dtype, op, dims)


def test_every_op_on_unaligned_rows(emulated):
    check_ops(emulated, make_random_values((3, 1031), BF16), OPS, [1])


def test_nan_infinity_and_ties(emulated):
    x = torch.ones(4, 1031, dtype=BF16)
    x[0, 700], x[1, 1030], x[2] = torch.nan, torch.inf, -torch.inf
    check_ops(emulated, x, ["sum", "max", "min", "argmax", "logsumexp"], [1])


@pytest.mark.parametrize(
    ("shape", "dims", "dtype", "ops"),
    [
        pytest.param((37, 48), [0], F16, ["mean", "argmin"], id="columns"),
        pytest.param((131, 16), [1], BF16, ["logsumexp"], id="narrow rows"),
        pytest.param((203, 3), [1], F32, ["l2"], id="short rows"),
        pytest.param((3, 7, 101), [1], F32, ["max"], id="few unaligned rows"),
        pytest.param((150_001,), [0], BF16, ["sum", "var", "argmax"], id="one row, split among blocks"),
        pytest.param((5, 3, 13, 11), [0, 2, 3], torch.float64, ["std"], id="float64"),
        pytest.param((3, 1031), [1], torch.int8, ["sum"], id="int8"),
        pytest.param((3, 1031), [1], torch.float8_e4m3fn, ["absmax"], id="float8"),
    ],
)
def test_other_layouts_and_dtypes(emulated, shape, dims, dtype, ops):
    check_ops(emulated, make_random_values(shape, dtype), ops, dims)


@pytest.mark.parametrize(
    ("length", "dim", "dtype", "ops"),
    [
        pytest.param(131, 1, BF16, ["mean", "l2", "std"], id="rows"),
        pytest.param(2100, 0, F32, ["mean", "l2"], id="columns, split among blocks"),
        pytest.param(40, 1, torch.float64, ["sum", "std"], id="float64"),
    ],
)
def test_intermediate_overflow_and_underflow(emulated, length, dim, dtype, ops):
    rows = make_extreme_rows(8, length, dtype)
    for op, result in emulated("reduce", x=rows.movedim(1, dim).contiguous(), op=ops, dims=dim)._asdict().items():
        assert_matches_exact(op, result, rows.tolist())


def test_partial_products_out_of_range(emulated):
    rows = torch.tensor([[1e38] * 50 + [1e-38] * 51, [1e-39] * 50 + [-1e38] * 51], dtype=BF16)
    assert_matches_exact("prod", emulated("reduce", x=rows, op="prod", dims=1), rows.tolist())


def test_segments(emulated):
    x, offsets = make_random_values((2, 700), BF16), [0, 1, 130, 131, 700]
    result = emulated("reduce", x=x, op="max", dims=1, segments=offsets)
    assert torch.equal(result, torch.stack([run.amax(1) for run in x.tensor_split(offsets[1:-1], 1)], 1))


@pytest.mark.parametrize(("length", "k"), [(100, 5), (1500, 40)])
def test_topk(emulated, length, k):
    x = make_random_values((2, length), BF16)
    top, expected = emulated("reduce", x=x, op="topk", dims=1, k=k), x.sort(descending=True, stable=True)
    assert torch.equal(top.indices, expected.indices[:, :k])
    assert torch.equal(top.out, expected.values[:, :k])
