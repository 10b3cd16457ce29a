import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.kernels.views import draw_view, parse_steps
from tilewire_kernels import SpecError
from tilewire_kernels.specs.checks import check_writable
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.views import resolve_view


def compute_offsets(layout):
    result = np.full(layout.shape, layout.offset)
    for index, stride in zip(np.indices(layout.shape), layout.strides, strict=True):
        result += index * stride
    return result


def get_element_indices(shape, steps):
    """Which stored element each element of the view is."""
    stages = resolve_view("x", Layout.dense(DType.INT32, shape), parse_steps(steps))
    elements = np.arange(int(np.prod(shape)))
    for layout in stages:
        elements = elements.reshape(-1)[compute_offsets(layout)]
    return elements


@settings(max_examples=400)
@given(st.data(), st.lists(st.integers(0, 6), max_size=4))
def test_views_agree_with_numpy(data, shape):
    steps, expected = draw_view(data.draw, np.arange(int(np.prod(shape))).reshape(shape))
    np.testing.assert_array_equal(get_element_indices(shape, steps), expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "steps", "expected"),
    [
        ([4], [{"slice": [[None, None, -1]]}], [3, 2, 1, 0]),
        ([2, 3], [{"slice": [None, [1, None]]}], [[1, 2], [4, 5]]),
        ([3, 3], [{"tile": {"shape": [2, 2], "index": 1}}], [[2], [5]]),
        ([5], [{"partition": {"grid": [2], "index": 1}}], [3, 4]),
        ([5], [{"strided": {"shape": [2, 3], "strides": [1, -1], "offset": 2}}], [[2, 1, 0], [3, 2, 1]]),
    ],
)
def test_known_views(shape, steps, expected):
    assert get_element_indices(shape, steps).tolist() == expected


def test_a_reshape_copies_only_where_strides_cannot_express_it():
    stored = Layout.dense(DType.INT32, (4, 6))
    assert len(resolve_view("x", stored, parse_steps([{"permute": [1, 0]}, {"reshape": [2, 3, 4]}]))) == 1
    assert len(resolve_view("x", stored, parse_steps([{"permute": [1, 0]}, {"reshape": [-1]}]))) == 2


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"slice": [[0, 1, 0]]}], "x.view.0.slice: got step 0"),
        ([{"slice": [[0, 1]] * 3}], "at most 2"),
        ([{"permute": [0, 0]}], "each dimension once"),
        ([{"reshape": [5, -1]}], "must multiply to 24"),
        ([{"reshape": [-1, -1]}], "cannot be negative"),
        ([{"broadcast": [8, 6]}], "only sizes of 1"),
        ([{"broadcast": [2**62, 4, 6]}], "at most 2\\^56"),
        ([{"tile": {"shape": [2, 2], "index": 6}}], "has 6 blocks"),
        ([{"partition": {"grid": [0, 1], "index": 0}}], "positive number for each"),
        ([{"strided": {"shape": [25], "strides": [1]}}], "addresses elements 0 to 24"),
        ([{"strided": {"shape": [2], "strides": [-1]}}], "addresses elements -1 to 0"),
        ([{"strided": {"shape": [5], "strides": [2**62]}}], "the tensor has 24"),
        ([{"permute": [1, 0]}, {"strided": {"shape": [1], "strides": [1]}}], "only be the first step"),
    ],
)
def test_an_invalid_view_is_rejected(steps, message):
    with pytest.raises(SpecError, match=message):
        get_element_indices([4, 6], steps)


@pytest.mark.parametrize("step", [{}, {"permute": [0], "reshape": [1]}])
def test_a_step_has_exactly_one_field(step):
    with pytest.raises(ValidationError, match="exactly one of"):
        parse_steps([step])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3))
def test_a_destination_is_rejected_exactly_when_it_overlaps_itself(dims):
    layout = Layout.dense(DType.INT32, ()).with_dims(dims)
    if len(np.unique(compute_offsets(layout))) == layout.numel:
        check_writable("out", layout)
    else:
        with pytest.raises(SpecError, match="overlaps itself"):
            check_writable("out", layout)
