"""Warp-specialized prefill for Hopper, in Gluon. It shares the portable kernel's tiles, scores and softmax.

One persistent program runs on each SM. Three producer warps load Q, K and V into ring buffers in shared memory, and
each consumer warpgroup owns 64 rows of a tile. In each step a warpgroup issues two WGMMAs, Q @ K.T for this block and
P @ V for the previous one, and computes the softmax while they run. The pipeline continues from one tile into the next,
so the tensor cores never wait for a tile to be stored.

Key blocks are processed from last to first. The nearest keys then set `row_max`, which later blocks rarely exceed by
much, so most steps neither compute a maximum nor rescale `acc`. That halves the work between WGMMAs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.attention.arguments import EpilogueArgs, MaskArgs, ScoreModArgs, TensorArgs, TileSchedulerArgs
from tilewire_kernels.ops.attention.kernels import (
    producer,
    recompute,
    ring_buffer,
    score_mod,
    softmax,
    tile_scheduler,
    warpgroup,
)
from tilewire_kernels.ops.attention.kernels.ring_buffer import RingBuffer
from tilewire_kernels.ops.attention.kernels.softmax import SoftmaxState
from tilewire_kernels.ops.attention.kernels.tile_scheduler import Rows, Tile
from tilewire_kernels.ops.attention.kernels.warpgroup import WARPGROUP_ROWS
from tilewire_kernels.planning.arguments import FastDivmod

_SCALAR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class ConsumerArgs(NamedTuple):
    """The arguments of a consumer warpgroup. The last must be a constexpr, or Triton drops those of nested tuples."""

    q_ring: RingBuffer  # Each tile uses one slot per warpgroup.
    k_ring: RingBuffer
    v_ring: RingBuffer  # Step n reads K of block n and V of block n - 1, and releases both at once.
    tile_infos: gl.shared_memory_descriptor
    order_barriers: gl.shared_memory_descriptor
    out_buffers: gl.shared_memory_descriptor
    recompute_flags: gl.shared_memory_descriptor  # Per warpgroup, bit `iteration % 32` marks a tile to recompute.
    mask: MaskArgs
    out_desc: tma.tensor_descriptor
    scheduler: TileSchedulerArgs
    score_args: ScoreModArgs
    epilogue_args: EpilogueArgs
    ALIGN: gl.constexpr
    NUM_WARPGROUPS: gl.constexpr
    PING_PONG: gl.constexpr
    PIN_SOFTMAX: gl.constexpr
    UNMASKED_LOOP: gl.constexpr


@gluon.jit
def attend_hopper(
    q_desc: tma.tensor_descriptor,  # [B, Hq, Lq, head_dim]
    k_desc: tma.tensor_descriptor,  # [B, Hk, Lk, head_dim]
    v_desc: tma.tensor_descriptor,  # [B, Hk, Lk, v_head_dim]
    out_desc: tma.tensor_descriptor,  # [B, Hq, Lq + 1, WARPGROUP_ROWS, v_head_dim], overlapping windows of rows
    tensors: TensorArgs,
    scheduler: TileSchedulerArgs,
    score_args: ScoreModArgs,
    epilogue_args: EpilogueArgs,
    group_size: FastDivmod,  # Hq / Hk
    NUM_WARPGROUPS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    Q_STAGES: gl.constexpr,
    KV_STAGES: gl.constexpr,
    PING_PONG: gl.constexpr,
    PIN_SOFTMAX: gl.constexpr,
    UNMASKED_LOOP: gl.constexpr,
) -> None:
    q_ring = ring_buffer.allocate_ring(q_desc, NUM_WARPGROUPS * Q_STAGES, 1)
    k_ring = ring_buffer.allocate_ring(k_desc, KV_STAGES, NUM_WARPGROUPS)
    v_ring = ring_buffer.allocate_paired_ring(k_ring, v_desc)
    tile_infos, order_barriers = producer.allocate_tile_infos(), ring_buffer.allocate_barriers(NUM_WARPGROUPS, 1)
    out_buffers = gl.allocate_shared_memory(
        out_desc.dtype, [NUM_WARPGROUPS, 1, 1, 1, WARPGROUP_ROWS, out_desc.block_shape[4]], out_desc.layout
    )
    recompute_flags = gl.allocate_shared_memory(gl.int32, [NUM_WARPGROUPS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ALIGN: gl.constexpr = 1 if tensors.mask is None else score_mod.MASK_VECTOR
    gl.static_assert(tensors.mask is None or not UNMASKED_LOOP)
    gdc_wait()
    _specialize_warps(
        ConsumerArgs(
            q_ring,
            k_ring,
            v_ring,
            tile_infos,
            order_barriers,
            out_buffers,
            recompute_flags,
            tensors.mask,
            out_desc,
            scheduler,
            score_args,
            epilogue_args,
            ALIGN,
            NUM_WARPGROUPS,
            PING_PONG,
            PIN_SOFTMAX,
            UNMASKED_LOOP,
        ),
        (q_ring, tile_infos, q_desc, scheduler, NUM_WARPGROUPS, gl.constexpr(k_desc.block_shape[2])),
        (k_ring, k_desc, scheduler, group_size, NUM_WARPGROUPS, gl.constexpr(0), ALIGN),
        (v_ring, v_desc, scheduler, group_size, NUM_WARPGROUPS, gl.constexpr(1), ALIGN),
        CONSUMER_REGISTERS,
    )

    # Only the first warpgroup runs past this point, after all other warps have finished.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    offs_m, offs_n = (
        gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, recompute.MAX_BLOCK, gl.SliceLayout(0, LAYOUT)),
    )
    for warpgroup_index in range(NUM_WARPGROUPS):
        flags = gl.sum(recompute_flags.index(warpgroup_index).load(_SCALAR_LAYOUT), 0)
        if flags != 0:
            for iteration in range(producer.count_iterations(scheduler)):
                if flags >> iteration % 32 & 1:
                    tile = producer.locate_tile(scheduler, iteration, NUM_WARPGROUPS, recompute.MAX_BLOCK)
                    rows, kv_head = (
                        tile_scheduler.get_rows(tile, scheduler, warpgroup_index * WARPGROUP_ROWS + offs_m),
                        tiles.fast_divmod(tile.head, group_size)[0],
                    )
                    recompute.recompute_tile(
                        tensors,
                        scheduler,
                        score_args,
                        epilogue_args,
                        tile,
                        rows,
                        kv_head,
                        offs_m,
                        offs_n,
                        "",
                        "ieee",
                        warpgroup.multiply_sync,
                    )


@gluon.jit
def _specialize_warps(
    args: ConsumerArgs, q_args: gl.tuple, k_args: gl.tuple, v_args: gl.tuple, CONSUMER_REGISTERS: gl.constexpr
) -> None:
    """Start the consumers with CONSUMER_REGISTERS per thread, and the producers with the remaining registers."""
    PRODUCER_REGISTERS: gl.constexpr = (
        512 // (args.NUM_WARPGROUPS + 1) // 8 * 8 * (args.NUM_WARPGROUPS + 1) - args.NUM_WARPGROUPS * CONSUMER_REGISTERS
    )
    if args.NUM_WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (_run_consumer, (args, gl.constexpr(0))),
                (_run_consumer, (args, gl.constexpr(1))),
                (producer.produce_q_blocks, q_args),
                (producer.produce_kv_blocks, k_args),
                (producer.produce_kv_blocks, v_args),
            ],
            [4, 1, 1, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_run_consumer, (args, gl.constexpr(0))),
                (_run_consumer, (args, gl.constexpr(1))),
                (_run_consumer, (args, gl.constexpr(2))),
                (producer.produce_q_blocks, q_args),
                (producer.produce_kv_blocks, k_args),
                (producer.produce_kv_blocks, v_args),
            ],
            [4, 4, 1, 1, 1],
            [CONSUMER_REGISTERS, CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )


@gluon.jit
def _run_consumer(args: ConsumerArgs, WARPGROUP: gl.constexpr) -> None:
    BLOCK_N: gl.constexpr = args.k_ring.slots.shape[3]
    HEAD_DIM: gl.constexpr = args.v_ring.slots.shape[4]
    SCORES_LAYOUT: gl.constexpr = warpgroup.make_accumulator_layout(BLOCK_N)
    ACC_LAYOUT: gl.constexpr = warpgroup.make_accumulator_layout(HEAD_DIM)
    DTYPE: gl.constexpr = args.k_ring.slots.dtype
    softmax_scale = args.score_args.softmax_scale
    initial_state = softmax.make_state(gl.zeros([WARPGROUP_ROWS], gl.float32, gl.SliceLayout(1, SCORES_LAYOUT)))
    acc = gl.zeros([WARPGROUP_ROWS, HEAD_DIM], gl.float32, ACC_LAYOUT)
    probabilities = warpgroup.pack_operand(gl.zeros([WARPGROUP_ROWS, BLOCK_N], gl.float32, SCORES_LAYOUT), DTYPE)
    state, step, use_acc = initial_state, 0, False
    args.recompute_flags.index(WARPGROUP).store(gl.zeros([1], gl.int32, _SCALAR_LAYOUT))

    iteration_count = producer.count_iterations(args.scheduler)
    for iteration in range(iteration_count):
        q_index = iteration * args.NUM_WARPGROUPS + WARPGROUP
        ring_buffer.wait_for_block(args.q_ring, q_index)
        tile = producer.load_tile_info(args.tile_infos, iteration)
        rows = _get_rows(tile, SCORES_LAYOUT, WARPGROUP)
        slopes = score_mod.load_slopes(args.score_args, rows)
        previous_state, state = state, initial_state
        top, bottom = producer.get_key_range(tile, args.ALIGN)
        # From the block that holds this key on, each row has attended to a key, and no right edge of a window remains.
        nearest_key = gl.minimum(
            tile.q_offset + tile.row_start + WARPGROUP * WARPGROUP_ROWS + args.scheduler.window_right, tile.key_stop - 1
        )

        stop_n = top
        while stop_n > bottom:
            mask_block = _load_mask(args, tile, stop_n - BLOCK_N, WARPGROUP)
            scores, pending_acc = _issue_wgmmas(args, step, q_index, probabilities, acc, use_acc, WARPGROUP)
            scores = _modify_scores(scores, args, slopes, mask_block, tile, rows, stop_n - BLOCK_N)
            if args.mask is not None or stop_n > nearest_key:
                state = softmax.init_row_max(state, scores)
            scores, block_sums = softmax.exp_with_stale_max(state, scores, softmax_scale)
            acc, use_acc = _wait_for_acc(args, step, pending_acc), stop_n < top
            if (stop_n == top) & (iteration > 0):
                _store_output(acc, previous_state, args, iteration - 1, WARPGROUP)
            must_rescale = warpgroup.vote_any_row(softmax.needs_rescale(block_sums, DTYPE), WARPGROUP)

            # The same step for blocks that need no masking. Branches would add 10% to its time.
            if args.UNMASKED_LOOP:
                unmasked_limit = gl.where(
                    stop_n - BLOCK_N <= nearest_key, tile.unmasked_start + 2 * BLOCK_N, stop_n + 1
                )
                is_unmasked = (stop_n >= unmasked_limit) & ~must_rescale
                # Packing at the top of the loop would be scheduled under the first WGMMA, and keep its registers live
                # too long.
                if is_unmasked:
                    probabilities = warpgroup.pack_operand(scores, DTYPE, "on entry")
                while is_unmasked:
                    ring_buffer.release_block(args.k_ring, step)
                    state, step, stop_n = (
                        SoftmaxState(state.row_max, state.row_sum + block_sums),
                        step + 1,
                        stop_n - BLOCK_N,
                    )
                    scores, pending_acc = _issue_wgmmas(args, step, q_index, probabilities, acc, use_acc, WARPGROUP)
                    scores = score_mod.apply_score_mod(
                        scores, args.score_args, slopes, tile, rows, stop_n - BLOCK_N, _get_columns(scores)
                    )
                    scores, block_sums = softmax.exp_with_stale_max(state, scores, softmax_scale)
                    acc, use_acc = _wait_for_acc(args, step, pending_acc), True
                    must_rescale = warpgroup.vote_any_row(softmax.needs_rescale(block_sums, DTYPE), WARPGROUP)
                    is_unmasked = (stop_n >= unmasked_limit) & ~must_rescale
                    if is_unmasked:
                        probabilities = warpgroup.pack_operand(scores, DTYPE)

            if must_rescale:
                # The probabilities have overwritten the scores, so compute those again.
                k_block = ring_buffer.get_block(args.k_ring, step).permute((1, 0))
                scores = warpgroup_mma(ring_buffer.get_block(args.q_ring, q_index), k_block, scores, use_acc=False)
                start_n = ring_buffer.make_opaque(stop_n) - BLOCK_N
                scores = _modify_scores(
                    scores, args, slopes, _load_mask(args, tile, start_n, WARPGROUP), tile, rows, start_n
                )
                state, scores, rescale_factor = softmax.update_state(state, scores, softmax_scale)
                acc *= warpgroup.convert_row_layout(rescale_factor, acc)[:, None]
            else:
                state = SoftmaxState(state.row_max, state.row_sum + block_sums)
            ring_buffer.release_block(args.k_ring, step)
            probabilities, step, stop_n = warpgroup.pack_operand(scores, DTYPE), step + 1, stop_n - BLOCK_N
        ring_buffer.release_block(args.q_ring, q_index)

    if iteration_count > 0:
        v_block = ring_buffer.wait_for_block(args.v_ring, step)
        acc = warpgroup_mma(warpgroup.unpack_operand(probabilities, DTYPE, ACC_LAYOUT), v_block, acc, use_acc=use_acc)
        _store_output(acc, state, args, iteration_count - 1, WARPGROUP)
        tma.store_wait(0)


@gluon.jit
def _get_rows(tile: Tile, LAYOUT: gl.constexpr, WARPGROUP: gl.constexpr) -> Rows:
    query = tile.row_start + WARPGROUP * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    return Rows(query, tile.head + gl.zeros_like(query), query < tile.row_stop)


@gluon.jit
def _get_columns(scores: gl.tensor) -> gl.tensor:
    return gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))


@gluon.jit
def _issue_wgmmas(
    args: ConsumerArgs,
    step: gl.tensor,
    q_index: gl.tensor,
    probabilities: gl.tensor,
    acc: gl.tensor,
    use_acc: gl.tensor,
    WARPGROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Issue a step's two WGMMAs. Return the completed scores, and the pending result of P @ V."""
    BLOCK_N: gl.constexpr = args.k_ring.slots.shape[3]
    DTYPE: gl.constexpr = args.k_ring.slots.dtype
    k_block = ring_buffer.wait_for_block(args.k_ring, step).permute((1, 0))
    if args.PING_PONG:
        # Ping-pong scheduling: one warpgroup's WGMMAs run while the others compute their softmax.
        mbarrier.wait(args.order_barriers.index(WARPGROUP), (step & 1) ^ (WARPGROUP == 0))
    scores = gl.zeros([WARPGROUP_ROWS, BLOCK_N], gl.float32, warpgroup.make_accumulator_layout(BLOCK_N))
    scores = warpgroup_mma(ring_buffer.get_block(args.q_ring, q_index), k_block, scores, use_acc=False, is_async=True)
    LAYOUT: gl.constexpr = acc.type.layout
    probabilities = warpgroup.unpack_operand(probabilities, DTYPE, LAYOUT)
    pending_acc = warpgroup_mma(
        probabilities, ring_buffer.wait_for_block(args.v_ring, step), acc, use_acc=use_acc, is_async=True
    )
    if args.PING_PONG:
        mbarrier.arrive(args.order_barriers.index((WARPGROUP + 1) % args.NUM_WARPGROUPS))
    return warpgroup_mma_wait(1, deps=[scores]), pending_acc


