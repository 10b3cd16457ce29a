"""Copies between packed pixels (RGBRGB) and planes (RRGGBB), where a pixel is too small for a vector access."""

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.copy.arguments import OffsetCalculator, PixelArgs, SourceArgs
from tilewire_kernels.ops.copy.kernels import convert
from tilewire_kernels.ops.copy.kernels.offsets import compute_copy_offsets
from tilewire_kernels.planning.arguments import FastDivmod, OutputArgs


@triton.jit
def copy_channels(
    x: SourceArgs,
    out: OutputArgs,
    batch: OffsetCalculator,
    pixels: PixelArgs,
    plane_stride: tl.tensor,
    programs_per_image: FastDivmod,
    TO_PLANES: tl.constexpr,
    X_VECTOR_SIZE: tl.constexpr,
    OUT_VECTOR_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILES_PER_PROGRAM: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Load a run of pixels in source order, permute it in shared memory, and store it in destination order."""
    image, program_in_image = tiles.fast_divmod(tl.program_id(0), programs_per_image)
    x_offset, out_offset = compute_copy_offsets(batch, image, X_VECTOR_SIZE, OUT_VECTOR_SIZE)
    load_index, store_index = (
        tl.arange(0, BLOCK_SIZE // X_VECTOR_SIZE) * X_VECTOR_SIZE,
        tl.arange(0, BLOCK_SIZE // OUT_VECTOR_SIZE) * OUT_VECTOR_SIZE,
    )
    if TO_PLANES:
        plane, pixel = tiles.fast_divmod(store_index, pixels.pixels_per_tile)
        gather_index = (pixel[:, None] + tl.arange(0, OUT_VECTOR_SIZE)) * pixels.channels.value + plane[:, None]
    else:
        pixel, plane = tiles.fast_divmod(store_index[:, None] + tl.arange(0, OUT_VECTOR_SIZE), pixels.channels)
        gather_index = plane * pixels.pixels_per_tile.value + pixel
    gather_index = gather_index.ravel() & (BLOCK_SIZE - 1)

    for step in tl.range(TILES_PER_PROGRAM, num_stages=NUM_STAGES):
        first_pixel = (program_in_image * TILES_PER_PROGRAM + step) * pixels.pixels_per_tile.value
        offsets, mask = _compute_image_offsets(load_index, first_pixel, pixels, plane_stride, not TO_PLANES)
        values = tl.load(x.base + x_offset + _expand_to_vectors(offsets, X_VECTOR_SIZE), mask[:, None])
        values = tl.gather(values.ravel(), gather_index, 0).reshape(BLOCK_SIZE // OUT_VECTOR_SIZE, OUT_VECTOR_SIZE)
        offsets, mask = _compute_image_offsets(store_index, first_pixel, pixels, plane_stride, TO_PLANES)
        convert.store_converted(
            x, out, out_offset + _expand_to_vectors(offsets, OUT_VECTOR_SIZE), values, mask[:, None]
        )


@triton.jit
def _compute_image_offsets(
    index: tl.tensor, first_pixel: tl.tensor, pixels: PixelArgs, plane_stride: tl.tensor, PLANAR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the image offset and the mask for each `index` of the tile that starts at `first_pixel`."""
    if PLANAR:
        plane, pixel = tiles.fast_divmod(index, pixels.pixels_per_tile)
        offset, line_gap = first_pixel + (plane * plane_stride + pixel), pixels.planar_line_gap
    else:
        pixel = tiles.fast_divmod(index, pixels.channels)[0]
        offset, line_gap = first_pixel * pixels.channels.value + index, pixels.packed_line_gap
    offset += tiles.fast_divmod(first_pixel + pixel, pixels.pixels_per_line)[0] * line_gap
    return offset, (index < pixels.pixels_per_tile.value * pixels.channels.value) & (first_pixel + pixel < pixels.total)


@triton.jit
def _expand_to_vectors(offset: tl.tensor, VECTOR_SIZE: tl.constexpr) -> tl.tensor:
    """Expand each offset to VECTOR_SIZE consecutive offsets along a new last dimension."""
    return tl.multiple_of(offset & -VECTOR_SIZE, VECTOR_SIZE)[:, None] + tl.arange(0, VECTOR_SIZE)
