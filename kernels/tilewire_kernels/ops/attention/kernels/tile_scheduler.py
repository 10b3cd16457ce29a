"""Maps a work item to a tile of query rows and to the range of keys that they attend to."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.attention import arguments
from tilewire_kernels.ops.attention.arguments import IndexVector, Strides, TileSchedulerArgs

RECORD_WORDS = tl.constexpr(arguments.RECORD_WORDS)


class Tile(NamedTuple):
    sequence: tl.tensor
    q_batch: tl.tensor
    k_batch: tl.tensor
    head: tl.tensor
    split: tl.tensor
    row_start: tl.tensor
    row_stop: tl.tensor
    q_offset: tl.tensor  # The position of the sequence's first query.
    key_start: tl.tensor
    key_stop: tl.tensor  # Each key in [key_start, key_stop) is in the window of at least one row.
    unmasked_start: tl.tensor
    unmasked_stop: tl.tensor  # Each key in [unmasked_start, unmasked_stop) is in the window of every row.


class Rows(NamedTuple):
    query: tl.tensor
    head: tl.tensor
    in_bounds: tl.tensor


@triton.jit
def load_index(
    vector: IndexVector, index: tl.tensor, in_bounds: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """Load from an index input and clamp to [low, high], because the host may not have validated it."""
    if vector.element_bytes == 4:
        value = tl.load(vector.base.to(tl.pointer_type(tl.int32)) + index * vector.stride, in_bounds, 0).to(tl.int64)
    else:
        value = tl.load(vector.base.to(tl.pointer_type(tl.int64)) + index * vector.stride, in_bounds, 0)
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def get_tile_count(scheduler: TileSchedulerArgs) -> tl.tensor:
    tile_count = scheduler.tile_count
    if scheduler.has_records:
        tile_count = tl.load(scheduler.records)
    return tile_count


@triton.jit
def locate_tile(
    scheduler: TileSchedulerArgs,
    work_index: tl.tensor,
    tile_count: tl.tensor,
    split: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Tile:
    """Return the tile of `work_index`, where each (sequence, head) pair has `tile_count` tiles."""
    batch_head, tile_index = tiles.swizzle_tile(
        work_index, scheduler.batch_head_count, tile_count, scheduler.section_size
    )
    # Later causal tiles cost more. The last section ends with its cheapest tile, so that all SMs finish together.
    # Earlier sections alternate direction, so that adjacent work items always have similar costs.
    if ((scheduler.batch_head_count - 1) // scheduler.section_size - batch_head // scheduler.section_size) % 2 == 0:
        tile_index = tile_count - 1 - tile_index
    sequence, head = tiles.fast_divmod(batch_head, scheduler.head_count)
    q_batch, k_batch, q_len, kv_len = sequence, sequence, scheduler.q_len, scheduler.kv_len
    if scheduler.lengths.element_bytes != 0:
        kv_len = load_index(scheduler.lengths, sequence, True, 0, kv_len)
    q_offset = tl.where(scheduler.align_start != 0, 0, kv_len - q_len)
    if scheduler.has_records:
        record = scheduler.records + (tile_index.to(tl.int64) + 1) * RECORD_WORDS
        sequence, tile_index = tl.load(record), tl.load(record + 1)
        q_batch, q_len = tl.load(record + 2), tl.load(record + 3)
        k_batch, kv_len = tl.load(record + 4), tl.load(record + 5)
        q_offset = tl.load(record + 6)

    row_start = tile_index * BLOCK_M
    row_stop = tl.minimum(row_start + BLOCK_M, q_len * scheduler.packed_head_count.value)
    first_position = q_offset + tiles.fast_divmod(row_start, scheduler.packed_head_count)[0]
    last_position = q_offset + tiles.fast_divmod(row_stop - 1, scheduler.packed_head_count)[0]
    first_key = tl.maximum(first_position - scheduler.window_left, 0)
    split_start = first_key // BLOCK_N * BLOCK_N + split * scheduler.keys_per_split
    key_start = tl.maximum(first_key, split_start)
    key_stop = tl.minimum(
        tl.minimum(last_position + scheduler.window_right + 1, kv_len), split_start + scheduler.keys_per_split
    )
    key_start, key_stop = tl.where(key_start < key_stop, key_start, 0), tl.where(key_start < key_stop, key_stop, 0)
    unmasked_start, unmasked_stop = (
        tl.maximum(last_position - scheduler.window_left, key_start),
        tl.minimum(first_position + scheduler.window_right + 1, key_stop),
    )
    return Tile(
        sequence,
        q_batch,
        k_batch,
        head,
        split,
        row_start,
        row_stop,
        q_offset,
        key_start,
        key_stop,
        unmasked_start,
        unmasked_stop,
    )


@triton.jit
def get_first_key(tile: Tile, BLOCK_N: tl.constexpr, USE_TMA: tl.constexpr) -> tl.tensor:
    """Return the first key of the first block.

    TMA loads whole blocks, so the last block then ends at `key_stop`, and the padding after it, which may hold NaN, is
    never read. The first block may start before key 0, where TMA loads zeros.
    """
    if USE_TMA:
        start = tile.key_stop - tl.cdiv(tile.key_stop - tile.key_start, BLOCK_N) * BLOCK_N
    else:
        start = tile.key_start // BLOCK_N * BLOCK_N
    return start


@triton.jit
def get_rows(tile: Tile, scheduler: TileSchedulerArgs, offs_m: tl.tensor) -> Rows:
    row = tile.row_start + offs_m
    query, head_in_group = tiles.fast_divmod(row, scheduler.packed_head_count)
    return Rows(query, tile.head * scheduler.packed_head_count.value + head_in_group, row < tile.row_stop)


@triton.jit
def compute_offset(strides: Strides, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return batch * strides.batch + head * strides.head + row * strides.row
