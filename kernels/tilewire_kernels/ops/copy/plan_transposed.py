"""Plans copies whose source and destination are contiguous along different dimensions."""

from math import gcd
from typing import NamedTuple

from tilewire_kernels.ops.copy import variants
from tilewire_kernels.ops.copy.arguments import FAST_RANK, AxisTiling, Dim, PixelArgs, TransposeAxis
from tilewire_kernels.ops.copy.plan_direct import launch_direct, launch_elements_int32
from tilewire_kernels.ops.copy.plan_tiled_nd import launch_tiled_nd
from tilewire_kernels.ops.copy.problem import (
    SECTOR_BYTES,
    CopyProblem,
    Transposition,
    count_elements,
    fits_32_bits,
    sort_by_source_stride,
)
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Planner, ceil_div
from tilewire_kernels.planning.target import Config
from tilewire_kernels.planning.variant import Variant, get_vector_length

_MAX_SHORT_AXIS = 16
"""An axis of up to this many elements would leave most of a vectorized tile empty."""
_MAX_TILE_PADDING, _MAX_UNALIGNED_PADDING = 1.32, 1.4
"""Above these ratios of tile area to element count, `copy_tiled_nd` is faster."""
_SMALL_IMAGE_PIXELS = 1 << 15
"""Images with fewer pixels share tiles, because a partial last tile per image would waste too much."""


def launch_transposed(planner: Planner, copy: CopyProblem, transposition: Transposition) -> bool:
    """Return False, without adding a launch, if no variant supports the cast."""
    target, itemsize, (batch, rows, cols) = planner.target, copy.x.dtype.itemsize, transposition
    limits, shortest = target.get_config("copy.sides"), min(count_elements(rows), count_elements(cols))
    if shortest <= limits["max_channels"] and _launch_channels(planner, copy, transposition):
        return True
    if itemsize in variants.VECTORIZED_ITEMSIZES and shortest > _MAX_SHORT_AXIS:
        aligned_variant = variants.get_aligned_transpose_variant(target, itemsize, converts=copy.needs_conversion)
        strides = [dim.x for dim in batch + rows] + [dim.out for dim in batch + cols]
        if copy.is_aligned([count_elements(rows), count_elements(cols), *strides], aligned_variant["VECTOR_SIZE"]):
            return _launch_tiles(planner, copy, transposition, aligned_variant)
    element_variant = variants.get_transpose_variant(target, itemsize)
    area = _count_tiles(transposition, element_variant) * element_variant["BLOCK_M"] * element_variant["BLOCK_N"]
    # 2-D tiles have less setup cost. N-D tiles have no padding and fewer instructions per element, which bytes need.
    prefers_tiled_nd = itemsize == 1 or area > _MAX_TILE_PADDING * count_elements(rows) * count_elements(cols)
    return (
        (_is_gathered_in_cache(transposition, itemsize, limits) and launch_elements_int32(planner, copy))
        or _launch_unaligned_transpose(planner, copy, transposition.drop_outer_dims())
        or (prefers_tiled_nd and launch_tiled_nd(planner, copy))
        or _launch_tiles(planner, copy, transposition, element_variant)
    )


def _is_gathered_in_cache(transposition: Transposition, itemsize: int, limits: Config) -> bool:
    """Whether an elementwise gather in destination order reuses each source cache line before it is evicted."""
    _, rows, cols = transposition
    span_bytes = sum(dim.size * abs(dim.x) for dim in rows) * itemsize
    is_compact = span_bytes <= limits["max_gather_bytes"] and cols[0].out == count_elements(rows)
    is_image = abs(rows[0].x) <= limits["max_gather_channels"] and span_bytes <= limits["max_gather_image_bytes"]
    return count_elements(rows) <= limits["max_gather_rows"] or is_compact or is_image


def _count_tiles(transposition: Transposition, variant: Variant) -> int:
    return ceil_div(count_elements(transposition.rows), variant["BLOCK_M"]) * ceil_div(
        count_elements(transposition.cols), variant["BLOCK_N"]
    )


def _launch_tiles(planner: Planner, copy: CopyProblem, transposition: Transposition, variant: Variant) -> bool:
    if not copy.is_supported_by(variant):
        return False
    batch, rows, cols = transposition
    tile_count, vector_size = _count_tiles(transposition, variant), variant["VECTOR_SIZE"]
    if count_elements(cols) * copy.x.dtype.itemsize < SECTOR_BYTES:
        batch = sort_by_source_stride(batch)  # Matrices that share sectors then hit in the cache.
    planner.add_launch(
        variant,
        [ceil_div(count_elements(batch) * tile_count, variant["NUM_STAGES"])],
        **copy.bind_operands(variant),
        tiles_per_matrix=FastDivmod.from_divisor(tile_count),
        batch=variant["batch"].bind_dims(batch, vector_size, vector_size),
        rows=TransposeAxis.from_dims([(dim.size, dim.x) for dim in rows], vector_size),
        cols=TransposeAxis.from_dims([(dim.size, dim.out) for dim in cols], vector_size),
    )
    return True


