"""Edge cases: NaN, ties, cancellation, dtype limits and empty inputs."""

import numpy as np
import pytest
import torch

from tests.kernels.reduce.reference import OPS, assert_matches_reference, make_random_values, run_reduce, to_wide_array

NAN, INF = float("nan"), float("inf")
LAYOUTS = {"row": ((3, 1500), 1), "column": ((300, 8), 0), "short": ((70, 3), 1)}


def test_float16_partial_sums_do_not_overflow(run):
    x = torch.tensor([32000.0] * 4 + [-32000.0] * 4, dtype=torch.float16)
    assert run_reduce(run, x, "sum").item() == 0
    assert run_reduce(run, x[:4], "mean").item() == 32000


def test_half_floats_are_rounded_once_for_any_work_partition(run_natively):
    x = torch.tensor([32000.0, -32000.0], dtype=torch.float16).repeat_interleave(300_000)
    assert run_reduce(run_natively, x, "sum").item() == 0
    assert run_reduce(run_natively, x.view(600, 10, 100), "sum", [0, 2]).tolist() == [0] * 10
    assert run_reduce(run_natively, x.view(6000, 100)[:, :99], "sum").item() == 0


def test_segments_of_millions_of_narrow_floats_are_rounded_once(run_natively):
    x, lengths = make_random_values((9001, 512), torch.float16), [3000, 0, 1, 3000, 3000]
    sums = run_reduce(run_natively, x, "sum", 0, segments=[0, *np.cumsum(lengths).tolist()])
    expected = torch.stack([part.double().sum(0) for part in x.split(lengths)])
    torch.testing.assert_close(sums.cpu().double(), expected, rtol=2**-11, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize(("shape", "dims"), [((20_011, 3), (0,)), ((4, 67, 61, 5), (1, 2)), ((2048, 10, 4), (0,))])
def test_extremes_down_narrow_columns(run_natively, shape, dims, dtype):
    x = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 100 + 1).to(dtype)
    x.view(-1)[[1, -1, -2]] = torch.tensor([NAN if x.is_floating_point() else 102, 200, 0], dtype=dtype)
    for op, keepdim in ("max", False), ("min", True):
        result = run_reduce(run_natively, x, op, dims, keepdim=keepdim)
        expected = getattr(x.double().numpy(), op)(dims, keepdims=keepdim)
        np.testing.assert_array_equal(result.cpu().double().numpy(), expected, strict=True)


def test_argmax_of_nan_and_a_number(run):
    assert run_reduce(run, torch.tensor([NAN, 4.6]), "argmax").item() == 0


@pytest.mark.parametrize("count", [1 << 18, 1 << 22])
def test_long_bfloat16_norm_has_only_rounding_error(run_natively, count):
    """Equal terms make every addition round the same way."""
    x = torch.linspace(1, 2, 9).add(0.01).bfloat16()[:, None].repeat(1, count)
    np.testing.assert_allclose(
        to_wide_array(run_reduce(run_natively, x, "l2", 1)), to_wide_array(x[:, 0]) * count**0.5, rtol=2**-10
    )


def test_variance_of_close_numbers(run):
    assert run_reduce(run, torch.tensor([2281.5, 2281.25]), "var").item() == 0.03125


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS.values(), ids=LAYOUTS)
def test_variance_far_from_zero_and_of_a_constant(run, shape, dim):
    x = 1000 + make_random_values(shape, torch.float32)
    np.testing.assert_allclose(run_reduce(run, x, "var", dim).cpu(), to_wide_array(x).var(dim, ddof=1), rtol=2e-3)
    for constant in 0.1, 3e38:
        assert not run_reduce(run, torch.full(shape, constant), "std", dim).any()


@pytest.mark.parametrize("specials", [[NAN], [INF], [-INF], [INF, NAN, NAN], [-INF, INF]], ids=str)
@pytest.mark.parametrize(("shape", "dim"), LAYOUTS.values(), ids=LAYOUTS)
def test_nan_and_infinities(run, shape, dim, specials):
    x = make_random_values(shape, torch.float32)
    for row in x.movedim(dim, -1)[1:]:
        row[torch.randperm(len(row), generator=torch.Generator().manual_seed(len(row)))[: len(specials)]] = (
            torch.tensor(specials)
        )
    ops = ["sum", "mean", "var", "max", "argmin", "logsumexp", "all"]
    for op, result in run_reduce(run, x, ops, dim, out_dtype="float32")._asdict().items():
        assert_matches_reference(result.bool() if op == "all" else result, to_wide_array(x), x.dtype, op, [dim])
    if run.backend.name == "cpu":  # A single op can take a fast path there.
        for op in set(OPS) - {"prod"}:
            assert_matches_reference(run_reduce(run, x, op, dim), to_wide_array(x), x.dtype, op, [dim])


