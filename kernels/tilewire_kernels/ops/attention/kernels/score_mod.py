"""Converts q · k to scores: the softcap, ALiBi, the `mask` input and the window."""

import triton
import triton.language as tl

from tilewire_kernels.ops.attention import arguments
from tilewire_kernels.ops.attention.arguments import MaskArgs, ScoreModArgs, TileSchedulerArgs
from tilewire_kernels.ops.attention.kernels.tile_scheduler import Rows, Tile, compute_offset

MASK_VECTOR = tl.constexpr(arguments.MASK_VECTOR)


@triton.jit
def load_slopes(score_args: ScoreModArgs, rows: Rows) -> tl.tensor:
    slopes = rows.head * 0.0
    if score_args.has_alibi:
        slopes = tl.load(score_args.slopes + rows.head) / score_args.softmax_scale
    return slopes


@triton.jit
def apply_score_mod(
    scores: tl.tensor,
    score_args: ScoreModArgs,
    slopes: tl.tensor,
    tile: Tile,
    rows: Rows,
    start_n: tl.tensor,
    offs_n: tl.tensor,
) -> tl.tensor:
    """Apply the softcap and ALiBi to the block whose keys are `start_n + offs_n`."""
    if score_args.has_softcap:
        scores = _compute_tanh(scores * score_args.softcap_scale, score_args.approximate_tanh)
    if score_args.has_multiplier:
        scores *= score_args.multiplier
    if score_args.has_alibi:
        constant_part, thread_part = _split_columns(offs_n)
        distance = ((start_n - tile.q_offset - rows.query)[:, None] + thread_part).to(tl.float32) + constant_part.to(
            tl.float32
        )
        scores -= slopes[:, None] * tl.abs(distance)
    return scores


@triton.jit
def compute_mask_offsets(
    mask: MaskArgs, tile: Tile, rows: Rows, start_n: tl.tensor, offs_n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of a block's elements in the mask, and which of them are in bounds."""
    # `start_n` is already a multiple of MASK_VECTOR. The division proves that to the compiler.
    key_indices = start_n * mask.key_stride // MASK_VECTOR * MASK_VECTOR + offs_n
    offsets = compute_offset(mask.strides, tile.sequence, rows.head, rows.query)[:, None] + key_indices[None, :]
    return offsets, rows.in_bounds[:, None] & ((key_indices >= 0) & (key_indices < mask.row_length))[None, :]


@triton.jit
def load_mask(mask: MaskArgs, offsets: tl.tensor, in_bounds: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load a mask of any dtype as an additive float32 bias."""
    bias = tl.where(in_bounds, 0.0, 0.0)  # Zeros in the layout of `in_bounds`, which Gluon cannot infer.
    if mask.element_bytes == 1:
        bias = tl.where(tl.load(mask.base + offsets, in_bounds) != 0, 0.0, -float("inf"))
    elif mask.element_bytes == 2:
        bias = tl.load(
            mask.base.to(tl.pointer_type(tl.bfloat16 if DTYPE.is_bf16() else tl.float16)) + offsets, in_bounds
        ).to(tl.float32)
    elif mask.element_bytes == 4:
        bias = tl.load(mask.base.to(tl.pointer_type(tl.float32)) + offsets, in_bounds)
    return bias


@triton.jit
def apply_mask(scores: tl.tensor, mask_block: tl.tensor) -> tl.tensor:
    """A masked key stays masked even if its score is NaN."""
    if mask_block.dtype.is_int():
        scores = tl.where(mask_block != 0, scores, -float("inf"))
    else:
        scores = tl.where(mask_block == -float("inf"), -float("inf"), scores + mask_block.to(tl.float32))
    return scores


@triton.jit
def apply_window_mask(
    scores: tl.tensor, scheduler: TileSchedulerArgs, tile: Tile, rows: Rows, start_n: tl.tensor, offs_n: tl.tensor
) -> tl.tensor:
    """Set the scores outside each row's window to -inf. Only the blocks at the edges of a tile's range have any."""
    constant_part, thread_part = _split_columns(offs_n)
    if start_n < tile.unmasked_start:
        start = tl.maximum(tile.q_offset + rows.query - scheduler.window_left, tile.key_start) - start_n
        scores = tl.where(constant_part >= start[:, None] - thread_part, scores, -float("inf"))
    if start_n + offs_n.shape[0] > tile.unmasked_stop:
        stop = tl.minimum(tile.q_offset + rows.query + scheduler.window_right + 1, tile.key_stop) - start_n
        scores = tl.where(constant_part < stop[:, None] - thread_part, scores, -float("inf"))
    return scores


@triton.jit
def _split_columns(offs_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split `offs_n` into two terms. On NVIDIA, one is constant and the other is per thread, which saves registers."""
    return (offs_n & ~6)[None, :], (offs_n & 6)[None, :]


@triton.jit
def _compute_tanh(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    if APPROXIMATE:
        # tanh.approx is accurate to 11 bits, the precision of a float16 score.
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the exponential form suffers cancellation, so use the Taylor series.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        y = tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))
    return y
