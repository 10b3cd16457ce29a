"""Transposes matrices at any alignment, using aligned 4-byte loads and stores."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.ops.copy.arguments import AxisTiling, OffsetCalculator
from tilewire_kernels.ops.copy.kernels.offsets import compute_copy_offsets
from tilewire_kernels.planning.arguments import OutputArgs


class TileBounds(NamedTuple):
    """The position of a tile in its matrix."""

    top: tl.tensor
    height: tl.tensor
    """The row count of the matrix."""
    width: tl.tensor
    """The column count from the tile's first column to the end of the matrix."""


@triton.jit
def copy_unaligned_transpose(
    x: tl.tensor,
    out: OutputArgs,
    x_origin: tl.tensor,
    out_origin: tl.tensor,
    batch: OffsetCalculator,
    rows: AxisTiling,
    cols: AxisTiling,
    PACK_FACTOR: tl.constexpr,
    SECTOR_WORDS: tl.constexpr,
    SUBTILES_M: tl.constexpr,
    SUBTILES_N: tl.constexpr,
) -> None:
    """Copy one tile of a matrix whose columns are contiguous in `x` and whose rows are contiguous in `out`.

    A word holds PACK_FACTOR elements, and the tile is SUBTILES_M x SUBTILES_N subtiles of PACK_FACTOR x PACK_FACTOR.
    Each thread transposes its subtiles in registers, and the subtiles are then exchanged through shared memory. Each
    column's stores start at its first boundary of SECTOR_WORDS words, so a tile starts that far above the rows that it
    always writes.
    """
    outer_index, tile_row = tiles.fast_divmod(tl.program_id(0), rows.tile_count)
    matrix_index, tile_col = tiles.fast_divmod(outer_index, cols.tile_count)
    top, left = (tile_row + 1) * rows.step - SUBTILES_M * PACK_FACTOR, tile_col * cols.step
    x_offset, out_offset = compute_copy_offsets(batch, matrix_index, 1, 1)
    x_offset += x_origin + left + top.to(tl.int64) * rows.stride
    out_offset += out_origin + top + left.to(tl.int64) * cols.stride
    bounds = TileBounds(top, rows.total, cols.total - left)

    # Masks would double the instruction count, and only tiles at the edges of the matrix need them.
    if top >= 0 and top + SUBTILES_M * PACK_FACTOR <= rows.total and bounds.width > SUBTILES_N * PACK_FACTOR:
        subtiles = _load_subtiles(x, x_offset, rows.stride, None, PACK_FACTOR, SUBTILES_M, SUBTILES_N)
        _store_subtiles(out, out_offset, cols.stride, subtiles, rows.step, None, SECTOR_WORDS, SUBTILES_M, SUBTILES_N)
    else:
        subtiles = _load_subtiles(x, x_offset, rows.stride, bounds, PACK_FACTOR, SUBTILES_M, SUBTILES_N)
        _store_subtiles(out, out_offset, cols.stride, subtiles, rows.step, bounds, SECTOR_WORDS, SUBTILES_M, SUBTILES_N)
        if PACK_FACTOR > 1:
            _copy_column_edges(
                x + x_offset, out, out_offset, rows.stride, cols.stride, bounds, PACK_FACTOR, SUBTILES_M, SUBTILES_N
            )


@triton.jit
def _load_subtiles(
    x: tl.tensor,
    x_offset: tl.tensor,
    stride: tl.tensor,
    bounds: TileBounds,
    PACK_FACTOR: tl.constexpr,
    SUBTILES_M: tl.constexpr,
    SUBTILES_N: tl.constexpr,
) -> tl.tuple:
    """Load the rows of each subtile as words."""
    row = tl.arange(0, SUBTILES_M)[:, None]
    col = tl.arange(0, SUBTILES_N) ^ row % SUBTILES_N  # XOR swizzle against shared memory bank conflicts.
    row_words: tl.tuple = ()
    for line in tl.static_range(PACK_FACTOR):
        start = x_offset + line * stride
        misalignment = start.to(tl.int32) & (PACK_FACTOR - 1)
        pointers = (_get_word_pointer(x, start, PACK_FACTOR) + (row * stride + col)).ravel()
        if bounds is None:
            low_mask, high_mask = None, None
        else:
            remaining_cols = tl.where(
                _is_in_bounds(bounds.top + row * PACK_FACTOR + line, bounds.height), bounds.width - col * PACK_FACTOR, 0
            ).ravel()
            low_mask, high_mask = remaining_cols > 0, remaining_cols > PACK_FACTOR - misalignment
        word = tl.load(pointers, low_mask)
        if PACK_FACTOR > 1:
            word = _funnel_shift(word, tl.load(pointers + 1, high_mask), misalignment, PACK_FACTOR)
        row_words += (word,)
    return row_words


