"""The slow path of both kernels: recomputes a tile whose output is not finite.

The main loops compute `acc += P @ V` with unnormalized probabilities. There, a masked key contributes 0 * NaN = NaN if
its V is not finite, and `acc` can overflow although the output fits its dtype. This path has neither fault.

It runs after the main loop and uses small, unpipelined blocks, so it takes no registers or shared memory from that
loop. Gluon has no default layouts, so the index vectors and the matrix multiplication are parameters.
"""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue
from tilewire_kernels.ops.attention import arguments
from tilewire_kernels.ops.attention.arguments import EpilogueArgs, ScoreModArgs, TensorArgs, TileSchedulerArgs
from tilewire_kernels.ops.attention.kernels import block_loads, score_mod, softmax
from tilewire_kernels.ops.attention.kernels.tile_scheduler import Rows, Tile, compute_offset

MAX_BLOCK = tl.constexpr(arguments.MAX_RECOMPUTE_BLOCK)


@triton.jit
def find_rows_to_recompute(acc: tl.tensor, row_scale: tl.tensor, rows: Rows, DTYPE: tl.constexpr) -> tl.tensor:
    """Flag each row where `acc * row_scale` may not be finite in DTYPE. Skip those with a NaN score, which stay NaN."""
    # A row's norm bounds its elements, and costs one instruction for each. The 1-norm would be too loose for float16.
    if DTYPE.is_fp16():
        is_finite = tl.sum(acc * acc, 1) * row_scale * row_scale < 65504.0**2
    else:
        is_finite = tl.sum(tl.abs(acc), 1) * tl.abs(row_scale) < 3e38
    return ~is_finite & (row_scale == row_scale) & rows.in_bounds


@triton.jit
def recompute_tile(
    tensors: TensorArgs,
    scheduler: TileSchedulerArgs,
    score_args: ScoreModArgs,
    epilogue_args: EpilogueArgs,
    tile: Tile,
    rows: Rows,
    kv_head: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK], 0 to BLOCK - 1 in the layout of a block's rows
    offs_d: tl.tensor,  # [BLOCK], the same in the layout of its columns
    FLOAT8_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Compute and store the tile's output and log-sum-exp, BLOCK columns of V at a time."""
    q, k, v = tensors.q, tensors.k, tensors.v
    BLOCK: tl.constexpr = offs_n.shape[0]
    DTYPE: tl.constexpr = q.base.dtype.element_ty
    slopes = score_mod.load_slopes(score_args, rows)
    zeros = (rows.query[:, None] + offs_d[None, :]) * 0.0
    # Dividing V by a power of two that exceeds any row sum keeps `acc` finite. A float16 V cannot overflow it.
    headroom = 1.0 if DTYPE.is_fp16() else 4 * softmax.round_down_to_power_of_two(tile.key_stop - tile.key_start + 1.0)

    for start_v in range(0, tensors.out_rows.head_dim, BLOCK):
        state, acc = softmax.make_state(rows.query * 0.0), zeros
        for start_n in tl.range(tile.key_start // BLOCK * BLOCK, tile.key_stop, BLOCK, num_stages=1, disable_licm=True):
            k_start, v_start = block_loads.get_kv_addresses(k, v, tensors.pages, tile, kv_head, start_n)
            is_valid_key, scores = offs_n < tile.key_stop - start_n, zeros
            for start_d in tl.range(0, q.head_dim, BLOCK, num_stages=1, disable_licm=True):
                q_block = block_loads.load_q(q, tile, rows, start_d + offs_d)
                k_block = block_loads.load_block(k_start, k, offs_n, is_valid_key, start_d + offs_d, FLOAT8_DTYPE)
                scores = DOT(q_block, tl.permute(k_block.to(DTYPE), (1, 0)), scores, PRECISION)
            scores = score_mod.apply_score_mod(scores, score_args, slopes, tile, rows, start_n, offs_d)
            if tensors.mask is not None and tensors.mask.element_bytes != 0:
                offsets, in_bounds = score_mod.compute_mask_offsets(tensors.mask, tile, rows, start_n, offs_d)
                scores = score_mod.apply_mask(scores, score_mod.load_mask(tensors.mask, offsets, in_bounds, DTYPE))
            scores = score_mod.apply_window_mask(scores, scheduler, tile, rows, start_n, offs_d)
            state, probabilities, rescale_factor = softmax.update_state(state, scores, score_args.softmax_scale)

            values = block_loads.load_block(v_start, v, offs_n, is_valid_key, start_v + offs_d, FLOAT8_DTYPE).to(
                tl.float32
            )
            finite_values = tl.where(tl.abs(values) < float("inf"), values * (1 / headroom), 0.0).to(DTYPE)
            acc = DOT(probabilities.to(DTYPE), finite_values, acc * rescale_factor[:, None], PRECISION)
            # Add each infinity to the rows that attend to it. A NaN counts as both, since inf - inf = NaN.
            is_attended = tl.where(scores == -float("inf"), 0.0, 1.0).to(tl.float16)
            for sign in tl.static_range(-1, 2, 2):
                is_infinite = tl.where(sign * values < float("inf"), 0.0, 1.0).to(tl.float16)
                acc += tl.where(DOT(is_attended, is_infinite, zeros, "ieee") > 0, sign * float("inf"), 0.0)

        output = (
            acc * softmax.finalize_rows(state, score_args.softmax_scale, epilogue_args, tile, rows)[:, None] * headroom
        )
        # Rounding can push an average of the largest finite values past them.
        MAX_VALUE: tl.constexpr = (2 - 2.0**-DTYPE.fp_mantissa_width) * 2.0**DTYPE.exponent_bias
        limit = tl.abs(epilogue_args.v_scale) * MAX_VALUE
        output = tl.where(tl.abs(acc) < float("inf"), tl.clamp(output, -limit, limit), output)
        store_tile(tensors, tile, rows, start_v + offs_d, output)


@triton.jit
def store_tile(tensors: TensorArgs, tile: Tile, rows: Rows, offs_d: tl.tensor, output: tl.tensor) -> None:
    """Store columns `offs_d` of the tile's output, or of its split's partial output."""
    strides, head_dim, split_stride = tensors.out_rows
    row_offsets = compute_offset(strides, tile.q_batch, rows.head, rows.query) + tile.split * split_stride
    in_bounds = rows.in_bounds[:, None] & (offs_d < head_dim)[None, :]
    epilogue.store_output(tensors.out, row_offsets[:, None] + offs_d[None, :], output, in_bounds)
