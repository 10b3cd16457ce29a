"""Results that fit their dtype although an intermediate value overflows or underflows, against exact arithmetic."""

import math
from decimal import MAX_EMAX, MIN_EMIN, Decimal, localcontext

import pytest
import torch

from tests.kernels.reduce.reference import (
    can_round_to,
    compute_reference,
    make_random_values,
    run_reduce,
    to_wide_array,
)

F32, BF16, F64 = torch.float32, torch.bfloat16, torch.float64
SCALED_OPS = ["sum", "mean", "l1", "sumsq", "l2", "var", "std"]
SHAPES = {
    "unaligned rows": ((8, 1031), 1),
    "narrow rows": ((72, 16), 1),
    "short rows": ((72, 3), 1),
    "columns": ((37, 16), 0),
    "few unaligned rows": ((5, 67), 0),
    "unaligned columns": ((70, 9), 0),
    "split columns": ((2500, 8), 0),
}


def compute_exact(op, row):
    """Return the result for a list of floats, and the magnitude that its rounding error is proportional to."""
    values = [Decimal(value) for value in row]
    count, total, l1 = len(values), sum(values), sum(map(abs, values))
    if op in ("sum", "mean"):
        return (total, l1) if op == "sum" else (total / count, l1 / count)
    if op in ("l1", "prod"):
        return (l1, l1) if op == "l1" else (math.prod(values), abs(math.prod(values)) * Decimal(count).sqrt())
    center, divisor = (total / count, count - 1) if op in ("var", "std") else (0, 1)
    squares = sum((value - center) ** 2 for value in values) / divisor
    magnitude = sum(value * value for value in values) / divisor
    return (squares.sqrt(), magnitude.sqrt()) if op in ("l2", "std") else (squares, magnitude)


def assert_matches_exact(op, result, rows):
    limits, accumulator_eps = torch.finfo(result.dtype), torch.finfo(torch.promote_types(result.dtype, F32)).eps
    for index, (actual, row) in enumerate(zip(result.flatten().tolist(), rows, strict=True)):
        with localcontext(prec=60, Emin=MIN_EMIN, Emax=MAX_EMAX):
            expected, magnitude = compute_exact(op, row)
            rounding = Decimal(limits.eps) * (abs(expected) / 2 + Decimal(limits.tiny))
            tolerance = rounding + Decimal(16 * accumulator_eps) * magnitude
            if math.isinf(actual) and abs(expected) + tolerance > limits.max:
                assert (actual > 0) == (expected > 0), (op, index)
            else:
                assert abs(Decimal(actual) - expected) <= tolerance, (op, index, actual, float(expected))


