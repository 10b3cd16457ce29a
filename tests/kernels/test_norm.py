import math

import pytest
import torch

from tests.kernels.conftest import get_dispatcher
from tilewire_kernels import SpecError

OPS = ["rms", "layer", "l2"]


def _compute_reference(x, op, eps, weight=1, bias=0):
    x = x.double()
    if op == "l2":
        return x / x.norm(dim=-1, keepdim=True).clamp(min=eps) * weight + bias
    if op == "layer":
        x = x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


def assert_rounded_once(result, expected):
    """Allow half an ulp of each element, and a few accumulator ulps of its row's maximum."""
    limits, expected = torch.finfo(result.dtype), expected.cpu()
    accumulator_error = (4e-15 if result.dtype == torch.float64 else 6e-7) * expected.abs().amax(-1, keepdim=True)
    bound = limits.eps / 2 * expected.abs().clamp(min=limits.tiny) + accumulator_error
    assert result.shape == expected.shape
    assert ((result.cpu().double() - expected).abs() <= bound).all()


def make_tensors(run, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(run.backend.device, dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("rms", (3, 1)),
        ("layer", (2, 3, 64)),
        ("l2", (5, 131)),
        ("rms", (5, 384)),
        ("layer", (768,)),
        ("l2", (2, 4096)),
        ("layer", (2, 4099)),
        ("rms", (2, 8200)),
    ],
)
def test_agrees_with_float64(run, op, shape, dtype):
    x, residual, weight, bias = make_tensors(run, dtype, shape, shape, shape[-1:], shape[-1:])
    assert_rounded_once(run("norm", x=x, op=op, eps=0.01), _compute_reference(x, op, 0.01))
    results = run("norm", x=x, op=op, eps=0.01, residual=residual, weight=weight, bias=bias)
    assert torch.equal(results.sum, x + residual)
    assert_rounded_once(results.out, _compute_reference(x.double() + residual, op, 0.01, weight, bias))


@pytest.mark.parametrize("op", OPS)
def test_bfloat16_rows_in_several_cpu_blocks(run_natively, op):
    x, weight = make_tensors(run_natively, torch.bfloat16, (700, 768), (768,))
    result = run_natively("norm", x=x, weight=weight, op=op, eps=1e-6)
    assert_rounded_once(result, _compute_reference(x, op, 1e-6, weight))


@pytest.mark.parametrize(("op", "eps"), [("rms", 2**-23), ("layer", 1e-5), ("l2", 1e-12)])
def test_the_default_eps_is_that_of_pytorch(run, op, eps):
    x = make_tensors(run, torch.float32, (2, 8))[0] * 1e-14
    assert_rounded_once(run("norm", x=x, op=op), _compute_reference(x, op, eps))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize("row_length", [24, 2051])
def test_squares_neither_overflow_nor_underflow(run, op, eps, row_length):
    (x,) = make_tensors(run, torch.float32, (4, row_length))
    x *= x.new_tensor([[3e19], [3e-30], [5e37], [1e-41 if eps == 0 else 1]])
    assert_rounded_once(run("norm", x=x, op=op, eps=eps), _compute_reference(x, op, eps))


@pytest.mark.parametrize("op", OPS)
def test_float64_squares_neither_overflow_nor_underflow(run, op):
    (x,) = make_tensors(run, torch.float64, (2, 9))
    result = run("norm", x=x * x.new_tensor([[2.0**1020], [2.0**-1000]]), op=op, eps=0)
    assert_rounded_once(result, _compute_reference(x, op, 0))


@pytest.mark.parametrize("row_length", [24, 2051])
def test_a_residual_sum_that_overflows_is_still_normalized(run, row_length):
    (x,) = make_tensors(run, torch.float32, (2, row_length))
    x[0] *= 3e38 / x[0].abs().max()
    results = run("norm", x=x, residual=x, op="layer")
    assert torch.equal(results.sum, x + x)
    assert_rounded_once(results.out, _compute_reference(2 * x.double(), "layer", 1e-5))


@pytest.mark.parametrize("row_length", [7, 768, 2051])
def test_a_large_mean_does_not_round_the_deviations(run, row_length):
    (x,) = make_tensors(run, torch.float32, (3, row_length))
    x += x.new_tensor([[30], [1e4], [1e7]])
    assert_rounded_once(run("norm", x=x, op="layer"), _compute_reference(x, "layer", 1e-5))
    constant = x.new_tensor([[0.1], [3e19], [-3.3e38]]).repeat(1, row_length)
    assert not run("norm", x=constant, op="layer").any()


@pytest.mark.parametrize("op", OPS)
def test_zeros_give_zeros_and_non_finite_values_stay_in_their_row(run, op):
    x = torch.tensor([[0, 0], [math.nan, 1], [math.inf, 1], [3, 4]], device=run.backend.device)
    expected = _compute_reference(x, op, 1e-30).float()
    torch.testing.assert_close(run("norm", x=x, op=op, eps=0), expected, equal_nan=True)


def test_views_mixed_dtypes_and_the_epilogue(run):
    x, residual, out = make_tensors(run, torch.float16, (24, 3, 2), (3, 24), (2, 3, 48))
    x, (weight,) = x.permute(2, 1, 0), make_tensors(run, torch.float32, (48,))
    expected = _compute_reference(x.double() + residual, "rms", 0, weight[::2])
    arguments = {"x": x, "residual": residual, "weight": weight[::2], "eps": 0}
    results = run("norm", **arguments, out_dtype="float32")
    assert (results.out.dtype, results.sum.dtype) == (torch.float32, torch.float16)
    assert_rounded_once(results.out, expected)
    previous = out.clone()
    run("norm", **arguments, out={"out": out[..., ::2]}, mode="add")
    assert_rounded_once(out[..., ::2], expected + previous[..., ::2])
    assert torch.equal(out[..., 1::2], previous[..., 1::2])


def test_outputs_may_overwrite_the_inputs(run):
    (buffer,) = make_tensors(run, torch.float16, (3, 40))
    x, residual, previous = buffer[:, 1:17], buffer[:, 24:], buffer.double()
    run("norm", x=x, residual=residual, eps=0, out={"out": x, "sum": residual})
    total = previous[:, 1:17] + previous[:, 24:]
    assert_rounded_once(x, _compute_reference(total, "rms", 0))
    assert_rounded_once(residual, total)
    assert torch.equal(buffer[:, 17:24].double(), previous[:, 17:24])


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_tensors(run, shape):
    assert run("norm", x=torch.zeros(shape, device=run.backend.device)).shape == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(())}, r"x: got shape \[\]"),
        ({"x": torch.zeros(2).long()}, "x: got int64; use float16"),
        ({"weight": torch.zeros(2)}, r"weight: got shape \[2\]; it must broadcast to x's shape \[2, 3\]"),
        ({"residual": torch.zeros(2, 2, 3)}, "residual: got shape"),
        ({"eps": -1}, "eps: "),
        ({"op": "batch"}, "op: "),
    ],
)
def test_invalid_calls_raise_spec_error(arguments, message):
    with pytest.raises(SpecError, match=message):
        get_dispatcher("cpu")("norm", **{"x": torch.zeros(2, 3)} | arguments)
