"""Copies contiguous rows at any alignment, using aligned loads and stores."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.ops.copy.arguments import OffsetCalculator
from tilewire_kernels.ops.copy.kernels.offsets import compute_copy_offsets
from tilewire_kernels.planning.arguments import FastDivmod, OutputArgs


@triton.jit
def copy_unaligned_rows(
    x: tl.tensor,
    out: OutputArgs,
    x_origin: tl.tensor,
    out_origin: tl.tensor,
    rows: OffsetCalculator,
    row_bytes: tl.tensor,
    chunks_per_row: FastDivmod,
    CHUNKS_PER_PROGRAM: tl.constexpr,
    THREADS_PER_CHUNK: tl.constexpr,
    WORDS_PER_THREAD: tl.constexpr,
) -> None:
    """Copy CHUNKS_PER_PROGRAM chunks of rows. Each of a chunk's threads stores WORDS_PER_THREAD 8-byte words."""
    row, chunk = tiles.fast_divmod(tiles.get_tile_indices(tl.program_id(0), CHUNKS_PER_PROGRAM), chunks_per_row)
    x_offset, out_offset = compute_copy_offsets(rows, row, 1, 1)
    x_offset, out_offset = (x_origin + x_offset)[None, :, None], (out_origin + out_offset)[None, :, None]
    row_mask, chunk = (row < rows.total)[None, :, None], chunk[None, :, None]
    lane, word_offset = (
        tl.arange(0, THREADS_PER_CHUNK)[None, None, :],
        tl.arange(0, WORDS_PER_THREAD)[:, None, None] * THREADS_PER_CHUNK,
    )

    # Chunks start on 32-byte boundaries of `out`, so that no two chunks write to the same sector.
    first_byte = (chunk * WORDS_PER_THREAD * THREADS_PER_CHUNK + lane) * 8 - (out_offset.to(tl.int32) & 31)
    word_mask = row_mask & ((first_byte + word_offset * 8).to(tl.uint32) <= (row_bytes - 16).to(tl.uint32))
    shift = ((x_offset - out_offset) & 7).to(tl.uint64) * 8
    word_pointers = x.to(tl.pointer_type(tl.uint64)) + ((x_offset + first_byte) >> 3) + word_offset
    low, high = tl.load(word_pointers, word_mask), tl.load(word_pointers + 1, word_mask & (shift > 0))
    word = (low >> shift) | (high << 1 << (63 - shift))
    tl.store(out.base.to(tl.pointer_type(tl.uint64)) + ((out_offset + first_byte) >> 3) + word_offset, word, word_mask)

    # Words at the ends of a row would be out of bounds, so its first 8 and last 16 bytes are copied bytewise.
    tl.static_assert(THREADS_PER_CHUNK * WORDS_PER_THREAD >= 24)
    edge_index = lane + word_offset
    byte = tl.where(edge_index < 8, edge_index, row_bytes - 24 + edge_index)
    edge_mask = row_mask & (edge_index < 24) & (chunk == tl.where(edge_index < 8, 0, chunks_per_row.value - 1))
    epilogue.store_output(out, out_offset + byte, tl.load(x + x_offset + byte, edge_mask), edge_mask)