def _launch_unaligned_transpose(planner: Planner, copy: CopyProblem, transposition: Transposition) -> bool:
    """Handle bitwise transposes of matrices that are large enough to fill the kernel's tiles."""
    batch, (row,), (col,) = transposition
    if copy.needs_conversion or copy.x.dtype.itemsize not in variants.VECTORIZED_ITEMSIZES:
        return False
    variant = variants.get_unaligned_transpose_variant(planner.target, copy.x.dtype)
    pack_factor, sector = variant["PACK_FACTOR"], variant["SECTOR_WORDS"] * variant["PACK_FACTOR"]
    overlap = sector if gcd(copy.out.offset, col.out, *(dim.out for dim in batch)) % sector else 0
    height, width = variant["SUBTILES_M"] * pack_factor - overlap, variant["SUBTILES_N"] * pack_factor
    row_tile_count, col_tile_count = ceil_div(row.size + overlap, height), ceil_div(col.size, width)
    is_filled = row_tile_count * height * col_tile_count * width <= _MAX_UNALIGNED_PADDING * row.size * col.size
    if not is_filled or min(row.size, col.size) < planner.target.get_config("copy.sides")["min_unaligned_axis"]:
        return False
    if copy.x.extent.stop % pack_factor:
        # Word loads would read past the end of the source, so the last columns get a separate launch.
        safe_col_count = col.size - (pack_factor - 1)
        launch_direct(planner, copy.split_at(copy.dims[::-1].index(col), safe_col_count)[1])
        col = col._replace(size=safe_col_count)
    planner.add_launch(
        variant,
        [count_elements(batch) * row_tile_count * col_tile_count],
        **copy.bind_aligned_operands(variant),
        batch=variant["batch"].bind_dims(batch),
        rows=AxisTiling(row.size, row.x, height, FastDivmod.from_divisor(row_tile_count)),
        cols=AxisTiling(col.size, col.out, width, FastDivmod.from_divisor(col_tile_count)),
    )
    return True


class ChannelTranspose(NamedTuple):
    """A transpose between packed pixels (channels last) and planes (channels first)."""

    batch: list[Dim]
    line: Dim
    pixel: Dim
    channel: Dim
    to_planes: bool

    @classmethod
    def from_transposition(cls, transposition: Transposition) -> "ChannelTranspose | None":
        batch, rows, cols = transposition
        to_planes = count_elements(cols) < count_elements(rows)
        (channel, *other_channels), (pixel, *lines) = (cols, rows) if to_planes else (rows, cols)
        if batch and not lines and pixel.size < _SMALL_IMAGE_PIXELS and fits_32_bits([channel, pixel, batch[0]]):
            lines, batch = batch[:1], batch[1:]
        line = lines[0] if lines else Dim(1, pixel.size * pixel.x, pixel.size * pixel.out)
        images = cls(batch, line, pixel, channel, to_planes)
        return (
            images
            if images.get_packed_stride(pixel) == channel.size and not other_channels and len(batch) <= FAST_RANK
            else None
        )

    def get_packed_stride(self, dim: Dim) -> int:
        """Return the stride of `dim` in the packed operand."""
        return dim.x if self.to_planes else dim.out

    def get_planar_stride(self, dim: Dim) -> int:
        return dim.out if self.to_planes else dim.x

    def is_vectorizable(self, copy: CopyProblem) -> bool:
        outer_strides = (stride for dim in (*self.batch, self.line) for stride in (dim.x, dim.out))
        numbers = [self.pixel.size, self.get_planar_stride(self.channel), *outer_strides]
        return copy.is_aligned(numbers, get_vector_length(copy.x.dtype))


def _launch_channels(planner: Planner, copy: CopyProblem, transposition: Transposition) -> bool:
    """Return False, without adding a launch, if no variant applies."""
    images, dtype = ChannelTranspose.from_transposition(transposition), copy.x.dtype
    if images is None or dtype.itemsize not in variants.VECTORIZED_ITEMSIZES or not images.is_vectorizable(copy):
        return False
    batch, line, pixel, channel, to_planes = images
    if copy.needs_conversion and not (to_planes and dtype in variants.IMAGE_DTYPES):
        return False
    variant = variants.get_channels_variant(planner.target, dtype, to_planes, converts=copy.needs_conversion)
    if not copy.is_supported_by(variant):
        return False

    pixel_capacity, sector = variant["BLOCK_SIZE"] // channel.size, SECTOR_BYTES // dtype.itemsize
    pixels_per_tile, total = pixel_capacity - pixel_capacity % sector, pixel.size * line.size
    programs_per_image = ceil_div(total, pixels_per_tile * variant["TILES_PER_PROGRAM"])
    line_gaps = images.get_packed_stride(line) - pixel.size * channel.size, images.get_planar_stride(line) - pixel.size
    planner.add_launch(
        variant,
        [count_elements(batch) * programs_per_image],
        **copy.bind_operands(variant),
        batch=variant["batch"].bind_dims(batch, variant["X_VECTOR_SIZE"], variant["OUT_VECTOR_SIZE"]),
        pixels=PixelArgs(
            total,
            FastDivmod.from_divisor(channel.size),
            FastDivmod.from_divisor(pixels_per_tile),
            FastDivmod.from_divisor(pixel.size),
            *line_gaps,
        ),
        plane_stride=images.get_planar_stride(channel),
        programs_per_image=FastDivmod.from_divisor(programs_per_image),
    )
    return True
