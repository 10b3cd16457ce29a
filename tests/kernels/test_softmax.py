import math

import pytest
import torch

from tests.kernels.conftest import get_dispatcher
from tests.kernels.test_norm import assert_rounded_once, make_tensors
from tilewire_kernels import SpecError


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(3, 1), (2, 3, 64), (5, 131), (5, 384), (768,), (2, 4096), (2, 4099), (2, 8200)])
def test_agrees_with_float64(run, shape, dtype):
    x = make_tensors(run, dtype, shape)[0] * 3 + 500
    assert_rounded_once(run("softmax", x=x), x.double().softmax(-1))
    assert_rounded_once(run("softmax", x=x, log=True), x.double().log_softmax(-1))


@pytest.mark.parametrize(("shape", "dtype"), [((700, 768), torch.bfloat16), ((2, 1 << 20), torch.float32)])
def test_large_inputs(run_natively, shape, dtype):
    (x,) = make_tensors(run_natively, dtype, shape)
    assert_rounded_once(run_natively("softmax", x=x), x.double().softmax(-1))


@pytest.mark.parametrize("dim", [0, -2, 2])
def test_any_dimension_of_a_view_and_the_epilogue(run, dim):
    x, out = make_tensors(run, torch.float16, (8, 3, 5), (5, 3, 16))
    x, previous = x.permute(2, 1, 0), out.clone()
    expected = x.double().softmax(dim)
    assert_rounded_once(run("softmax", x=x, dim=dim, out_dtype="float32"), expected)
    run("softmax", x=x, dim=dim, out=out[..., ::2], mode="add")
    assert_rounded_once(out[..., ::2], expected + previous[..., ::2])
    assert torch.equal(out[..., 1::2], previous[..., 1::2])
    run("softmax", x=x, dim=dim, out=x)
    assert_rounded_once(x, expected)


@pytest.mark.parametrize("padding", [0, 4100])
@pytest.mark.parametrize("log", [False, True])
def test_extreme_and_non_finite_logits(run, padding, log):
    inf, nan = math.inf, math.nan
    logits, probabilities = zip(
        ([-inf, -inf, -inf], [0, 0, 0]),
        ([-inf, -3e38, -3e38], [0, 0.5, 0.5]),
        ([3e38, -3e38, -inf], [1, 0, 0]),
        ([inf, 3e38, inf], [0.5, 0, 0.5]),
        ([1, inf, -inf], [0, 1, 0]),
        ([1, nan, inf], [nan] * 3),
        ([-inf, nan, -inf], [nan] * 3),
        strict=True,
    )
    x = torch.full((len(logits), padding + 3), -inf)
    columns = [padding // 2, -2, -1]
    x[:, columns] = torch.tensor(logits)
    result, expected = run("softmax", x=x.to(run.backend.device), log=log).cpu(), torch.tensor(probabilities)
    torch.testing.assert_close(result[:, columns], expected.log() if log else expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_tensors(run, shape):
    assert run("softmax", x=torch.zeros(shape, device=run.backend.device)).shape == shape


@pytest.mark.parametrize(
    ("x", "dim", "message"),
    [(torch.zeros(2, 3), 2, r"dim: got \[2\]"), (torch.zeros(2).int(), 0, "x: got int32; use float16")],
)
def test_invalid_calls_raise_spec_error(x, dim, message):
    with pytest.raises(SpecError, match=message):
        get_dispatcher("cpu")("softmax", x=x, dim=dim)
