import pytest
import torch

from tests.kernels.reduce.reference import FLOATS, INTEGERS, make_random_values, run_reduce

NAN, INF = float("nan"), float("inf")


def assert_topk(run, x, k, dim=-1):
    top = run_reduce(run, x, "topk", dim, k=k)
    wide = x.double() if x.is_floating_point() else x.long()
    expected = wide.sort(dim=dim, descending=True, stable=True)
    assert top.out.dtype == x.dtype
    assert torch.equal(top.indices.cpu(), expected.indices.narrow(dim, 0, k))
    torch.testing.assert_close(
        top.out.cpu().to(wide.dtype), expected.values.narrow(dim, 0, k), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("shape", "dim", "k"),
    [
        ((37, 100), 1, 8),
        ((5, 500), 1, 3),
        ((2, 9001), 1, 10),
        ((9001, 8), 0, 4),
        ((2000,), 0, 130),
        ((600,), 0, 600),
        ((3, 700), 1, 1),
    ],
)
def test_each_plan(run, shape, dim, k):
    assert_topk(run, make_random_values(shape, torch.float16), k, dim)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize(("shape", "k"), [((300, 64), 6), ((7, 50257), 50), ((500_001,), 1000), ((2, 20_000), 5000)])
def test_every_dtype_on_long_rows(run_natively, dtype, shape, k):
    assert_topk(run_natively, make_random_values(shape, dtype), k)


@pytest.mark.parametrize("shape", [(600_001, 1), (40_003, 16), (20_011, 32), (4099, 200)])
def test_many_floats_that_tie_down_columns(run_natively, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul_(8).round_()
    x[-1, 0] = x[77, -1] = NAN
    assert_topk(run_natively, x, 20, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("padding", [0, 3000])
def test_nan_sorts_first_and_signed_zeros_tie(run, dtype, padding):
    x = torch.tensor([-0.0, -INF, INF, 0.0, -NAN, -1.0, *[-INF] * padding, NAN, -0.0])
    assert_topk(run, x.to(dtype), 7)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_equal_elements_come_in_order_of_index(run, dtype):
    x = torch.full((4001,), torch.iinfo(dtype).min, dtype=dtype)
    x[[4000, 77]] = torch.iinfo(dtype).max
    assert run_reduce(run, x, "topk", k=5).indices.tolist() == [77, 4000, 0, 1, 2]


def test_values_are_cast_and_indices_are_not(run):
    top = run_reduce(run, torch.tensor([1.5, 7.75, -3.0]), "topk", k=2, out_dtype="int32")
    assert (top.out.tolist(), top.out.dtype, top.indices.dtype) == ([7, 1], torch.int32, torch.int64)
