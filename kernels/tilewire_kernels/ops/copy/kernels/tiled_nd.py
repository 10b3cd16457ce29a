"""Copies by N-dimensional tiles, for layouts whose dimensions are too short or too unaligned for vector accesses."""

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.copy.arguments import SourceArgs, TileGrid, TileLayout
from tilewire_kernels.ops.copy.kernels import convert
from tilewire_kernels.ops.copy.kernels.offsets import compute_copy_offsets
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def copy_tiled_nd(
    x: SourceArgs,
    out: OutputArgs,
    tile_layout: TileLayout,
    tile_grid: TileGrid,
    BLOCK_SIZE: tl.constexpr,
    TILES_PER_ITERATION: tl.constexpr,
) -> None:
    """Load tiles in source order, permute them in shared memory, and store them in destination order.

    All tiles have the same shape, so a thread computes its offsets once and reuses them for every tile. No access is
    masked: surplus threads repeat a tile's last element, and surplus tiles repeat the first tiles.
    """
    index, last_index, tile_in_iteration = (
        tl.arange(0, BLOCK_SIZE),
        tile_layout.load.total - 1,
        tl.arange(0, TILES_PER_ITERATION)[:, None],
    )
    x_offsets, _ = compute_copy_offsets(
        tile_layout.load, tl.minimum(_swizzle_index(index, tile_layout.swizzle_shift), last_index), 1, 1
    )
    gather_index, out_offsets = compute_copy_offsets(tile_layout.store, tl.minimum(index, last_index), 1, 1)
    gather_index = (tile_in_iteration * BLOCK_SIZE + _swizzle_index(gather_index, tile_layout.swizzle_shift)).ravel()

    for first_tile in range(
        tl.program_id(0) * TILES_PER_ITERATION, tile_grid.total, tl.num_programs(0) * TILES_PER_ITERATION
    ):
        x_offset, out_offset = _compute_tile_offsets(tile_grid, first_tile + tile_in_iteration)
        values = tl.load(x.base + (x_offset + x_offsets).ravel())
        words = values.to(tl.int32) if values.dtype.itemsize < 4 else values  # One element per bank.
        values = tl.gather(words, gather_index, 0).to(values.dtype)
        convert.store_converted(x, out, (out_offset + out_offsets).ravel(), values, None)


@triton.jit
def _swizzle_index(index: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """XOR-swizzle indices within each group of 32 to avoid bank conflicts. The swizzle is its own inverse."""
    return index ^ (index >> shift & 31)


@triton.jit
def _compute_tile_offsets(tile_grid: TileGrid, tile_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's source and destination offsets. The last tile of a dimension shifts back to stay in bounds."""
    x_offset, out_offset = tl.zeros_like(tile_index), tl.zeros_like(tile_index)
    for axis in tl.static_range(len(tile_grid.counts)):
        if axis < tile_grid.rank:
            tile_index, index = tiles.fast_divmod(tile_index, tile_grid.counts[axis])
            start = tl.minimum(index * tile_grid.extents[axis], tile_grid.last_starts[axis])
            x_offset += start * tile_grid.x_strides[axis]
            out_offset += start * tile_grid.out_strides[axis]
    return x_offset, out_offset
