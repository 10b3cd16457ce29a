"""The Hopper kernel's producer warps. Each fills one ring buffer, so a full buffer never blocks another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.attention.arguments import TileSchedulerArgs
from tilewire_kernels.ops.attention.kernels import ring_buffer, tile_scheduler
from tilewire_kernels.ops.attention.kernels.ring_buffer import RingBuffer
from tilewire_kernels.ops.attention.kernels.tile_scheduler import Tile
from tilewire_kernels.ops.attention.kernels.warpgroup import WARPGROUP_ROWS
from tilewire_kernels.planning.arguments import FastDivmod

# The producer is at most three tiles ahead of a consumer, which also reads the previous tile.
_TILE_INFO_SLOTS = gl.constexpr(8)
_TILE_INFO_WORDS = gl.constexpr(16)
_TILE_FIELDS = gl.constexpr(len(Tile._fields))


@gluon.jit
def count_iterations(scheduler: TileSchedulerArgs) -> gl.tensor:
    """Return the number of tiles that this program processes."""
    work_count = tile_scheduler.get_tile_count(scheduler) * scheduler.batch_head_count
    full_iterations = work_count // gl.num_programs(0)
    return full_iterations + (_get_work_index(full_iterations) < work_count).to(gl.int32)


@gluon.jit
def _get_work_index(iteration: gl.tensor) -> gl.tensor:
    """Return this program's work item for `iteration`.

    Odd iterations reverse the order (zigzag scheduling) to balance tiles of monotonic cost, as under a causal mask.
    """
    program_index = gl.where(iteration % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return iteration * gl.num_programs(0) + program_index


@gluon.jit
def locate_tile(
    scheduler: TileSchedulerArgs, iteration: gl.tensor, NUM_WARPGROUPS: gl.constexpr, BLOCK_N: gl.constexpr
) -> Tile:
    return tile_scheduler.locate_tile(  # type: ignore[no-any-return]
        scheduler,
        _get_work_index(iteration),
        tile_scheduler.get_tile_count(scheduler),
        0,
        NUM_WARPGROUPS * WARPGROUP_ROWS,
        BLOCK_N,
    )


@gluon.jit
def get_first_row(tile: Tile, desc: tma.tensor_descriptor) -> tuple[gl.tensor, gl.tensor]:
    """Return a tile's batch and row coordinates in the `desc` of q or `out`. A packed tensor has one batch."""
    batch = gl.minimum(tile.q_batch, desc.shape[0] - 1)
    return batch, tile.q_batch - batch + tile.row_start


@gluon.jit
def get_key_range(tile: Tile, ALIGN: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return (top, bottom): key blocks descend from `top` until one contains `bottom`.

    As in `get_first_key`, they end at `key_stop`, unless a mask needs them aligned. A tile without keys still takes one
    step, over the zeros before key 0.
    """
    return gl.cdiv(tile.key_stop, ALIGN) * ALIGN, gl.minimum(tile.key_start, tile.key_stop - 1)


@gluon.jit
def produce_q_blocks(
    q_ring: RingBuffer,
    tile_infos: gl.shared_memory_descriptor,
    q_desc: tma.tensor_descriptor,
    scheduler: TileSchedulerArgs,
    NUM_WARPGROUPS: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    for iteration in range(count_iterations(scheduler)):
        tile = locate_tile(scheduler, iteration, NUM_WARPGROUPS, BLOCK_N)
        _store_tile_info(tile_infos, iteration, tile)
        batch, row = get_first_row(tile, q_desc)
        for warpgroup in gl.static_range(NUM_WARPGROUPS):
            ring_buffer.load_block(
                q_ring,
                iteration * NUM_WARPGROUPS + warpgroup,
                q_desc,
                (batch, tile.head, row + warpgroup * WARPGROUP_ROWS, 0),
            )


@gluon.jit
def produce_kv_blocks(
    ring: RingBuffer,
    desc: tma.tensor_descriptor,
    scheduler: TileSchedulerArgs,
    group_size: FastDivmod,
    NUM_WARPGROUPS: gl.constexpr,
    LAG: gl.constexpr,
    ALIGN: gl.constexpr,
) -> None:
    """Load the blocks of K, or with a LAG of one step those of V."""
    BLOCK_N: gl.constexpr = desc.block_shape[2]
    step = LAG
    if LAG:
        ring_buffer.skip_first_block(ring)
    for iteration in range(count_iterations(scheduler)):
        tile = locate_tile(scheduler, iteration, NUM_WARPGROUPS, BLOCK_N)
        kv_head = tiles.fast_divmod(tile.head, group_size)[0]
        top, bottom = get_key_range(tile, ALIGN)
        for stop in range(top, bottom, -BLOCK_N):
            ring_buffer.load_block(ring, step, desc, (tile.k_batch, kv_head, stop - BLOCK_N, 0))
            step += 1


@gluon.jit
def allocate_tile_infos() -> gl.shared_memory_descriptor:
    """Allocate the buffer that passes each Tile to the consumers along with its Q. Locating one takes divisions."""
    return gl.allocate_shared_memory(
        gl.int32, [_TILE_INFO_SLOTS, _TILE_INFO_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )


@gluon.jit
def _store_tile_info(tile_infos: gl.shared_memory_descriptor, iteration: gl.tensor, tile: Tile) -> None:
    word = gl.arange(0, _TILE_INFO_WORDS, gl.BlockedLayout([1], [32], [1], [0]))
    tile_info = gl.zeros_like(word)
    for index in gl.static_range(_TILE_FIELDS):
        tile_info = gl.where(word == index, tile[index], tile_info)
    tile_infos.index(iteration % _TILE_INFO_SLOTS).store(tile_info)
    gl.barrier()


@gluon.jit
def load_tile_info(tile_infos: gl.shared_memory_descriptor, iteration: gl.tensor) -> Tile:
    REPLICATED_LAYOUT: gl.constexpr = gl.BlockedLayout([_TILE_INFO_WORDS], [32], [4], [0])
    tile_info, word = (
        tile_infos.index(iteration % _TILE_INFO_SLOTS).load(REPLICATED_LAYOUT),
        gl.arange(0, _TILE_INFO_WORDS, REPLICATED_LAYOUT),
    )
    fields: gl.tuple = ()
    for index in gl.static_range(_TILE_FIELDS):
        fields += (gl.sum(gl.where(word == index, tile_info, 0), 0),)
    return Tile(*fields)
