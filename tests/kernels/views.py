"""Draws random view steps, and applies the same steps in NumPy."""

import numpy as np
from hypothesis import strategies as st

from tilewire_kernels.specs.views import ViewStep


def parse_steps(steps):
    return [ViewStep.model_validate(step) for step in steps]


def draw_view(draw, array, kinds=("slice", "permute", "reshape", "broadcast", "tile", "partition")):
    """Returns the steps and NumPy's result."""
    steps = []
    for kind in draw(st.lists(st.sampled_from(kinds), max_size=3)):
        if kind == "tile" and not array.size:
            continue  # An empty tensor has no tiles.
        argument, array = _DRAW_FUNCTIONS[kind](draw, array)
        steps.append({kind: argument})
    return steps, array


def _draw_slice(draw, array):
    def draw_bounds(size):
        bound = st.none() | st.integers(-size - 1, size + 1)
        return draw(
            st.just([None, None, -1]) | st.tuples(bound, bound, st.sampled_from([None, 1, 2, -1, -3])).map(list)
        )

    slices = [draw_bounds(size) for size in array.shape[: draw(st.integers(0, array.ndim))]]
    return slices, array[(*(slice(*bounds) for bounds in slices), ...)]


def _draw_permute(draw, array):
    order = draw(st.permutations(range(array.ndim)))
    return order, array.transpose(order)


def _draw_reshape(draw, array):
    if not array.size:
        return [0, 3], array.reshape(0, 3)
    first = draw(st.sampled_from([n for n in range(1, 65) if array.size % n == 0]))
    shape = draw(st.sampled_from([[-1], [first, -1], [-1, 1, first]]))
    return shape, array.reshape(shape)


def _draw_broadcast(draw, array):
    shape = [2] * (array.ndim < 8) + [3 if size == 1 and draw(st.booleans()) else size for size in array.shape]
    return shape, np.broadcast_to(array, shape)


def _draw_tile(draw, array):
    sizes = [draw(st.integers(1, size + 1)) for size in array.shape]
    index, block = _draw_block(
        draw, array, sizes, [-(-total // size) for total, size in zip(array.shape, sizes, strict=True)]
    )
    return {"shape": sizes, "index": index}, block


def _draw_partition(draw, array):
    grid = [draw(st.integers(1, 3)) for _ in array.shape]
    index, block = _draw_block(
        draw, array, [-(-total // parts) for total, parts in zip(array.shape, grid, strict=True)], grid
    )
    return {"grid": grid, "index": index}, block


def _draw_block(draw, array, sizes, counts):
    index = draw(st.integers(0, int(np.prod(counts)) - 1))
    block_indices = np.unravel_index(index, counts) if counts else ()
    return index, array[
        (*(slice(start * size, (start + 1) * size) for start, size in zip(block_indices, sizes, strict=True)), ...)
    ]


_DRAW_FUNCTIONS = {
    "slice": _draw_slice,
    "permute": _draw_permute,
    "reshape": _draw_reshape,
    "broadcast": _draw_broadcast,
    "tile": _draw_tile,
    "partition": _draw_partition,
}
