import asyncio
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tilewire.pool.arena import ALIGNMENT, FirstFitAllocator

SIZE = 4096


@given(st.lists(st.integers(-8, 1500)))
def test_blocks_never_overlap_and_all_memory_is_freed(actions):
    allocator, blocks = FirstFitAllocator(ALIGNMENT, SIZE), []
    for action in actions:
        if action >= 0 and (block := allocator.allocate(action)):
            assert (block.size >= action, block.start % ALIGNMENT) == (True, 0)
            blocks.append(block)
        elif blocks:
            blocks.pop(action % len(blocks)).release()
        edges = [
            edge for block in sorted(blocks, key=lambda b: b.start) for edge in (block.start, block.start + block.size)
        ]
        assert all(low <= high for low, high in pairwise([ALIGNMENT, *edges, ALIGNMENT + SIZE]))
    for block in blocks:
        block.release()
    assert allocator.allocate(SIZE).start == ALIGNMENT


def test_waiters_are_served_in_fifo_order_and_cancelled_ones_allocate_nothing():
    async def run_scenario():
        allocator = FirstFitAllocator(0, SIZE)
        held = allocator.allocate(SIZE // 2)
        large, cancelled_after_allocation, small = (
            asyncio.create_task(allocator.allocate_when_free(n)) for n in (SIZE, SIZE, 1)
        )
        await asyncio.sleep(0)
        assert (small.done(), allocator.allocate_fifo(1)) == (False, None)
        large.cancel()
        held.release()
        cancelled_after_allocation.cancel()
        (await small).release()
        assert allocator.used == 0

    asyncio.run(run_scenario())
