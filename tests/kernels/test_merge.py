import math

import pytest
import torch

from tilewire_kernels import SpecError, merge


def _check_outputs(results, parts, lse):
    weights = lse.double().softmax(0)[..., None]
    expected = (weights * parts.double()).sum(0)
    error = (results.out.double() - expected).abs().max()
    assert error <= max(torch.finfo(results.out.dtype).eps / 2, 1e-6) * expected.abs().max()
    torch.testing.assert_close(results.lse.double(), lse.double().logsumexp(0), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 8), (2, 3, 7, 64), (3, 5, 1), (4, 18, 131), (40, 2, 72)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_agrees_with_float64(run, shape, dtype):
    torch.manual_seed(0)
    parts, lse = (
        torch.randn(shape).to(run.backend.device, dtype),
        (torch.randn(shape[:-1]) * 3 + 500).to(run.backend.device),
    )
    _check_outputs(run("merge", parts=parts, lse=lse), parts, lse)


def test_bfloat16_strided_inputs_and_a_wider_result(run_natively):
    torch.manual_seed(0)
    parts = torch.randn(9, 24, 3, 5).to(run_natively.backend.device, torch.bfloat16).permute(2, 0, 3, 1)
    lse = torch.randn(5, 9, 3).to(run_natively.backend.device, torch.bfloat16).permute(2, 1, 0)
    for out_dtype in (None, "float64"):
        _check_outputs(run_natively("merge", parts=parts, lse=lse, out_dtype=out_dtype), parts, lse)


@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_more_rows_than_one_cpu_block(run_natively, out_dtype):
    torch.manual_seed(0)
    parts, lse = (torch.randn(shape).to(run_natively.backend.device) for shape in [(3, 2, 4001, 72), (3, 2, 4001)])
    lse[1, :, ::7] = -math.inf
    _check_outputs(run_natively("merge", parts=parts.half(), lse=lse, out_dtype=out_dtype), parts.half(), lse)


def test_an_empty_shard_is_ignored_even_if_it_is_nan(run):
    parts = torch.tensor([[[math.nan], [math.nan]], [[2.0], [math.inf]]], device=run.backend.device)
    lse = torch.tensor([[-math.inf, -math.inf], [0.5, -math.inf]], device=run.backend.device)
    results = run("merge", parts=parts, lse=lse)
    assert results.out.tolist() == [[2], [0]]
    assert results.lse.tolist() == [0.5, -math.inf]


def test_an_lse_of_plus_infinity_marks_an_empty_shard(run):
    """FlashAttention-2 returns +inf for a row with no keys."""
    parts = torch.tensor([[[math.nan], [0.0]], [[2.0], [0.0]]], device=run.backend.device)
    lse = torch.tensor([[math.inf, math.inf], [0.25, math.inf]], device=run.backend.device)
    results = run("merge", parts=parts, lse=lse)
    assert results.out.tolist() == [[2], [0]]
    assert results.lse.tolist() == [0.25, -math.inf]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("shard_count", [2, 41])
def test_parts_at_the_limit_of_the_dtype_do_not_overflow(run, dtype, shard_count):
    torch.manual_seed(0)
    parts = (torch.tensor([1, -1, 0.7, 0.1], dtype=torch.float64) * torch.finfo(dtype).max).to(dtype)
    parts, lse = parts.repeat(shard_count, 50, 1), torch.randn(shard_count, 50)
    parts, lse = parts.to(run.backend.device), lse.to(run.backend.device)
    _check_outputs(run("merge", parts=parts, lse=lse), parts, lse)


def test_non_finite_parts_and_a_nan_lse_propagate(run):
    parts = torch.tensor([[[math.inf, -math.inf, math.nan, 1]] * 2, [[1.0] * 4] * 2], device=run.backend.device)
    out = run("merge", parts=parts, lse=torch.tensor([[0, math.nan], [0, 0]], device=run.backend.device)).out
    assert out.flatten().tolist() == pytest.approx([math.inf, -math.inf, math.nan, 1] + [math.nan] * 4, nan_ok=True)


def test_zero_shards_give_zeros_and_an_lse_of_minus_infinity(run):
    results = run(
        "merge", parts=torch.zeros(0, 1, 2).to(run.backend.device), lse=torch.zeros(0, 1).to(run.backend.device)
    )
    assert results.out.tolist() == [[0, 0]]
    assert results.lse.tolist() == [-math.inf]


@pytest.mark.parametrize(
    ("parts", "lse", "message"),
    [
        (torch.zeros(3), torch.zeros(()), r"parts: got shape \[3\]; stack"),
        (torch.zeros(2, 3, 4), torch.zeros(3, 2), r"lse: got shape \[3, 2\]; these parts need \[2, 3\]"),
        (torch.zeros(2, 3).long(), torch.zeros(2), "parts: got int64; use float16"),
    ],
)
def test_invalid_calls_raise_spec_error(parts, lse, message):
    with pytest.raises(SpecError, match=message):
        merge(parts, lse)
