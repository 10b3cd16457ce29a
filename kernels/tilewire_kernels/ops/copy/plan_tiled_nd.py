"""Plans `copy_tiled_nd`: selects a tile shape with long contiguous runs in both the source and the destination."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from tilewire_kernels.ops.copy import variants
from tilewire_kernels.ops.copy.arguments import FAST_RANK, Dim, TileGrid, TileLayout
from tilewire_kernels.ops.copy.problem import SECTOR_BYTES, CopyProblem, fits_32_bits, sort_by_source_stride
from tilewire_kernels.planning.planner import Planner, ceil_div
from tilewire_kernels.planning.target import Config
from tilewire_kernels.specs.layout import merge_dims

Extents = dict[Dim, int]
"""A tile's size along each dimension of a copy, starting with the destination's innermost dimension."""
_BANK_COUNT = 32
_SWIZZLE_SHIFTS = (31, 5, 6, 7, 8)
"""A shift of 31 disables the swizzle."""


def launch_tiled_nd(planner: Planner, copy: CopyProblem) -> bool:
    """Handle any strides. Return False, without adding a launch, for a small or unsupported copy."""
    target, itemsize = planner.target, copy.x.dtype.itemsize
    variant, grid_config = (
        variants.get_tiled_nd_variant(target, itemsize),
        target.get_config(f"copy.box_grid_{itemsize}"),
    )
    is_supported = copy.is_supported_by(variant) and len(copy.dims) <= FAST_RANK and fits_32_bits(copy.dims)
    if copy.is_small(target) or not is_supported:
        return False
    extents = _select_tile_extents(copy, variant["BLOCK_SIZE"], target.get_config("copy.box_costs"))
    tile_grid = TileGrid.from_extents(extents)
    iteration_count = ceil_div(tile_grid.total, variant["TILES_PER_ITERATION"])
    iterations_per_program = min(
        ceil_div(iteration_count, target.sm_count * grid_config["programs_per_sm"]), grid_config["max_iterations"]
    )
    planner.add_launch(
        variant,
        [ceil_div(iteration_count, iterations_per_program)],
        **copy.bind_operands(variant),
        tile_layout=_build_tile_layout(copy, extents),
        tile_grid=tile_grid,
    )
    return True


def _select_tile_extents(copy: CopyProblem, tile_size: int, costs: Config) -> Extents:
    """Try several source run lengths, fill the rest of the tile in destination order, and return the cheapest."""
    dims, by_source = copy.dims, sort_by_source_stride(copy.dims)

    def estimate_cost(extents: Extents) -> int:
        reads = _count_contiguous_runs(
            [(extents[dim], abs(dim.x)) for dim in by_source], SECTOR_BYTES // copy.x.dtype.itemsize
        )
        writes = _count_contiguous_runs([(extents[dim], abs(dim.out)) for dim in dims], 1)
        tile_count = prod(ceil_div(dim.size, extent) for dim, extent in extents.items())
        return tile_count * (tile_size + reads * costs["read"] + writes * costs["write"])

    starts = (_grow_extents(dict.fromkeys(dims, 1), by_source, tile_size >> bits) for bits in range(2, 9))
    return min(
        (_grow_extents(_grow_extents(start, dims, tile_size), by_source, tile_size) for start in starts),
        key=estimate_cost,
    )


def _grow_extents(extents: Extents, order: Sequence[Dim], max_elements: int) -> Extents:
    """Grow `extents` along each dimension of `order` in turn, up to `max_elements` in total."""
    extents = dict(extents)
    for dim in order:
        max_extent = min(max_elements * extents[dim] // prod(extents.values()), dim.size)
        balanced_extent = ceil_div(dim.size, ceil_div(dim.size, max_extent))
        # Prefer multiples of a power of two, which keep aligned runs aligned.
        extents[dim] = next(
            size
            for multiple in (32, 16, 8, 4, 2, 1)
            if (size := balanced_extent + -balanced_extent % multiple) <= max_extent
        )
        if extents[dim] < dim.size:
            break
    return extents


def _count_contiguous_runs(dims: Sequence[tuple[int, int]], min_gap: int) -> int:
    """Count the contiguous memory ranges that a tile accesses, ignoring gaps smaller than `min_gap`."""
    runs = span = 1
    for extent, stride in dims:
        if stride - span < min_gap:
            span += (extent - 1) * stride
        else:
            runs *= extent
    return runs


def _build_tile_layout(copy: CopyProblem, extents: Extents) -> TileLayout:
    order = sort_by_source_stride(extents)
    shared_strides = {dim: prod(extents[inner] for inner in order[:axis]) for axis, dim in enumerate(order)}
    load_dims = _merge_copy_dims(copy, [Dim(extents[dim], dim.x, shared_strides[dim]) for dim in order])
    store_dims = _merge_copy_dims(copy, [Dim(extent, shared_strides[dim], dim.out) for dim, extent in extents.items()])
    return TileLayout(
        TileLayout().load.bind_dims(load_dims),
        TileLayout().store.bind_dims(store_dims),
        _select_swizzle_shift(store_dims),
    )


def _merge_copy_dims(copy: CopyProblem, dims: Sequence[Dim]) -> list[Dim]:
    x = copy.x.with_dims([(dim.size, dim.x) for dim in reversed(dims)])
    out = copy.out.with_dims([(dim.size, dim.out) for dim in reversed(dims)])
    x, out = merge_dims(x, out)
    return CopyProblem(x, out, add=False).dims


def _select_swizzle_shift(store_dims: Sequence[Dim]) -> int:
    """Return the shift that minimizes shared memory bank conflicts in the first warp."""
    indices = [0]
    for dim in store_dims:
        indices = [index + step * dim.x for step in range(min(dim.size, _BANK_COUNT)) for index in indices][
            :_BANK_COUNT
        ]
    return min(
        _SWIZZLE_SHIFTS,
        key=lambda shift: max(Counter((index ^ index >> shift) % _BANK_COUNT for index in indices).values()),
    )
