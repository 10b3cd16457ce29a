"""The two topk kernels. Both produce lists of indices, and compare elements by sort key: NaN first, ties by index."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.ops.reduce.arguments import IndexList, OffsetCalculator, TopkInput
from tilewire_kernels.ops.reduce.kernels.threads import wait_for_previous_launch
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def select_topk(
    x: TopkInput,
    rows: OffsetCalculator,
    groups: IndexList,
    group_bits: tl.tensor,
    selected: IndexList,
    KEY_BITS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Store the indices of each row's k largest candidates, in ascending order. LANES threads process one row.

    The candidates are the elements of the groups in `groups`, and the elements after the last full group.
    """
    wait_for_previous_launch(USE_PDL)
    ROWS: tl.constexpr = THREADS // LANES
    flat = tl.arange(0, ROWS * CANDIDATES)
    row = tl.minimum(tl.program_id(0) * ROWS + flat % THREADS // LANES, rows.total - 1)
    start = tiles.compute_offsets(row, rows.rank, rows.sizes, rows.strides, rows.strides)[0]
    candidate = flat // THREADS * LANES + flat % LANES
    index = _get_candidate_index(candidate, row, groups, group_bits, x.length)
    keys = _group_by_row(
        _make_sort_key(_load_bits(x, start, index, index < x.length, KEY_BITS), x, index < x.length), ROWS, LANES
    )

    # Radix select of the kth largest key, from the most significant bit, which is the sign.
    k = selected.length.to(tl.int32)
    kth_key = tl.full((ROWS,), keys.dtype.get_int_min_value(), keys.dtype)
    for bit_index in range(8 * x.itemsize):
        trial_key = kth_key ^ (tl.full((), 1, keys.dtype) << (KEY_BITS - 1 - bit_index))
        kth_key = tl.where(tl.sum((keys >= trial_key[:, None]).to(tl.int32), 1) >= k, trial_key, kth_key)

    is_greater, is_equal = keys > kth_key[:, None], keys == kth_key[:, None]
    tie_capacity = k - tl.sum(is_greater.to(tl.int32), 1)[:, None]
    counts = tl.cumsum(is_greater.to(tl.int32) + (is_equal.to(tl.int32) << 16), 1)  # Two prefix sums in one scan.
    is_selected = is_greater | (is_equal & (counts >> 16 <= tie_capacity))
    rank = _flatten_by_thread(
        tl.where(is_selected, (counts & 0xFFFF) + tl.minimum(counts >> 16, tie_capacity) - 1, -1), LANES
    )
    tl.store(selected.base + row.to(tl.int64) * k + rank, index, rank >= 0)


@triton.jit
def merge_sorted_runs(
    x: TopkInput,
    rows: OffsetCalculator,
    index_list: IndexList,
    length: tl.tensor,
    run_length: tl.tensor,
    ways: tl.tensor,
    k: tl.tensor,
    merged: tl.tensor,
    out_step: tl.tensor,
    is_final: tl.tensor,
    out: OutputArgs,
    KEY_BITS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_WAYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge every `ways` sorted runs of a row's `length` entries into one run of at most `k` entries.

    An entry's rank is the number of entries that precede it, counted by a binary search of each run. If `is_final`, the
    values are stored in `out` too.
    """
    wait_for_previous_launch(USE_PDL)
    flat_index = tl.minimum(
        tiles.get_tile_indices(tl.program_id(0).to(tl.int64), BLOCK_ENTRIES), rows.total * length - 1
    )
    row = flat_index // length
    entry = flat_index - row * length
    start, out_start = tiles.compute_offsets(row.to(tl.int32), rows.rank, rows.sizes, rows.strides, rows.out_strides)
    index = _load_listed_index(index_list, row, entry, None)
    bits = _load_bits(x, start, index, None, KEY_BITS)
    key, group = _make_sort_key(bits, x, True), entry // (run_length * ways)

    rank = tl.zeros((BLOCK_ENTRIES,), tl.int64)
    for first_way in range(0, ways, BLOCK_WAYS):
        way = first_way + tl.arange(0, BLOCK_WAYS)[:, None]
        begin = (group[None, :] * ways + way) * run_length
        size = tl.where(way < ways, tl.minimum(length - begin, run_length), 0)
        found, remaining = tl.zeros_like(size), size
        steps = run_length
        while steps > 0:
            half = (remaining + 1) >> 1
            other = _load_listed_index(index_list, row[None, :], begin + found + half - 1, remaining > 0)
            other_key = _make_sort_key(_load_bits(x, start[None, :], other, remaining > 0, KEY_BITS), x, True)
            precedes = (remaining > 0) & tl.where(
                other_key == key[None, :], other < index[None, :], other_key > key[None, :]
            )
            found, remaining = tl.where(precedes, found + half, found), tl.where(precedes, remaining - half, half - 1)
            steps >>= 1
        rank += tl.sum(found, 0)

    offset = out_start + (group * tl.minimum(run_length * ways, k) + rank) * out_step
    tl.store(merged + offset, index, rank < k)
    if is_final:
        epilogue.store_output(out, offset, bits, rank < k)


@triton.jit
def _get_candidate_index(
    candidate: tl.tensor, row: tl.tensor, groups: IndexList, bits: tl.tensor, length: tl.tensor
) -> tl.tensor:
    index = candidate.to(tl.int64)
    if groups.length > 0:
        slot = candidate >> bits
        group = tl.load(groups.base + row * groups.length + slot, slot < groups.length, length >> bits)
        index = tl.where(slot <= groups.length, (group << bits) + (candidate & ((1 << bits) - 1)), length)
    return index


@triton.jit
def _load_listed_index(index_list: IndexList, row: tl.tensor, entry: tl.tensor, mask: tl.tensor) -> tl.tensor:
    index = entry
    if index_list.length > 0:
        index = tl.load(index_list.base + row * index_list.length + entry, mask)
    return index


@triton.jit
def _load_bits(x: TopkInput, start: tl.tensor, index: tl.tensor, mask: tl.tensor, KEY_BITS: tl.constexpr) -> tl.tensor:
    """Load the elements' raw bits, sign-extended to KEY_BITS."""
    offset = start + index * x.step
    if KEY_BITS == 64:
        bits = tl.load(x.base.to(tl.pointer_type(tl.int64)) + offset, mask)
    elif x.itemsize == 4:
        bits = tl.load(x.base.to(tl.pointer_type(tl.int32)) + offset, mask)
    elif x.itemsize == 2:
        bits = tl.load(x.base.to(tl.pointer_type(tl.int16)) + offset, mask).to(tl.int32)
    else:
        bits = tl.load(x.base.to(tl.pointer_type(tl.int8)) + offset, mask).to(tl.int32)
    return bits


@triton.jit
def _make_sort_key(bits: tl.tensor, x: TopkInput, is_valid: tl.tensor) -> tl.tensor:
    """Return a signed integer with the element's sort order, in the top `8 * x.itemsize` bits."""
    MIN_KEY: tl.constexpr = bits.dtype.get_int_min_value()
    MAX_KEY: tl.constexpr = bits.dtype.get_int_max_value()
    unused_bits = bits.dtype.primitive_bitwidth - 8 * x.itemsize
    key = bits << unused_bits
    if x.max_magnitude_bits > 0:
        magnitude = key & MAX_KEY
        nan = magnitude > x.max_magnitude_bits.to(key.dtype) << unused_bits
        key = tl.where(
            nan, tl.full((), MAX_KEY, key.dtype) >> unused_bits << unused_bits, tl.where(key < 0, -magnitude, magnitude)
        )
    elif x.unsigned:
        key ^= MIN_KEY
    return tl.where(is_valid, key, MIN_KEY)


@triton.jit
def _group_by_row(flat: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Regroup a thread-major tensor as [rows, candidates]. No data moves between threads."""
    return flat.reshape(flat.numel // (ROWS * LANES), ROWS, LANES).permute(1, 0, 2).reshape(ROWS, flat.numel // ROWS)


@triton.jit
def _flatten_by_thread(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tile.reshape(tile.shape[0], tile.shape[1] // LANES, LANES).permute(1, 0, 2).ravel()
