"""Averages the shards' outputs, each weighted by its share of the row's sum of exponentials."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.device.casts import decode_values
from tilewire_kernels.planning.arguments import OutputArgs

_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def merge_shards(
    parts: tl.tensor,  # [shard_count, row_count, head_dim]
    shard_stride: tl.tensor,
    row_stride: tl.tensor,
    lse: tl.tensor,  # [shard_count, row_count]
    row_sums: tl.tensor,  # [shard_count, row_count]
    has_row_sums: tl.tensor,
    out: OutputArgs,  # [row_count, head_dim]
    out_lse: tl.tensor,  # [row_count]
    shard_count: tl.tensor,
    row_count: tl.tensor,
    head_dim: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_SHARDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A shard's sum of exponentials is exp(lse), times its element of `row_sums` if `has_row_sums` is set."""
    row = tiles.get_tile_indices(tl.program_id(0), BLOCK_M).to(tl.int64)
    column = tiles.get_tile_indices(tl.program_id(1), BLOCK_D)
    in_bounds = (row < row_count)[:, None] & (column < head_dim)[None, :]
    row_max = tl.full([BLOCK_M], -float("inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if USE_PDL:
        gdc_wait()
    for start in range(0, shard_count, BLOCK_SHARDS):
        shard = (start + tl.arange(0, BLOCK_SHARDS))[:, None]
        is_valid_shard = (shard < shard_count) & (row < row_count)[None, :]
        offsets = (shard * shard_stride + row[None, :] * row_stride)[:, :, None] + column[None, None, :]
        values = decode_values(tl.load(parts + offsets, is_valid_shard[:, :, None] & in_bounds[None, :, :]), DTYPE)
        shard_lse = tl.load(lse + shard * row_count + row[None, :], is_valid_shard, -float("inf"))
        # FlashAttention-2 marks an empty shard with +inf. Among attention's own splits, +inf is a score.
        shard_lse = tl.where((shard_lse == float("inf")) & (has_row_sums == 0), -float("inf"), shard_lse)
        shard_sums = tl.load(row_sums + shard * row_count + row[None, :], is_valid_shard & (has_row_sums != 0), 1.0)

        previous_max, row_max = row_max, tl.maximum(row_max, tl.max(shard_lse, 0))
        safe_row_max = tl.where(row_max == -float("inf"), 0.0, row_max)
        weights = tl.exp(shard_lse - safe_row_max[None, :]) * shard_sums
        previous_sum = row_sum * tl.exp(previous_max - safe_row_max)
        row_sum = previous_sum + tl.sum(weights, 0)
        # `acc` holds half of the weighted average so far, which cannot overflow as the weighted sum could.
        inverse = tl.where(row_sum == 0, 0.0, 1 / row_sum)
        normalized_weights = weights * (0.5 * inverse)[None, :]
        # An empty shard contributes nothing, even if its part is NaN.
        weighted = tl.where((shard_lse == -float("inf"))[:, :, None], 0.0, normalized_weights[:, :, None] * values)
        acc = acc * (previous_sum * inverse)[:, None] + tl.sum(weighted, 0)
    # Rounding can push an average of the largest finite values past them.
    result = tl.where(tl.abs(acc) < float("inf"), tl.clamp(2 * acc, -_FLOAT32_MAX, _FLOAT32_MAX), acc)
    epilogue.store_output(out, row[:, None] * head_dim + column[None, :], result, in_bounds)
    log_row_sum = tl.where(row_max == float("inf"), 0.0, tl.log(row_sum))
    tl.store(out_lse + row, row_max + log_row_sum, (row < row_count) & (tl.program_id(1) == 0))