@gluon.jit
def _wait_for_acc(args: ConsumerArgs, step: gl.tensor, pending_acc: gl.tensor) -> gl.tensor:
    if args.PIN_SOFTMAX:
        # This wait returns at once, but without it ptxas moves the WGMMA wait ahead of the softmax.
        ring_buffer.wait_for_block(args.v_ring, step)
    return warpgroup_mma_wait(0, deps=[pending_acc])


@gluon.jit
def _load_mask(args: ConsumerArgs, tile: Tile, start_n: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tensor:
    mask_block = 0
    if args.mask is not None:
        BLOCK_N: gl.constexpr = args.k_ring.slots.shape[3]
        LOAD_LAYOUT: gl.constexpr = warpgroup.make_vector_load_layout(BLOCK_N, args.mask.element_bytes)
        offs_n = gl.arange(0, BLOCK_N, gl.SliceLayout(0, LOAD_LAYOUT))
        offsets, in_bounds = score_mod.compute_mask_offsets(
            args.mask, tile, _get_rows(tile, LOAD_LAYOUT, WARPGROUP), start_n, offs_n
        )
        mask_block = gl.load(args.mask.base + offsets, in_bounds, 0)
    return mask_block


@gluon.jit
def _modify_scores(
    scores: gl.tensor,
    args: ConsumerArgs,
    slopes: gl.tensor,
    mask_block: gl.tensor,
    tile: Tile,
    rows: Rows,
    start_n: gl.tensor,
) -> gl.tensor:
    offs_n = _get_columns(scores)
    scores = score_mod.apply_score_mod(scores, args.score_args, slopes, tile, rows, start_n, offs_n)
    if args.mask is not None:
        scores = score_mod.apply_mask(scores, gl.convert_layout(mask_block, scores.type.layout))
    return score_mod.apply_window_mask(scores, args.scheduler, tile, rows, start_n, offs_n)


@gluon.jit
def _store_output(
    acc: gl.tensor, state: SoftmaxState, args: ConsumerArgs, iteration: gl.tensor, WARPGROUP: gl.constexpr
) -> None:
    SCORES_LAYOUT: gl.constexpr = state.row_sum.type.layout.parent
    tile = producer.load_tile_info(args.tile_infos, iteration)
    rows = _get_rows(tile, acc.type.layout, WARPGROUP)
    row_scale = softmax.finalize_rows(
        state, args.score_args.softmax_scale, args.epilogue_args, tile, _get_rows(tile, SCORES_LAYOUT, WARPGROUP)
    )
    row_scale = warpgroup.convert_row_layout(row_scale, acc)
    batch, row = producer.get_first_row(tile, args.out_desc)
    row_count = gl.minimum(tile.row_stop - tile.row_start - WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS)
    if warpgroup.vote_any_row(recompute.find_rows_to_recompute(acc, row_scale, rows, args.out_desc.dtype), WARPGROUP):
        # Skip the asynchronous store, which could otherwise complete after that of the recomputed tile.
        flags = args.recompute_flags.index(WARPGROUP)
        flags.store(flags.load(_SCALAR_LAYOUT) | 1 << iteration % 32)
    elif row_count > 0:
        coordinates = batch, tile.head, row + WARPGROUP * WARPGROUP_ROWS + row_count, WARPGROUP_ROWS - row_count
        warpgroup.store_block(
            args.out_desc,
            coordinates,
            args.out_buffers.index(WARPGROUP),
            (acc * row_scale[:, None]).to(args.out_desc.dtype),
        )
