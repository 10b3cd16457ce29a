"""Random shapes, strides, dtypes and ops against NumPy."""

import numpy as np
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernels.reduce.reference import (
    FLOATS,
    INTEGERS,
    OPS,
    assert_matches_reference,
    can_round_to,
    make_random_values,
    reduce_view,
    to_wide_array,
    view_elements,
)
from tilewire_kernels.runtime.arrays import DTYPES
from tilewire_kernels.specs.layout import Layout


@st.composite
def draw_view(draw, min_rank=0, max_elements=3000):
    """Flat memory, and a layout over it that is sliced, reversed, broadcast and permuted."""
    dtype, shape = draw(st.sampled_from(FLOATS + INTEGERS)), []
    for _ in range(draw(st.integers(min_rank, 8))):
        sizes = [size for size in (2, 3, 1, 5, 8, 16, 33, 64, 130) if size * np.prod(shape) <= max_elements]
        shape.append(draw(st.sampled_from(sizes)))
    layout = Layout.dense(DTYPES[dtype], shape[::-1])
    memory = make_random_values([layout.numel], dtype, draw(st.integers(0, 9)))
    for axis, size in enumerate(layout.shape):
        change = draw(st.sampled_from(["whole"] * 12 + ["reversed", "stepped", "cropped", "broadcast"] * 2 + ["empty"]))
        slices = {
            "reversed": (None, None, -1),
            "stepped": (None, None, 2),
            "cropped": (size // 3, None),
            "empty": (0, 0),
        }
        layout = layout.slice(axis, *slices.get(change, (None, None)))
        if change == "broadcast":
            layout = layout._replace(strides=(*layout.strides[:axis], 0, *layout.strides[axis + 1 :]))
    return memory, layout.permute(draw(st.permutations(range(layout.rank))))


def choose_out_dtype(run, dtype):
    return None if can_round_to(run, dtype) else "float32"


def limit_examples(run, native_count):
    is_interpreted = run.backend.name != "cpu" and run.backend.device.type == "cpu"
    return settings(max_examples=native_count // 5 if is_interpreted else native_count, phases=[Phase.generate])


def test_any_ops_over_any_dimensions(run):
    @limit_examples(run, 300)
    @given(draw_view(), st.data())
    def check_example(view, data):
        memory, layout = view
        dims = [dim for dim in range(layout.rank) if data.draw(st.booleans())]
        valid_ops = [op for op in OPS if "arg" not in op or all(layout.shape[dim] for dim in dims)]
        ops = data.draw(st.lists(st.sampled_from(valid_ops), min_size=1, max_size=3, unique=True))
        keepdim, out_dtype = data.draw(st.booleans()), choose_out_dtype(run, memory.dtype)
        results = reduce_view(run, memory, layout, op=ops, dims=dims, keepdim=keepdim, out_dtype=out_dtype)
        for op, result in results.items():
            assert_matches_reference(
                result.squeeze(dims) if keepdim else result, view_elements(memory, layout), memory.dtype, op, dims
            )

    check_example()


def test_segments_along_any_dimension(run):
    @limit_examples(run, 150)
    @given(draw_view(min_rank=1), st.data())
    def check_example(view, data):
        memory, layout = view
        dim = data.draw(st.integers(0, layout.rank - 1))
        offsets = sorted(data.draw(st.lists(st.integers(0, layout.shape[dim]), min_size=1, max_size=7)))
        segments = torch.tensor(offsets, dtype=data.draw(st.sampled_from([torch.int32, torch.int64, torch.uint8])))
        ops = data.draw(st.lists(st.sampled_from(["sum", "mean", "max", "min"]), min_size=1, max_size=2, unique=True))
        results = reduce_view(
            run, memory, layout, segments, op=ops, dims=dim, out_dtype=choose_out_dtype(run, memory.dtype)
        )
        for op, result in results.items():
            assert result.shape[dim] == len(offsets) - 1
            for index, segment in enumerate(np.split(view_elements(memory, layout), offsets, dim)[1:-1]):
                assert_matches_reference(result.select(dim, index), segment, memory.dtype, op, [dim])

    check_example()


def test_topk_along_any_dimension(run):
    @limit_examples(run, 100)
    @given(draw_view(min_rank=1, max_elements=600), st.data())
    def check_example(view, data):
        memory, layout = view
        dim = data.draw(st.integers(0, layout.rank - 1))
        k = data.draw(st.integers(0, layout.shape[dim]))
        top, x = reduce_view(run, memory, layout, op="topk", dims=dim, k=k), view_elements(memory, layout)
        indices = np.argsort(-x, dim, kind="stable").take(range(k), dim)
        np.testing.assert_array_equal(to_wide_array(top["indices"]), indices)
        np.testing.assert_array_equal(to_wide_array(top["out"]), np.take_along_axis(x, indices, dim))

    check_example()
