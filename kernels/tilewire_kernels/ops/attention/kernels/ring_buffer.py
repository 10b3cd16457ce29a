"""A ring buffer of blocks in shared memory, which TMA fills and warpgroups read."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


class RingBuffer(NamedTuple):
    """Block n uses slot n % size. A barrier's phase flips each time the buffer wraps around."""

    slots: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate_barriers(SIZE: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(memory.index(index), count=ARRIVALS)
    return memory


@gluon.jit
def allocate_ring(desc: tma.tensor_descriptor, SIZE: gl.constexpr, CONSUMER_COUNT: gl.constexpr) -> RingBuffer:
    shape: gl.constexpr = [SIZE, 1, 1, desc.block_shape[2], desc.block_shape[3]]
    return RingBuffer(
        gl.allocate_shared_memory(desc.dtype, shape, desc.layout),
        allocate_barriers(SIZE, 1),
        allocate_barriers(SIZE, CONSUMER_COUNT),
    )


@gluon.jit
def allocate_paired_ring(ring: RingBuffer, desc: tma.tensor_descriptor) -> RingBuffer:
    """Allocate a second ring buffer that shares the `empty` barriers of `ring`."""
    slots = gl.allocate_shared_memory(desc.dtype, ring.slots.shape, desc.layout)
    return RingBuffer(slots, allocate_barriers(ring.slots.shape[0], 1), ring.empty)


@gluon.jit
def _locate_slot(ring: RingBuffer, block_index: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return the slot and barrier phase of block `block_index`."""
    unsigned = gl.to_tensor(block_index).to(gl.uint32)
    return (unsigned % ring.slots.shape[0]).to(gl.int32), (unsigned // ring.slots.shape[0] & 1).to(gl.int32)


@gluon.jit
def load_block(ring: RingBuffer, block_index: gl.tensor, desc: tma.tensor_descriptor, coordinates: gl.tuple) -> None:
    slot, phase = _locate_slot(ring, block_index)
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)
    mbarrier.expect(ring.full.index(slot), desc.block_type.nbytes)
    tma.async_load(desc, coordinates, ring.full.index(slot), ring.slots.index(slot))


@gluon.jit
def skip_first_block(ring: RingBuffer) -> None:
    """Mark block 0 as full without loading it."""
    mbarrier.arrive(ring.full.index(0))


@gluon.jit
def wait_for_block(ring: RingBuffer, block_index: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until a block is loaded, and return it as a matrix."""
    slot, phase = _locate_slot(ring, block_index)
    mbarrier.wait(ring.full.index(slot), phase)
    return _view_matrix(ring, slot)


@gluon.jit
def get_block(ring: RingBuffer, block_index: gl.tensor) -> gl.shared_memory_descriptor:
    """Return a block that `wait_for_block` has already returned."""
    return _view_matrix(ring, make_opaque(_locate_slot(ring, block_index)[0]))


@gluon.jit
def make_opaque(value: gl.tensor) -> gl.tensor:
    """Return a copy that the compiler cannot trace, so that it keeps no derived values in registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _view_matrix(ring: RingBuffer, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.slots.index(slot).reshape([ring.slots.shape[3], ring.slots.shape[4]])


@gluon.jit
def release_block(ring: RingBuffer, block_index: gl.tensor) -> None:
    """Release a block that only completed WGMMAs have read. TMA could overtake a plain load despite the barrier."""
    mbarrier.arrive(ring.empty.index(_locate_slot(ring, block_index)[0]))
