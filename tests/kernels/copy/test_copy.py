import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.arrays import make_random_bits, to_numpy, to_torch
from tests.kernels.views import draw_view, parse_steps
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.planning.call import CallSignature, plan_call
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.views import resolve_view

COPY = OPERATIONS["copy"]
DTYPE_PER_ITEMSIZE = ["uint8", "float16", "float32", "int64"]
SIZES = st.sampled_from([1, 2, 3, 5, 16, 17, 32, 48, 67, 130])
SHAPES = st.one_of(
    st.lists(SIZES, max_size=4).filter(lambda shape: np.prod(shape) < 20_000),
    st.lists(st.integers(0, 3), min_size=1, max_size=8),
    st.sampled_from([(3, 7, 13, 61), (40, 31, 13), (2, 72, 127), (5, 2003)]).flatmap(st.permutations),
)


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


def make_view(backend, stored, steps):
    memory, layout = StridedView.from_tensor(to_torch(stored, backend.device))
    return backend.apply_view(memory, resolve_view("x", layout, parse_steps(steps)))


@settings(max_examples=160)
@given(st.data(), SHAPES, st.sampled_from(list(DType)))
def test_any_view_is_copied_into_any_view_bit_for_bit_and_nothing_else_changes(run, data, shape, dtype):
    rng = np.random.default_rng(0)
    stored = make_random_bits(rng, shape, dtype.value)
    steps, source = draw_view(data.draw, stored)

    order = data.draw(st.permutations(range(source.ndim)))
    margin = data.draw(st.sampled_from([0, 1, 16] if source.ndim < 4 else [0, 1] if source.ndim < 6 else [0]))
    out_buffer = make_random_bits(rng, [source.shape[axis] + 2 * margin for axis in np.argsort(order)], dtype.value)
    window = [[margin, margin + size] for size in source.shape]
    directions = [[None, None, data.draw(st.sampled_from([1, 1, 1, -1]))] for _ in source.shape]
    out = make_view(run.backend, out_buffer, [{"permute": order}, {"slice": window}, {"slice": directions}])

    run.backend.run(COPY, {"x": make_view(run.backend, stored, steps)}, COPY.options(), {"out": out}, ["out"])

    out_buffer.transpose(order)[(*(slice(*w) for w in window), ...)][(*(slice(*d) for d in directions), ...)] = source
    assert_same_bits(to_numpy(out.memory), out_buffer)


LAYOUT_CHANGES = [
    ((144, 208), (1, 0), "copy_transpose"),
    ((3, 15, 17, 48), (0, 3, 1, 2), "copy_tiled_nd"),
    ((16, 3, 5, 2, 16), (4, 3, 2, 1, 0), "copy_transpose"),
    ((5, 7, 3, 9, 5), (4, 3, 2, 1, 0), "copy_transpose"),
    ((7, 3, 13, 101), (3, 1, 2, 0), "copy_tiled_nd"),
    ((3, 41, 67), (0, 2, 1), "copy_direct"),
    ((3, 121, 61), (0, 2, 1), "copy_transpose"),
    ((642, 253), (1, 0), "copy_unaligned_transpose"),
    ((3, 205, 190), (0, 2, 1), "copy_unaligned_transpose"),
    ((544, 191), (1, 0), "copy_unaligned_transpose"),
    ((3, 131, 160), (0, 2, 1), "copy_tiled_nd"),
    ((2, 1001, 3), (0, 2, 1), "copy_direct"),
    ((2, 5, 601), (0, 2, 1), "copy_direct"),
    ((2, 40, 601), (0, 2, 1), "copy_tiled_nd"),
    ((2, 601, 39), (0, 2, 1), "copy_tiled_nd"),
    ((2, 9008, 3), (0, 2, 1), "copy_channels"),
    ((2, 3, 9008), (0, 2, 1), "copy_channels"),
    ((2, 528, 11), (0, 2, 1), "copy_channels"),
    ((2, 11, 528), (0, 2, 1), "copy_channels"),
    ((3, 2, 2, 21, 32), (0, 3, 1, 4, 2), "copy_channels"),
    ((4, 8, 231), (1, 0, 2), "copy_unaligned_rows"),
    ((3, 5, 1013), (1, 0, 2), "copy_unaligned_rows"),
    ((9, 10, 64), (1, 0, 2), "copy_direct"),
    ((19, 20, 25), (1, 0, 2), "copy_direct"),
    ((500, 3, 4), (0, 2, 1), "copy_tiled_nd"),
    ((31, 47, 3), (1, 0, 2), "copy_tiled_nd"),
]


@pytest.mark.parametrize("dtype", DTYPE_PER_ITEMSIZE)
@pytest.mark.parametrize(("shape", "order"), [change[:2] for change in LAYOUT_CHANGES])
def test_layout_changes(run, shape, order, dtype):
    x = make_random_bits(np.random.default_rng(1), shape, dtype)
    assert_same_bits(to_numpy(run("copy", x=to_torch(x, run.backend.device), permute=order)), x.transpose(order))


