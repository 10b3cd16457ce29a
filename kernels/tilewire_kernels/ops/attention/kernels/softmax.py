"""The online softmax: each row keeps its running maximum, and its sum of exponentials relative to that."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewire_kernels.ops.attention.arguments import EpilogueArgs
from tilewire_kernels.ops.attention.kernels.tile_scheduler import Rows, Tile, compute_offset

LOG2_E = tl.constexpr(1.4426950408889634)
_MIN_SCORE = tl.constexpr(-3e38)


class SoftmaxState(NamedTuple):
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def make_state(zeros: tl.tensor) -> SoftmaxState:
    return SoftmaxState(zeros - float("inf"), zeros)


@triton.jit
def update_state(
    state: SoftmaxState, scores: tl.tensor, softmax_scale: tl.tensor
) -> tuple[SoftmaxState, tl.tensor, tl.tensor]:
    """Add a block of scores. Return the new state, its unnormalized probabilities, and the factor for `acc`."""
    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    safe_row_max = tl.where(row_max == -float("inf"), 0.0, row_max)
    # One FMA scales a score and subtracts the maximum. From 2^24 on, the rounding error of the scaled maximum would
    # dominate the result or overflow. Rounding the scale down to a power of two keeps the product exact.
    log2_scale = softmax_scale * LOG2_E
    row_scales = tl.where(
        tl.abs(safe_row_max * log2_scale) < 2.0**24, log2_scale, round_down_to_power_of_two(log2_scale)
    )
    probabilities = tl.exp2(scores * row_scales[:, None] - (safe_row_max * row_scales)[:, None])
    rescale_factor = tl.exp2((state.row_max - safe_row_max) * row_scales)
    return (
        SoftmaxState(row_max, state.row_sum * rescale_factor + tl.sum(probabilities, 1)),
        probabilities,
        rescale_factor,
    )


@triton.jit
def init_row_max(state: SoftmaxState, scores: tl.tensor) -> SoftmaxState:
    """Set `row_max` for the rows that have not attended to any key yet, and so have nothing to rescale."""
    return SoftmaxState(tl.where(state.row_max == -float("inf"), tl.max(scores, 1), state.row_max), state.row_sum)


@triton.jit
def exp_with_stale_max(state: SoftmaxState, scores: tl.tensor, softmax_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's exponentials relative to the existing `row_max`, and their row sums.

    This is half the work of `update_state`. Any maximum gives the same softmax unless an exponential overflows, which
    `needs_rescale` detects from the sums. A row always overflows if its maximum is too large to scale exactly, or if it
    attends to a key and has no maximum yet.
    """
    log2_scale = softmax_scale * LOG2_E
    scaled_row_max = tl.where(tl.abs(state.row_max * log2_scale) < 2.0**24, state.row_max * log2_scale, -float("inf"))
    scaled_row_max = tl.where(state.row_max == -float("inf"), _MIN_SCORE, scaled_row_max)
    probabilities = tl.exp2(scores * log2_scale - scaled_row_max[:, None])
    return probabilities, tl.sum(probabilities, 1)


@triton.jit
def needs_rescale(block_sums: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Flag the rows that need `update_state`, including those whose sum is NaN."""
    return ~(block_sums < (2.0**15 if DTYPE.is_fp16() else 2.0**30))


@triton.jit
def finalize_rows(
    state: SoftmaxState, softmax_scale: tl.tensor, epilogue_args: EpilogueArgs, tile: Tile, rows: Rows
) -> tl.tensor:
    """Add the attention sink, store the log-sum-exp, and return the factor that normalizes each row of `acc`."""
    row_max = state.row_max * softmax_scale
    row_sum = state.row_sum
    row_scale = tl.where(row_sum == 0, 0.0, epilogue_args.v_scale)
    if (epilogue_args.has_sinks != 0) & (tile.split == 0):
        sink = tl.load(epilogue_args.sinks + rows.head)
        smaller_exp = tl.where(sink == -float("inf"), 0.0, tl.exp(-tl.abs(row_max - sink)))
        row_sum = tl.where(sink > row_max, row_sum * smaller_exp + 1.0, row_sum + smaller_exp)
        row_scale = tl.where(sink > row_max, row_scale * smaller_exp, row_scale)
        row_max = tl.maximum(row_max, sink)
    if epilogue_args.has_lse:
        offsets = (
            compute_offset(epilogue_args.lse_strides, tile.q_batch, rows.head, rows.query)
            + tile.split * epilogue_args.split_rows
        )
        if epilogue_args.split_rows != 0:
            tl.store(epilogue_args.lse + offsets, row_max, rows.in_bounds)
            tl.store(epilogue_args.row_sums + offsets, row_sum, rows.in_bounds)
        else:
            tl.store(epilogue_args.lse + offsets, row_max + tl.log(row_sum), rows.in_bounds)
    return tl.where(row_sum == 0, 0.0, row_scale / row_sum)


@triton.jit
def round_down_to_power_of_two(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
