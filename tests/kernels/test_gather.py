import numpy as np
import pytest
import torch

from tests.kernels.arrays import make_random_bits, to_numpy, to_torch
from tilewire_kernels import SpecError, gather
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.runtime.arrays import StridedView


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "bfloat16", "float32", "int64"])
def test_matches_numpy_take_bit_for_bit(run, dtype):
    rng, device = np.random.default_rng(0), run.backend.device
    x = make_random_bits(rng, (5, 6, 32), dtype)
    for dim, shape, index_dtype in (0, (2, 3), "int64"), (1, (7,), "int32"), (-1, (16,), "int8"), (1, (), "int64"):
        indices = np.asarray(rng.integers(-x.shape[dim], x.shape[dim], shape), index_dtype)
        result = to_numpy(run("gather", x=to_torch(x, device), indices=to_torch(indices, device), dim=dim))
        expected = np.take(x, indices, dim)
        assert (result.dtype, result.shape, result.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_views(run):
    x = torch.arange(6.0 * 18, device=run.backend.device).view(6, 18)
    indices = torch.tensor([[5, 0, 1], [2, 2, -1]], device=x.device)
    for view in x.T, x[:, :16], x[:, 1:17], x[:, ::2], x[:1].expand(1 << 40, 18):
        for index_view in indices.T, indices[:1].expand(4, 3), indices[:0]:
            assert torch.equal(run("gather", x=view, indices=index_view), view[index_view])


def test_the_epilogue(run):
    x = torch.arange(24.0, device=run.backend.device).view(3, 8)
    expected = x[[2, 0, 1]]
    torch.testing.assert_close(run("gather", x=x, indices=[2, 0, 1], out_dtype="int16"), expected.short())
    out = torch.ones(8, 3, device=x.device).T
    assert torch.equal(run("gather", x=x, indices=[2, 0, 1], out=out, mode="add"), expected + 1)
    assert torch.equal(run("gather", x=x, indices=[2, 0, 1], out=x), expected)


def test_unvalidated_indices_are_clamped(run):
    x = torch.arange(5.0, device=run.backend.device)[:, None].repeat(1, 4)[1:4]
    indices, out = torch.tensor([3, -4, 2**32, 2**63 - 1, -(2**63)], device=x.device), x.new_empty(5, 4)
    inputs, operation = (
        {"x": StridedView.from_tensor(x), "indices": StridedView.from_tensor(indices)},
        OPERATIONS["gather"],
    )
    run.backend.run(operation, inputs, operation.options(), {"out": StridedView.from_tensor(out)})
    assert out.tolist() == [[value] * 4 for value in (3, 1, 3, 3, 1)]


@pytest.mark.parametrize(
    ("shape", "indices", "dim", "message"),
    [
        ((3, 2), [0, 3], 0, "indices: got 3; dimension 0 of x takes -3 to 2"),
        ((3, 2), [-3], 1, "indices: got -3; dimension 1 of x takes -2 to 1"),
        ((3, 2), [0.5], 0, "indices: got float32"),
        ((3, 2), [0], 2, r"dim: got \[2\]"),
        ((0, 2), [0], 0, "indices: .* dimension 0 of x is empty"),
    ],
)
def test_invalid_calls_raise_spec_error(shape, indices, dim, message):
    with pytest.raises(SpecError, match=message):
        gather(torch.zeros(shape), indices, dim)