@settings(max_examples=30)
@given(
    st.data(), st.sampled_from(DTYPE_PER_ITEMSIZE[:3]), st.sampled_from([(97, 130), (203, 125), (403, 251), (5, 1100)])
)
def test_copies_at_every_alignment_write_only_inside_the_view(run, data, dtype, shape):
    rng, device = np.random.default_rng(5), run.backend.device
    transposed = shape[0] > 5
    x_margin, out_margin = (data.draw(st.tuples(st.integers(0, 33), st.integers(0, 7))) for _ in range(2))
    x = make_random_bits(rng, (shape[0], shape[1] + sum(x_margin)), dtype)
    height, width = shape[::-1] if transposed else shape
    out_buffer = make_random_bits(rng, (height + 2, width + sum(out_margin)), dtype)
    source, window = np.s_[:, x_margin[0] : x_margin[0] + shape[1]], np.s_[1:-1, out_margin[0] : out_margin[0] + width]
    out = to_torch(out_buffer, device)

    run("copy", x=to_torch(x, device)[source], permute=(1, 0) if transposed else None, out=out[window])

    out_buffer[window] = x[source].T if transposed else x[source]
    assert_same_bits(to_numpy(out), out_buffer)


@pytest.mark.parametrize(("shape", "order", "kernel"), LAYOUT_CHANGES)
def test_each_layout_change_is_one_launch_of_the_expected_kernel(shape, order, kernel):
    x = Layout.dense(DType.FLOAT16, shape).permute(order)
    call = CallSignature("copy", (("x", x),), COPY.options(), (("out", Destination(Layout.dense(x.dtype, x.shape))),))
    assert [launch.variant.name for launch in plan_call(call, Target.from_arch("sm_90")).launches] == [kernel]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("out_dtype", ["float16", "float32", "int32"])
@pytest.mark.parametrize("shape", [(3, 40, 48, 3), (2, 37, 41, 4)])
def test_nhwc_to_nchw_with_a_cast(run, shape, dtype, out_dtype):
    x = np.random.default_rng(6).uniform(0, 255, shape).astype(dtype)
    planes = run("copy", x=to_torch(x, run.backend.device), permute=(0, 3, 1, 2), out_dtype=out_dtype)
    assert_same_bits(to_numpy(planes), x.transpose(0, 3, 1, 2).astype(out_dtype))


@pytest.mark.parametrize(("dtype", "out_dtype"), [("uint8", "float16"), ("float16", "float32"), ("int64", "float16")])
@pytest.mark.parametrize("shape", [(2, 131, 70), (1, 700, 8), (1, 10, 901)])
def test_unaligned_matrices_are_transposed_and_cast(run, shape, dtype, out_dtype):
    x = np.random.default_rng(7).uniform(0, 255, shape).astype(dtype)
    result = run("copy", x=to_torch(x, run.backend.device)[..., 1:], permute=(0, 2, 1), out_dtype=out_dtype)
    assert_same_bits(to_numpy(result), x[..., 1:].transpose(0, 2, 1).astype(out_dtype))


@pytest.mark.parametrize("size", [3, 72, 101])
def test_adding_a_tensors_own_transpose_into_it(run, size):
    x = np.random.default_rng(2).standard_normal((size, size), np.float32)
    tensor = to_torch(x, run.backend.device)
    assert run("copy", x=tensor.T, out=tensor, mode="add") is tensor
    assert_same_bits(to_numpy(tensor), x + x.T)


def test_an_overlapping_copy_reads_the_source_before_writing(run):
    tensor = torch.arange(5000, device=run.backend.device)
    run("copy", x=tensor[:-7], out=tensor[7:])
    assert tensor.tolist() == [*range(7), *range(4993)]


def test_a_flat_copy_with_an_odd_tail(run_natively):
    x = make_random_bits(np.random.default_rng(3), (2**25 + 21,), "uint8")
    assert_same_bits(to_numpy(run_natively("copy", x=to_torch(x, run_natively.backend.device))), x)


def test_elements_past_index_2_to_the_31_are_read_and_written(run):
    # Only the touched pages of this allocation become real memory on the CPU.
    memory = torch.empty(2**31 + 2**27, dtype=torch.uint8, device=run.backend.device)
    rows = memory.view(136, -1)[:, :96]
    assert rows[-1].storage_offset() > 2**31
    x = make_random_bits(np.random.default_rng(4), (96, 136), "uint8")
    run("copy", x=to_torch(x, memory.device), permute=(1, 0), out=rows)
    assert_same_bits(to_numpy(rows), x.T)
    assert_same_bits(to_numpy(run("copy", x=rows, permute=(1, 0))), x)
    assert_same_bits(to_numpy(run("copy", x=rows)), x.T)


def test_a_transpose_of_over_2_to_the_31_elements(run_on_gpu):
    x = torch.randint(0, 256, (46400, 46352), dtype=torch.uint8, device="cuda")
    assert torch.equal(run_on_gpu("copy", x=x, permute=(1, 0)), x.T)
    assert torch.equal(run_on_gpu("copy", x=x), x)
