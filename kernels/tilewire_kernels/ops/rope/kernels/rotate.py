"""Rotates each pair (u, v) of columns to (u cos - v sin, v cos + u sin)."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.device.casts import decode_values
from tilewire_kernels.ops.elementwise.arguments import IndexSpace
from tilewire_kernels.ops.rope.arguments import HalvesArgs
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def rotate_pairs(
    x: HalvesArgs,
    cos: HalvesArgs,
    sin: HalvesArgs,
    out: OutputArgs,
    out_strides: tl.tuple,
    out_second_offset: tl.tensor,
    space: IndexSpace,
    has_adjacent_pairs: tl.tensor,
    DTYPE: tl.constexpr,
    TABLE_DTYPE: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """An element is paired with that of the other half or, with `has_adjacent_pairs`, with its vector neighbor."""
    index = tiles.get_tile_indices(tl.program_id(0), BLOCK_SIZE)[None, :]
    element_index, mask = tl.arange(0, VECTOR_SIZE)[:, None], index < space.total
    x_offset, out_offset = tiles.compute_offsets(index, space.rank, space.sizes, x.strides, out_strides)
    cos_offset, sin_offset = tiles.compute_offsets(index, space.rank, space.sizes, cos.strides, sin.strides)
    first, second = _load_halves(x, x_offset, mask, DTYPE, VECTOR_SIZE)
    first_cos, second_cos = _load_halves(cos, cos_offset, mask, TABLE_DTYPE, VECTOR_SIZE)
    first_sin, second_sin = _load_halves(sin, sin_offset, mask, TABLE_DTYPE, VECTOR_SIZE)
    first_partner, second_partner = second * -1, first
    if VECTOR_SIZE > 1:
        first_partner = tl.where(has_adjacent_pairs != 0, _swap_adjacent_pairs(first), first_partner)
        second_partner = tl.where(has_adjacent_pairs != 0, _swap_adjacent_pairs(second), second_partner)
    first = _rotate_values(first, first_partner, first_cos, first_sin)
    second = _rotate_values(second, second_partner, second_cos, second_sin)
    epilogue.store_output(out, out_offset * VECTOR_SIZE + element_index, first, mask)
    epilogue.store_output(out, (out_offset + out_second_offset) * VECTOR_SIZE + element_index, second, mask)


@triton.jit
def _load_halves(
    halves: HalvesArgs, offset: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, VECTOR_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    element_index = tl.arange(0, VECTOR_SIZE)[:, None]
    first = tl.load(halves.base + (offset * VECTOR_SIZE + element_index), mask)
    second = tl.load(halves.base + ((offset + halves.second_offset) * VECTOR_SIZE + element_index), mask)
    return decode_values(first, DTYPE), decode_values(second, DTYPE)


@triton.jit
def _swap_adjacent_pairs(values: tl.tensor) -> tl.tensor:
    """Map each pair (u, v) along the first dimension to (-v, u)."""
    even, odd = tl.split(tl.reshape(tl.trans(values), values.shape[1], values.shape[0] // 2, 2))
    return tl.trans(tl.reshape(tl.join(odd * -1, even), values.shape[1], values.shape[0]))


@triton.jit
def _rotate_values(values: tl.tensor, partner: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """With tables that are scaled above 1, a product can overflow although the sum fits."""
    result = values * cos + partner * sin
    rescaled = (values * 2.0**-64 * cos + partner * 2.0**-64 * sin) * 2.0**64
    return tl.where((tl.abs(result) < float("inf")) | (rescaled != rescaled), result, rescaled)
