"""Lists the tiles of a ragged batch that has packed sequences or `q_offset`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewire_kernels.ops.attention import options
from tilewire_kernels.ops.attention.arguments import IndexVector
from tilewire_kernels.ops.attention.kernels.tile_scheduler import RECORD_WORDS, load_index

MAX_OFFSET = tl.constexpr(options.MAX_OFFSET)


@triton.jit
def list_tiles(
    records: tl.tensor,  # [1 + max_tile_count, RECORD_WORDS]
    cu_seqlens_q: IndexVector,
    cu_seqlens_k: IndexVector,
    lengths: IndexVector,
    kv_len: IndexVector,
    q_offset: IndexVector,
    sequence_count: tl.tensor,
    max_q_len: tl.tensor,
    max_kv_len: tl.tensor,
    align_start: tl.tensor,
    packed_head_count: tl.tensor,
    block_m: tl.tensor,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write the tile count, and then a record per tile for `tile_scheduler.locate_tile`. The grid is one program."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    record_count, q_end, k_end = 0, 0, 0
    for start in range(0, sequence_count, BLOCK):
        sequence = start + tl.arange(0, BLOCK)
        q_batch, q_lens, q_end = _load_extents(cu_seqlens_q, sequence, sequence_count, max_q_len, q_end)
        k_batch, kv_lens, k_end = _load_extents(cu_seqlens_k, sequence, sequence_count, max_kv_len, k_end)
        if lengths.element_bytes != 0:
            kv_lens = load_index(lengths, sequence, sequence < sequence_count, 0, kv_lens)
        if kv_len.element_bytes != 0:
            kv_lens = load_index(kv_len, sequence, sequence < sequence_count, 0, kv_lens)
        first_position = tl.where(align_start != 0, 0, kv_lens - q_lens)
        if q_offset.element_bytes != 0:
            first_position = load_index(q_offset, sequence, sequence < sequence_count, -MAX_OFFSET, MAX_OFFSET)

        tile_counts = tl.where(sequence < sequence_count, tl.cdiv(q_lens * packed_head_count, block_m), 0)
        first_record = records + (record_count + tl.cumsum(tile_counts) - tile_counts + 1).to(tl.int64) * RECORD_WORDS
        for index in range(tl.max(tile_counts)):
            fields = sequence, index, q_batch, q_lens, k_batch, kv_lens, first_position
            for word in tl.static_range(len(fields)):
                tl.store(first_record + index * RECORD_WORDS + word, fields[word], index < tile_counts)
        record_count += tl.sum(tile_counts)
    tl.store(records, record_count)


@triton.jit
def _load_extents(
    offsets: IndexVector, sequence: tl.tensor, sequence_count: tl.tensor, total: tl.tensor, previous_end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each sequence's batch index and length, and the end of the last one.

    For any values of `offsets`, each packed token belongs to exactly one sequence, so every output row is written.
    """
    batch, length = sequence, tl.zeros_like(sequence) + total
    if offsets.element_bytes != 0:
        start = load_index(offsets, sequence, (sequence > 0) & (sequence < sequence_count), previous_end, total)
        stop = load_index(offsets, sequence + 1, sequence + 1 < sequence_count, previous_end, total)
        batch = tl.associative_scan(start, 0, _combine_max)
        stop = tl.where(sequence + 1 < sequence_count, tl.maximum(stop, batch), total)
        length, previous_end = stop - batch, tl.max(stop)
    return batch, length, previous_end


@triton.jit
def _combine_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)
