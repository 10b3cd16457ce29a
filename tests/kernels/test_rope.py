import math

import pytest
import torch

from tilewire_kernels import SpecError, rope

each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def compute_reference(x, cos, sin, interleaved):
    x, cos, sin = x.double(), cos.double(), sin.double()
    rotary_dim = x.shape[-1] if cos.shape[-1] == 1 else cos.shape[-1]
    column = torch.arange(rotary_dim, device=x.device)
    partner = column ^ 1 if interleaved else (column + rotary_dim // 2) % rotary_dim
    rotated = x[..., column] * cos + (column - partner).sign() * x[..., partner] * sin
    return torch.cat([rotated, x[..., rotary_dim:]], -1)


def check_against_float64(run, x, cos, sin, interleaved):
    result = run("rope", x=x, cos=cos, sin=sin, interleaved=interleaved)
    assert result.dtype == x.dtype
    expected, atol = compute_reference(x, cos, sin, interleaved), 1e-14 if x.dtype == torch.float64 else 1e-6
    torch.testing.assert_close(result.double(), expected, rtol=torch.finfo(x.dtype).eps / 2, atol=atol)


def make_tensors(run, dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64).to(run.backend.device, dtype) for shape in shapes]


@each_pairing
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_agrees_with_float64(run, dtype, interleaved):
    for table_shape in (5, 32), (2, 1, 5, 16), (5, 6), (5, 1), (0,):
        x, cos, sin = make_tensors(run, dtype, (2, 3, 5, 32), table_shape, table_shape)
        check_against_float64(run, x, cos, sin, interleaved)


@each_pairing
def test_views_and_mixed_dtypes(run, interleaved):
    x, cos, sin = make_tensors(run, torch.float32, (2, 5, 3, 64), (5, 32), (5, 32))
    for view in x.half()[..., 32:], x[..., 1:33], x[..., ::2], x[:0]:
        check_against_float64(run, view.transpose(1, 2), cos, sin, interleaved)
    check_against_float64(run, x[0, :, 0], cos.half(), sin[:, :1], interleaved)


@each_pairing
def test_bfloat16(run_natively, interleaved):
    x, cos, sin = make_tensors(run_natively, torch.bfloat16, (3, 5, 64), (5, 64), (5, 64))
    for dtype in torch.bfloat16, torch.float32:
        check_against_float64(run_natively, x, cos.to(dtype), sin.to(dtype), interleaved)


def test_a_product_that_overflows_does_not_affect_a_sum_that_fits(run):
    x = torch.tensor([[2.0**127, 2.0**127], [math.inf, 1]], device=run.backend.device)
    cos, sin = torch.tensor([[3.0, 3.0], [2.0, -2.0]], device=x.device)
    assert run("rope", x=x, cos=cos, sin=sin).tolist() == [[2.0**127, 2.0**127], [math.inf, -math.inf]]


def test_the_epilogue(run):
    x, cos, sin = make_tensors(run, torch.float16, (5, 24), (5, 16), (5, 16))
    expected = compute_reference(x, cos, sin, False)
    torch.testing.assert_close(run("rope", x=x, cos=cos, sin=sin, out_dtype="float32"), expected.float())
    for dtype in torch.float16, torch.int32:
        out = run("rope", x=x, cos=cos, sin=sin, out=torch.full_like(x, 3, dtype=dtype), mode="add")
        torch.testing.assert_close(out, (expected + 3).to(dtype))
    torch.testing.assert_close(run("rope", x=x, cos=cos, sin=sin, out=x), expected.half())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 8), (3, 10), (3, 10)], r"cos: got shape \[3, 10\]; it must broadcast to \[3, 8\]"),
        ([(3, 8), (3, 4), (3, 8)], r"sin: got shape \[3, 8\]; it must broadcast to \[3, 4\]"),
        ([(3, 8), (2, 8), (3, 8)], r"cos: got shape \[2, 8\]"),
        ([(3, 8), (3, 3), (3, 3)], "cos: got 3 columns to rotate"),
        ([(), (), ()], r"x: got shape \[\]"),
    ],
)
def test_invalid_calls_raise_spec_error(shapes, message):
    with pytest.raises(SpecError, match=message):
        rope(*map(torch.zeros, shapes))