def make_extreme_rows(row_count, length, dtype):
    """Rows of every magnitude from subnormal to the maximum. Large ones have partial sums far above their total."""
    limits = torch.finfo(dtype)
    scales = [limits.max / 4, 1, limits.tiny, 4 * limits.max**0.5, limits.tiny**0.5 / 4096, 0, limits.tiny / 16]
    rows = make_random_values((row_count, length), F64).abs()
    rows[:, length // 2 : length // 2 * 2] = -rows[:, : length // 2]
    rows *= torch.tensor(scales, dtype=F64)[torch.arange(row_count) % len(scales), None]
    rows[-1, : length // 2] = limits.tiny  # Splits of this row need different scales.
    rows[-1, -1] = limits.max
    return rows.to(dtype)


def skip_unless_supported(run, dtype):
    if not can_round_to(run, dtype):
        pytest.skip("the interpreter cannot round to bfloat16")


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
@pytest.mark.parametrize(
    ("op", "row"),
    [
        ("l2", [3e19, 4e19]),
        ("l2", [3e-30, 4e-30]),
        ("mean", [2e38] * 4),
        ("sum", [3e38, 3e38, -3e38]),
        ("sum", [3e38, -3e38] * 40 + [1e38]),
        ("sumsq", [1e-22] * 3000),
        ("var", [1.5e19, -1.5e19] * 4),
        ("std", [3e38, -3e38, 0, 0]),
        ("std", [1e-30, -1e-30]),
        ("prod", [1e30, 1e30, 1e-30, 1e-30]),
        ("prod", [1e-30, 1e-14, 1e30]),
        ("prod", [3e38, 3e38, 0]),
        ("prod", [1e-38] * 50 + [-1e38] * 51),
    ],
    ids=lambda value: str(value)[:30],
)
def test_examples(run, op, row, dtype):
    skip_unless_supported(run, dtype)
    x = torch.tensor(row, dtype=F64)
    if dtype == F64:  # Raising to the 8th power moves the limits of float32 to those of float64.
        x = x.sign() * x.abs() ** 8
    x = x.to(dtype)
    assert_matches_exact(op, run_reduce(run, x, op), [x.tolist()])
    assert_matches_exact(op, run_reduce(run, x, [op, "max"])[0], [x.tolist()])


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
@pytest.mark.parametrize(("shape", "dim"), SHAPES.values(), ids=SHAPES)
def test_outputs_of_mixed_magnitudes_in_each_tiling(run, shape, dim, dtype):
    skip_unless_supported(run, dtype)
    rows = make_extreme_rows(shape[1 - dim], shape[dim], dtype)
    x = rows.movedim(1, dim).contiguous()
    for op, result in run_reduce(run, x, SCALED_OPS, dim)._asdict().items():
        assert_matches_exact(op, result, rows.tolist())
    for op in ("mean", "l2"):
        assert_matches_exact(op, run_reduce(run, x, op, dim), rows.tolist())


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
@pytest.mark.parametrize("shape", [(8, 300_000), (200_003, 8), (8, 70_000, 3)])
def test_large_inputs_scale_exactly(run_natively, shape, dtype):
    """Scaling the input by a power of two scales these results, so an in-range input is the reference."""
    x, dims = make_random_values(shape, dtype).abs(), [dim for dim, size in enumerate(shape) if size != 8]
    expected = {op: compute_reference(to_wide_array(x), dtype, op, dims) for op in ("mean", "std", "l2")}
    limits = torch.finfo(dtype)
    for scale in 2.0 ** (math.frexp(limits.max)[1] - 13), 16 * limits.tiny:
        for op, result in run_reduce(run_natively, x * scale, list(expected), dims)._asdict().items():
            tolerance = limits.eps * (1 if dtype == BF16 else 64)
            torch.testing.assert_close(to_wide_array(result) / scale, expected[op], rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("length", [40, 20_000])
def test_products_whose_halves_are_out_of_range(run, length, dtype):
    factors = make_random_values((2, length // 2), F64) * torch.finfo(dtype).max ** 0.9
    rows = torch.cat([factors, 1 / factors], 1).to(dtype)
    rows[1] = rows[1].flip(0)
    assert_matches_exact("prod", run_reduce(run, rows, "prod", 1), rows.tolist())


def test_products_of_zero_infinity_and_nan(run):
    x = torch.tensor([[-0.0, 3e38, 3e38], [math.inf, 1e-30, -1e-30], [math.inf, 0, 1], [1, math.nan, 0], [3e38] * 3])
    assert str(run_reduce(run, x, "prod", 1).tolist()) == "[-0.0, -inf, nan, nan, inf]"


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("length", "dim"), [(6, 0), (6, 1), (3000, 0)])
def test_segments(run, length, dim, dtype):
    rows = make_extreme_rows(8, length, dtype)
    x = torch.cat([rows, rows.abs()], 1).movedim(1, dim).contiguous()
    results = run_reduce(run, x, ["sum", "mean"], dim, segments=[0, length, length, 2 * length])
    assert results.mean.select(dim, 1).isnan().all()
    for op, result in results._asdict().items():
        assert_matches_exact(op, result.select(dim, 0), rows.tolist())
        assert_matches_exact(op, result.select(dim, 2), rows.abs().tolist())


def test_std_with_a_divisor_below_one(run):
    result = run_reduce(run, torch.tensor([2.0**62, -(2.0**62)]), "std", correction=2 - 2**-9)
    assert result.item() == 2.0**67


@pytest.mark.parametrize(
    ("op", "row", "dtype", "expected"),
    [
        ("sum", [2**62] * 4, torch.int64, 2**64),
        ("l1", [-(2**63), 2**62], torch.int64, 3 * 2**62),
        ("absmax", [-(2**63), 5], torch.int64, 2**63),
        ("sumsq", [-(2**31)] * 4, torch.int32, 2**64),
        ("prod", [-128] * 11, torch.int8, -(2**77)),
        ("mean", [2**31 - 1] * 3, torch.int32, 2**31 - 1),
        ("l2", [3 << 60, 4 << 60], torch.int64, 5 << 60),
    ],
)
def test_float_results_of_integers_do_not_wrap(run, op, row, dtype, expected):
    assert run_reduce(run, torch.tensor(row, dtype=dtype), op, out_dtype="float64").item() == expected