@triton.jit
def _store_subtiles(
    out: OutputArgs,
    out_offset: tl.tensor,
    stride: tl.tensor,
    subtiles: tl.tuple,
    height: tl.tensor,
    bounds: TileBounds,
    SECTOR_WORDS: tl.constexpr,
    SUBTILES_M: tl.constexpr,
    SUBTILES_N: tl.constexpr,
) -> None:
    PACK_FACTOR: tl.constexpr = len(subtiles)
    # Subtile columns that are SECTOR_WORDS apart have the same misalignment.
    phase, word_index = tl.arange(0, SECTOR_WORDS)[:, None], tl.arange(0, SUBTILES_M)
    col = tl.arange(0, SUBTILES_N // SECTOR_WORDS)[:, None, None] * SECTOR_WORDS + phase
    for line in tl.static_range(PACK_FACTOR):
        start = out_offset + line * stride
        misalignment = -start.to(tl.int32) & (PACK_FACTOR - 1)
        row = word_index + (
            -(((start + misalignment) >> (PACK_FACTOR // 2)).to(tl.int32) + phase * stride) & (SECTOR_WORDS - 1)
        )
        word = _gather_word(_pack_column(subtiles, line), row, col, misalignment, PACK_FACTOR, SUBTILES_M, SUBTILES_N)
        word_mask = (word_index * PACK_FACTOR < height)[None, None, :].broadcast_to(
            col.shape[0], SECTOR_WORDS, SUBTILES_M
        )
        if bounds is not None:
            word_mask &= _is_in_bounds(bounds.top + row * PACK_FACTOR + misalignment, bounds.height - (PACK_FACTOR - 1))
            word_mask &= col * PACK_FACTOR + line < bounds.width
        tl.store(
            (_get_word_pointer(out.base, start + misalignment, PACK_FACTOR) + (col * stride + row)).ravel(),
            word,
            word_mask.ravel(),
        )


@triton.jit
def _pack_column(row_words: tl.tuple, COLUMN: tl.constexpr) -> tl.tensor:
    """Pack column COLUMN of each subtile into one word."""
    BITS: tl.constexpr = 32 // len(row_words)
    word = tl.zeros_like(row_words[0])
    for line in tl.static_range(len(row_words)):
        word |= (row_words[line] >> COLUMN * BITS & (1 << BITS) - 1) << line * BITS
    return word


@triton.jit
def _gather_word(
    tile: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    misalignment: tl.tensor,
    PACK_FACTOR: tl.constexpr,
    SUBTILES_M: tl.constexpr,
    SUBTILES_N: tl.constexpr,
) -> tl.tensor:
    """Gather the word that starts `misalignment` rows into the subtile at `row` and `col`."""
    if PACK_FACTOR > 1:
        row += tl.arange(0, 2)[:, None, None, None]
    words = tl.gather(tile, ((row % SUBTILES_M * SUBTILES_N | row % SUBTILES_N) ^ col).ravel(), 0)
    if PACK_FACTOR > 1:
        upper, lower = words.reshape(2, SUBTILES_M * SUBTILES_N).T.split()
        words = _funnel_shift(upper, lower, misalignment, PACK_FACTOR)
    return words


@triton.jit
def _funnel_shift(low: tl.tensor, high: tl.tensor, misalignment: tl.tensor, PACK_FACTOR: tl.constexpr) -> tl.tensor:
    """Return the word that starts `misalignment` elements into the concatenation of `low` and `high`."""
    return ((high.to(tl.uint64) << 32 | low) >> (misalignment * (32 // PACK_FACTOR)).to(tl.uint32)).to(tl.uint32)


@triton.jit
def _get_word_pointer(base: tl.tensor, element: tl.tensor, PACK_FACTOR: tl.constexpr) -> tl.tensor:
    """Return a pointer to the aligned word that contains `element`."""
    return base.to(tl.pointer_type(tl.uint32)) + (element >> (PACK_FACTOR // 2))


@triton.jit
def _copy_column_edges(
    x: tl.tensor,
    out: OutputArgs,
    out_offset: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    bounds: TileBounds,
    PACK_FACTOR: tl.constexpr,
    SUBTILES_M: tl.constexpr,
    SUBTILES_N: tl.constexpr,
) -> None:
    """Copy both ends of each column elementwise, because their words may include bytes outside the destination."""
    edge_index, col = tl.arange(0, 2 * PACK_FACTOR)[:, None], tl.arange(0, SUBTILES_N * PACK_FACTOR)
    row = tl.where(edge_index < PACK_FACTOR, edge_index, bounds.height - 2 * PACK_FACTOR + edge_index) - bounds.top
    mask = ((col < bounds.width) & _is_in_bounds(row, SUBTILES_M * PACK_FACTOR)).T.ravel()
    values = tl.load(x + (row * x_stride + col).T.ravel(), mask)
    epilogue.store_output(out, out_offset + (col * out_stride + row).T.ravel(), values, mask)


@triton.jit
def _is_in_bounds(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32, bitcast=True) < tl.cast(size, tl.uint32)
