"""The epilogue and the cast table in PyTorch. `device/epilogue.py` and `device/casts.py` are the GPU versions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewire_kernels.runtime.arrays import DTYPES, TORCH_DTYPES
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE, DType, get_accumulator_dtype

_E4M3_MAX = 448.0
_CACHE_BYTES = 4 << 20


def store_output(destination: Tensor, values: Tensor, add: bool = False) -> None:
    dtype, source = DTYPES[destination.dtype], DTYPES[values.dtype]
    if add:
        accumulator = get_accumulator_dtype(dtype, source)
        if dtype in (source, accumulator) and not source.is_float8:
            destination.add_(values)  # torch also adds half-precision values in float32.
            return
        if dtype == DType.INT64:  # Chunks keep the many temporaries in the cache.
            chunks = (torch.split(tensor.reshape(-1), 1 << 16) for tensor in (destination, values.double()))
            values, source = torch.cat(list(map(_add_float_to_int64, *chunks))).view(destination.shape), dtype
        else:
            values, source = (
                destination.to(TORCH_DTYPES[accumulator]) + values.to(TORCH_DTYPES[accumulator]),
                accumulator,
            )
    if source != dtype:
        values = _prepare_for_cast(values, dtype)
    if _is_slow_transpose(destination.shape, dtype) and values.stride(0) == 1:
        destination, values = destination[None], values[None]
    destination.copy_(values)


def _add_float_to_int64(old_values: Tensor, values: Tensor) -> Tensor:
    """Add in float64, or in saturating int64 arithmetic from 2^53 up, where float64 would drop integer bits."""
    is_large = (old_values.double().abs_().add_(values.abs()) >= 2.0**53) & (values.abs() < 2.0**63)
    base, limits = old_values * is_large, torch.iinfo(torch.int64)
    increment = _prepare_for_cast(values.where(is_large, old_values + values), DType.INT64).long()
    return increment.clamp_(limits.min - base.clamp(max=0), limits.max - base.clamp(min=0)).add_(base)


def _is_slow_transpose(shape: Sequence[int], dtype: DType) -> bool:
    """Whether torch's single-threaded blocked 2-D transpose is slower (by up to 9x) than its generic copy loop."""
    if len(shape) != 2:
        return False
    rows, columns = shape
    if rows * dtype.itemsize % 2048 == 0 and columns >= 32:
        return False  # The generic loop's reads would all map to one cache set.
    if rows * columns * dtype.itemsize > _CACHE_BYTES:
        # The generic loop reads the source once per output row, with one stream per column.
        return rows * dtype.itemsize <= 32 or columns <= 48
    return rows < 32 or columns < 100 or dtype.itemsize == 8


def flip_tensor(values: Tensor, axes: list[int]) -> Tensor:
    """`torch.flip` for every dtype, since torch has no float8 kernel for it."""
    if not axes:
        return values
    return values.view(TORCH_DTYPES[INTEGER_BY_ITEMSIZE[values.element_size()]]).flip(axes).view(values.dtype)


def _prepare_for_cast(values: Tensor, dtype: DType) -> Tensor:
    """Return `values`, adjusted so that torch's cast to `dtype` matches the cast table."""
    source = DTYPES[values.dtype]
    # These casts go through float32. torch does that itself for integers, but not for float64.
    if source.is_float8 or (source == DType.FLOAT64 and dtype.is_float and dtype.itemsize < 4):
        values = values.float()
    if dtype == DType.FLOAT8_E4M3 and not _is_in_range(values, -_E4M3_MAX, _E4M3_MAX):
        return values.clamp(-_E4M3_MAX, _E4M3_MAX)
    if dtype.is_integer and source.is_float:
        limits = torch.iinfo(TORCH_DTYPES[dtype])
        return values if _is_in_range(values, limits.min, limits.max) else _saturate_to_integer(values, limits)
    return values


def _is_in_range(values: Tensor, low: float, high: float) -> bool:
    """Check the range in one read-only pass, so that in-range data skips the clamping passes. NaN is out of range."""
    return not values.numel() or all(low <= extreme.item() <= high for extreme in torch.aminmax(values))


def _saturate_to_integer(values: Tensor, limits: torch.iinfo) -> Tensor:
    if limits.bits < 64:
        exact_dtype = torch.promote_types(values.dtype, torch.float64 if limits.bits == 32 else torch.float32)
        return values.to(exact_dtype).nan_to_num(0.0).clamp_(limits.min, limits.max)
    # No float can represent 2^63 - 1, so that limit is filled in after the cast.
    values = values.double()
    overflows = values >= 2.0**63
    return values.nan_to_num(0.0).clamp_(limits.min, 2.0**63 - 1024).long().masked_fill_(overflows, limits.max)