@pytest.mark.parametrize("value", [-INF, INF, 3e38, 0.0])
def test_a_row_of_one_value(run, value):
    x = torch.full((2, 301), value)
    results = run_reduce(run, x, ["argmax", "argmin", "logsumexp"], 1)
    assert results.argmax.tolist() == results.argmin.tolist() == [0, 0]
    assert_matches_reference(results.logsumexp, to_wide_array(x), x.dtype, "logsumexp", [1])


def test_ties_take_the_first_index_in_row_major_order(run):
    x = torch.zeros(40, 30, 50, dtype=torch.int8)
    x[[39, 3, 3, 20], [0, 29, 7, 1], [0, 0, 49, 1]] = 1
    for order in ((0, 1, 2), (2, 1, 0)):
        assert run_reduce(run, x.permute(order), "argmax", [2, 0, 1]).item() == x.permute(order).numpy().argmax()


def test_integer_sums_are_exact(run):
    assert run_reduce(run, torch.tensor([2**62, 1, -(2**62), 2**53]), "sum").item() == 2**53 + 1
    assert run_reduce(run, torch.full((5000,), 255, dtype=torch.uint8), "sumsq").item() == 5000 * 255**2
    assert run_reduce(run, torch.tensor([2**62] * 4), "mean").item() == 2.0**62
    assert run_reduce(run, torch.tensor([5, -128], dtype=torch.int8), "absmax").item() == 128


def test_float64_output_means_float64_arithmetic(run):
    assert run_reduce(run, torch.tensor([2.0**30, 1, -(2.0**30), 1]), "sum", out_dtype="float64").item() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool])
def test_empty_reduction(run, dtype):
    x = torch.empty(2, 0, dtype=dtype)
    for op, result in run_reduce(run, x, [op for op in OPS if "arg" not in op], 1)._asdict().items():
        assert_matches_reference(result, to_wide_array(x), dtype, op, [1])


@pytest.mark.parametrize("correction", [0, 1.5, 3, 4])
def test_correction(run, correction):
    x = torch.tensor([1.0, 2.0, 6.0], dtype=torch.float64)
    assert_matches_reference(
        run_reduce(run, x, "var", correction=correction), to_wide_array(x), x.dtype, "var", None, correction=correction
    )


def test_results_are_deterministic(run_natively):
    x = make_random_values((3, 700_001), torch.float32).to(run_natively.backend.device)
    results = [run_natively("reduce", x=x.clone(), op=["sum", "var", "logsumexp"], dims=1) for _ in range(4)]
    assert all(torch.equal(torch.stack(result), torch.stack(results[0])) for result in results)


@pytest.mark.parametrize("mode", ["set", "add"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_only_the_out_views_are_written(run, mode, dtype):
    x = torch.arange(4 * 5 * 8.0).view(4, 5, 8)
    destination = torch.full((10, 20), 7, dtype=dtype, device=run.backend.device)
    expected = destination.cpu().clone()
    for view, values in ((expected[1:9, 2:7].T, x.sum(0)), (expected[:5, 8:16], x.mean(0))):
        view.copy_(values + 7 * (mode == "add"))
    run_reduce(
        run, x, ["sum", "mean"], 0, out={"sum": destination[1:9, 2:7].T, "mean": destination[:5, 8:16]}, mode=mode
    )
    assert torch.equal(destination.cpu(), expected)


def test_elements_past_index_2_to_the_31(run_on_gpu):
    x = torch.zeros(2**31 + 1000, dtype=torch.int8, device="cuda")
    x[2**31 + 5], x[2**31 + 900], x[3] = 9, 7, 1
    assert [result.item() for result in run_on_gpu("reduce", x=x, op=["sum", "max", "argmax"])] == [17, 9, 2**31 + 5]
    assert run_on_gpu("reduce", x=x, op="topk", k=3).indices.tolist() == [2**31 + 5, 2**31 + 900, 3]
    assert run_on_gpu("reduce", x=x, segments=[0, 2**31 + 6, len(x)]).tolist() == [10, 7]
    assert run_on_gpu("reduce", x=x.view(-1, 8), op="argmax", dims=0)[5].item() == 2**28
    assert torch.equal(run_on_gpu("reduce", x=x.expand(2, -1), op="max", dims=0), x)
