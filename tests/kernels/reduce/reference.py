"""Reference reductions in NumPy's float64 and int64, and the comparison of results with them."""

import warnings

import numpy as np
import torch

from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.runtime.arrays import StridedView

OPS = "sum mean prod max min absmax argmax argmin var std l1 l2 sumsq logsumexp any all".split()  # noqa: SIM905
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def to_wide_array(tensor):
    return (tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu().long()).numpy()


def make_random_values(shape, dtype, seed=0):
    """Integers cover their range and are odd, so that no product is 0. Products of the floats stay in range."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.8
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype) | 1
    signs = torch.randint(2, shape, generator=generator) * 2 - 1
    return (signs * (0.2 * torch.randn(shape, generator=generator, dtype=torch.float64)).exp()).to(dtype)


def get_identity(dtype, op):
    if op == "absmax":
        return 0
    low, high = (-np.inf, np.inf) if dtype.is_floating_point else (0, 1)
    if not dtype.is_floating_point and dtype != torch.bool:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return low if op == "max" else high


def compute_reference(x, dtype, op, dims, correction=1):
    """`x` is the result of `to_wide_array` for a tensor of `dtype`."""
    dims = sorted(range(x.ndim) if dims is None else [dim % x.ndim for dim in dims])
    kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
    rows = np.moveaxis(x, dims, range(-len(dims), 0)).reshape(*kept, int(np.prod([x.shape[dim] for dim in dims])))
    rows = rows.copy(order="C")  # NumPy adds pairwise only along contiguous rows.
    real = rows.astype(np.float64)
    row_max = np.nan_to_num(real.max(-1, initial=-np.inf), posinf=0, neginf=0)
    formulas = {
        "max": lambda: rows.max(-1, initial=get_identity(dtype, op)),
        "min": lambda: rows.min(-1, initial=get_identity(dtype, op)),
        "absmax": lambda: np.abs(rows).max(-1, initial=0),
        "var": lambda: (real - real[..., :1]).var(-1, ddof=correction),
        "std": lambda: (real - real[..., :1]).std(-1, ddof=correction),
        "l1": lambda: np.abs(rows).sum(-1),
        "l2": lambda: np.sqrt(np.square(real).sum(-1)),
        "sumsq": lambda: np.square(rows).sum(-1),
        "logsumexp": lambda: row_max + np.log(np.exp(real - row_max[..., None]).sum(-1)),
    }
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(formulas.get(op, lambda: getattr(rows, op)(-1))())


def assert_matches_reference(result, x, dtype, op, dims, **options):
    """Allow one rounding of the result, plus an accumulator error proportional to the magnitude of the elements."""
    expected, actual = compute_reference(x, dtype, op, dims, **options), to_wide_array(result)
    assert actual.shape == expected.shape, op
    if result.dtype == torch.float8_e4m3fn:
        expected = expected.clip(-448, 448)
    if not result.is_floating_point() or op in ("max", "min", "absmax"):
        np.testing.assert_array_equal(actual, expected, err_msg=op)
        return
    limits, count = torch.finfo(result.dtype), x.size / max(expected.size, 1)
    accumulator_eps = torch.finfo(torch.float32 if dtype != torch.float64 and limits.bits < 64 else torch.float64).eps
    scale = np.abs(expected) * max(count**0.5, 1) if op == "prod" else np.abs(expected) + (op == "logsumexp")
    if op in ("sum", "mean"):
        scale = compute_reference(np.abs(x.astype(np.float64)), torch.float64, op, dims)
    if op in ("var", "std") and 0 < count < 5:
        # So few values can be nearly equal by chance, and then the rounding error of their mean is significant.
        size = np.abs(compute_reference(x.astype(np.float64), torch.float64, "mean", dims))
        scale = scale + size * (np.sqrt(expected) if op == "var" else 1) / 8
    tolerance = limits.eps / 2 * (np.abs(expected) + limits.tiny) + 16 * accumulator_eps * scale
    expected = np.where(np.isinf(actual) & (np.abs(expected) > limits.max), np.copysign(np.inf, expected), expected)
    with np.errstate(invalid="ignore"):
        is_close = np.where(
            np.isfinite(expected),
            np.abs(actual - expected) <= tolerance,
            (actual == expected) | (np.isnan(actual) & np.isnan(expected)),
        )
    assert is_close.all(), f"{op}: got {actual[~is_close][:4]}, expected {expected[~is_close][:4]}"


def run_reduce(run, x, op, dims=None, **options):
    """Reduce on the backend's device, keeping the strides and the offset of `x`."""
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(run.backend.device)
    return run("reduce", x=memory.as_strided(x.shape, x.stride(), x.storage_offset()), op=op, dims=dims, **options)


def reduce_view(run, memory, layout, segments=None, **options):
    """Reduce `layout`, which may have negative strides, over the flat tensor `memory`. Return the outputs by name."""
    operation, device = OPERATIONS["reduce"], run.backend.device
    inputs = {"x": StridedView(memory.to(device), layout)}
    if segments is not None:
        inputs["segments"] = StridedView.from_tensor(segments.to(device))
    options = operation.parse_options(options)
    layouts = operation.check({name: array.layout for name, array in inputs.items()}, options)
    outputs = {name: StridedView.empty(out, device) for name, out in layouts.items()}
    run.backend.run(operation, inputs, options, outputs)
    return {name: array.memory for name, array in outputs.items()}


def view_elements(memory, layout):
    wide = to_wide_array(memory)
    return np.lib.stride_tricks.as_strided(wide[layout.offset :], layout.shape, [8 * step for step in layout.strides])


def can_round_to(run, dtype):
    """The interpreter's cast to bfloat16 truncates."""
    return dtype != torch.bfloat16 or run.backend.name == "cpu" or run.backend.device.type != "cpu"
