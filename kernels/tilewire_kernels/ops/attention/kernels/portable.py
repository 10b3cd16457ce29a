"""The portable attention kernel: each program iterates over the key blocks of one tile of query rows.

Prefill and decode use this kernel with different tile sizes. The query heads that share a KV head are interleaved in a
tile's rows. If there are too few tiles to fill the GPU, the keys are split among programs and merged afterwards.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewire_kernels.ops.attention.arguments import EpilogueArgs, ScoreModArgs, TensorArgs, TileSchedulerArgs
from tilewire_kernels.ops.attention.kernels import block_loads, recompute, score_mod, softmax, tile_scheduler


@triton.jit
def attend_portable(
    k_desc: tl.tensor_descriptor,  # [B, Hk, Lk, head_dim], or None without USE_TMA
    v_desc: tl.tensor_descriptor,  # [B, Hk, Lk, v_head_dim], or None without USE_TMA
    tensors: TensorArgs,
    scheduler: TileSchedulerArgs,
    score_args: ScoreModArgs,
    epilogue_args: EpilogueArgs,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    USE_TMA: tl.constexpr,
    FLOAT8_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """V has HEAD_DIM columns. Q and K have TAIL_DIM more, because block dimensions must be powers of two."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    tile_count = tile_scheduler.get_tile_count(scheduler)
    if tl.program_id(0) >= tile_count * scheduler.batch_head_count:
        return
    tile = tile_scheduler.locate_tile(scheduler, tl.program_id(0), tile_count, tl.program_id(1), BLOCK_M, BLOCK_N)
    rows = tile_scheduler.get_rows(tile, scheduler, tl.arange(0, BLOCK_M))
    state = softmax.make_state(tl.zeros([BLOCK_M], tl.float32))
    if (tile.key_stop == 0) & (tile.split > 0):
        softmax.finalize_rows(state, score_args.softmax_scale, epilogue_args, tile, rows)
        return

    q, k, v = tensors.q, tensors.k, tensors.v
    offs_d, offs_n = tl.arange(0, HEAD_DIM), tl.arange(0, BLOCK_N)
    q_block = block_loads.load_q(q, tile, rows, offs_d)
    DTYPE: tl.constexpr = q_block.dtype
    SCALE_Q: tl.constexpr = FLOAT8_DTYPE != "" and DTYPE.is_bf16()
    if SCALE_Q:
        q_block, q_scale = block_loads.scale_to_float16(q_block)
    if TAIL_DIM:
        offs_tail = HEAD_DIM + tl.arange(0, TAIL_DIM)
        q_tail = block_loads.load_q(q, tile, rows, offs_tail)
    slopes = score_mod.load_slopes(score_args, rows)
    # A float8 V is loaded as its even and its odd columns, each with its own accumulator.
    acc = tl.zeros([BLOCK_M, HEAD_DIM // 2 if FLOAT8_DTYPE != "" else HEAD_DIM], tl.float32)
    acc_odd = acc

    for start_n in range(tile_scheduler.get_first_key(tile, BLOCK_N, USE_TMA), tile.key_stop, BLOCK_N):
        valid_key_count = tile.key_stop - start_n
        if tensors.mask is not None:
            # Loading the mask after the dot would make the compiler compute a second softmax in the mask's layout.
            offsets, in_bounds = score_mod.compute_mask_offsets(tensors.mask, tile, rows, start_n, offs_n)
            bias = score_mod.load_mask(tensors.mask, offsets, in_bounds, DTYPE)
        if USE_TMA:
            k_block = block_loads.load_block_tma(k_desc, tile, start_n)
        else:
            k_start, v_start = block_loads.get_kv_addresses(k, v, tensors.pages, tile, tile.head, start_n)
            k_block = block_loads.load_block(k_start, k, offs_n, offs_n < valid_key_count, offs_d, FLOAT8_DTYPE)
        scores = tl.dot(q_block, k_block.T, input_precision=PRECISION)
        if TAIL_DIM:
            k_tail = block_loads.load_block(k_start, k, offs_n, offs_n < valid_key_count, offs_tail, FLOAT8_DTYPE)
            scores = tl.dot(q_tail, k_tail.T, scores, input_precision=PRECISION)
        if SCALE_Q:
            scores *= q_scale[:, None]

        scores = score_mod.apply_score_mod(scores, score_args, slopes, tile, rows, start_n, offs_n)
        if tensors.mask is not None and tensors.mask.element_bytes != 0:
            scores = score_mod.apply_mask(scores, bias)
        scores = score_mod.apply_window_mask(scores, scheduler, tile, rows, start_n, offs_n)
        state, probabilities, rescale_factor = softmax.update_state(state, scores, score_args.softmax_scale)

        if USE_TMA:
            v_block = block_loads.load_block_tma(v_desc, tile, start_n)
        elif FLOAT8_DTYPE != "":
            v_block, v_odd = block_loads.load_column_pairs(v_start, v, valid_key_count, BLOCK_N, HEAD_DIM, FLOAT8_DTYPE)
            acc_odd = tl.dot(probabilities.to(v_odd.dtype), v_odd, acc_odd * rescale_factor[:, None])
        else:
            v_block = block_loads.load_block(v_start, v, offs_n, offs_n < valid_key_count, offs_d, FLOAT8_DTYPE)
        acc = tl.dot(probabilities.to(v_block.dtype), v_block, acc * rescale_factor[:, None], input_precision=PRECISION)

    if FLOAT8_DTYPE != "":
        acc = tl.interleave(acc, acc_odd)
    row_scale = softmax.finalize_rows(state, score_args.softmax_scale, epilogue_args, tile, rows)
    needs_recompute = recompute.find_rows_to_recompute(acc, row_scale, rows, DTYPE)
    recompute.store_tile(tensors, tile, rows, offs_d, acc * row_scale[:, None])
    if tl.max(needs_recompute.to(tl.int32)) != 0:
        tl.debug_barrier()  # Other threads' stores above must not overwrite the recomputed output.
        # Small blocks keep the register count at that of the main loop. With under 64 rows, Triton emits no WGMMA,
        # whose spills would make ptxas serialize those of the main loop as well.
        offs_m, offs_block = tl.arange(0, min(BLOCK_M, 32)), tl.arange(0, min(HEAD_DIM // 2, recompute.MAX_BLOCK))
        for start_m in range(0, tile.row_stop - tile.row_start, offs_m.shape[0]):
            block_rows = tile_scheduler.get_rows(tile, scheduler, start_m + offs_m)
            recompute.recompute_tile(
                tensors,
                scheduler,
                score_args,
                epilogue_args,
                tile,
                block_rows,
                tile.head,
                offs_block,
                offs_block,
                FLOAT8_DTYPE,
                PRECISION,
                tl.dot,
            )
