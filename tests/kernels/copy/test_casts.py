"""The cast table, against NumPy and ml_dtypes."""

from itertools import cycle, product

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.arrays import make_random_bits, to_numpy, to_torch
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, DType

EDGE_VALUES = [
    0,
    0.5,
    1.5,
    2.5,
    127,
    128,
    255.9,
    256,
    448,
    464,
    465,
    57344,
    61440,
    65504,
    65520,
    2**31,
    2**63,
    2**-10,
    2**-17,
]


def make_samples(dtype):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        if dtype.itemsize == 1 and dtype != DType.BOOL:
            return np.arange(256, dtype=np.uint8).view(dtype.value)
        edges = np.array([*EDGE_VALUES, np.inf, np.nan]) if dtype.is_float else np.arange(0, 315, 15)
        ordinary = rng.standard_normal(214) * 10.0 ** rng.integers(-6, 3, 214)
        selected = np.concatenate([edges, -edges, ordinary]).astype(dtype.value)
    return np.concatenate([selected, make_random_bits(rng, (256,), dtype.value)])


def cast_reference(values, dtype):
    source = DType(values.dtype.name)
    with np.errstate(all="ignore"):
        if dtype.is_integer and source.is_float:
            limits = np.iinfo(dtype.value)
            integers = [int(x) for x in np.nan_to_num(values.astype(np.float64))]
            return np.array([min(max(x, limits.min), limits.max) for x in integers], dtype.value)
        if dtype == source or not dtype.is_float or dtype.itemsize >= 4:
            return values.astype(dtype.value)
        max_value = float(ml_dtypes.finfo(dtype.value).max) if dtype == DType.FLOAT8_E4M3 else np.inf
        return values.astype(np.float32).clip(-max_value, max_value).astype(dtype.value)


def assert_same_values(result, expected):
    comparison_dtype = np.float64 if DType(expected.dtype.name).is_float else expected.dtype
    assert result.dtype == expected.dtype
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result.astype(comparison_dtype), expected.astype(comparison_dtype))


def skip_interpreted_bfloat16(run, dtype):
    if dtype == DType.BFLOAT16 and run.backend.name != run.backend.device.type == "cpu":
        pytest.skip("the interpreter truncates to bfloat16")


@pytest.mark.parametrize("target", list(DType))
def test_every_cast(run, target):
    skip_interpreted_bfloat16(run, target)
    for source, start in product(DType, (0, 1)):  # Aligned and unaligned inputs take different variants.
        x = make_samples(source)
        result = run("copy", x=to_torch(x, run.backend.device)[start:], out_dtype=target)
        assert_same_values(to_numpy(result), cast_reference(x[start:], target))


@pytest.mark.parametrize("target", FLOAT8_DTYPES)
def test_every_float8_tie_and_its_neighbours(run, target):
    """Each float8, and each tie between two, is a float16 whose last six bits are 0."""
    points = (np.arange(1024, dtype=np.uint16) << 6).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])
    result = run("copy", x=to_torch(x, run.backend.device), out_dtype=target)
    assert_same_values(to_numpy(result), cast_reference(x, target))


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        (1 + 2**-11 + 2**-40, "float64", "float16", 1),
        (1 + 2**-8 + 2**-40, "float64", "bfloat16", 1),
        (1 + 2**-3 + 2**-40, "float64", "float8_e5m2", 1),
        (1 + 2**-4 + 2**-40, "float64", "float8_e4m3fn", 1),
        (2**30 + 2**22 + 1, "int32", "bfloat16", 2**30),
        (2**40 + 2**32 + 1, "int64", "bfloat16", 2**40),
    ],
)
def test_casts_to_narrow_floats_round_to_float32_first(run_natively, value, source, target, expected):
    """Each value is slightly above a tie, and rounding to float32 moves it onto the tie."""
    x = to_torch(np.full(100, value, source), run_natively.backend.device)
    assert run_natively("copy", x=x, out_dtype=target).double().unique().tolist() == [expected]


@pytest.mark.parametrize(
    ("source", "target", "accumulator"),
    [
        ("float32", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        ("float64", "float32", "float64"),
        ("float32", "int32", "float64"),
        ("int64", "float32", "float64"),
        ("int16", "int8", "int64"),
        ("int64", "int64", "int64"),
        ("int8", "int8", "int64"),
        ("float16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("int64", "float64", "float64"),
        ("bool", "bool", "int64"),
    ],
)
def test_add_rounds_once_from_the_accumulator(run, source, target, accumulator):
    skip_interpreted_bfloat16(run, target)
    x, old_values = make_samples(DType(source))[:256], make_samples(DType(target))[255::-1]
    out = to_torch(old_values, run.backend.device)
    run("copy", x=to_torch(x, run.backend.device), out=out, mode="add")
    with np.errstate(all="ignore"):
        assert_same_values(
            to_numpy(out), cast_reference(old_values.astype(accumulator) + x.astype(accumulator), DType(target))
        )


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_adding_floats_to_int64_keeps_every_bit(run, source):
    limit = 2**63
    integers = [0, 1, 7, 2**53 + 1, 2**60 + 1, limit - 2, limit - 1]
    floats = [0, 1, 3, 2**53, 2**60, 2**62 + 2**61, 2**70]
    pairs = list(product([*integers, *(-x - 1 for x in integers)], [*floats, *(-x for x in floats)]))
    out = to_torch(np.array([old for old, _ in pairs], "int64"), run.backend.device)
    run("copy", x=to_torch(np.array([float(x) for _, x in pairs], source), out.device), out=out, mode="add")
    assert out.tolist() == [min(max(old + x, -limit), limit - 1) for old, x in pairs]


@pytest.mark.parametrize(("source", "target"), [("float32", "float16"), ("uint8", "float32"), ("float16", "int8")])
@pytest.mark.parametrize("shape", [(72, 88), (71, 89), (2000, 3)])
def test_a_transpose_that_casts(run, source, target, shape):
    x = (np.random.default_rng(1).random(shape) * 200).astype(source)
    result = run("copy", x=to_torch(x, run.backend.device), permute=(1, 0), out_dtype=target)
    assert_same_values(to_numpy(result), cast_reference(x.T.reshape(-1), DType(target)).reshape(shape[::-1]))


VIEWS = {
    "vectors": ((112, 128), np.s_[...], (1, 0)),
    "square tiles": ((127, 128), np.s_[:, 1:], (1, 0)),
    "few rows": ((15, 1001), np.s_[...], (1, 0)),
    "few columns": ((1000, 23), np.s_[...], (1, 0)),
    "two dimensions per axis": ((7, 11, 13, 19), np.s_[...], (3, 2, 1, 0)),
    "pixels with a gap": ((2, 3001, 4), np.s_[..., :3], (0, 2, 1)),
    "gathered": ((5, 1001), np.s_[...], (1, 0)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_every_dtype_is_transposed_into_a_float(run, view):
    """All dtypes of one element size share a variant."""
    shape, window, order = VIEWS[view]
    is_interpreted = run.backend.name != run.backend.device.type == "cpu"
    targets = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16]
    for source, target in zip(DType, cycle(targets[:2])) if is_interpreted else product(DType, targets):
        values = make_samples(source)
        indices = np.random.default_rng(2).integers(0, len(values), shape)
        result = run("copy", x=to_torch(values[indices], run.backend.device)[window], permute=order, out_dtype=target)
        assert_same_values(to_numpy(result), cast_reference(values, target)[indices[window].transpose(order)])
