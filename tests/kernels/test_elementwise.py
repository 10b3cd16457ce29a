import math
from itertools import product

import numpy as np
import pytest
import torch

from tilewire_kernels import SpecError, elementwise
from tilewire_kernels.ops.elementwise import indexing
from tilewire_kernels.ops.elementwise.spec import BINARY_OPS, UNARY_OPS

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
REFERENCES = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (torch.erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}
SPECIAL_VALUES = [0.0, -0.0, 1, -1, 2, -3, 0.5, -6, -90, 88, 1e-40, 6e4, 3e38, math.inf, -math.inf, math.nan]


def run_elementwise(run, op, *operands, **options):
    moved = [x.to(run.backend.device) if isinstance(x, torch.Tensor) else x for x in operands]
    return run("elementwise", **dict(zip("abc", moved, strict=False)), op=op, **options).cpu()


def check_against_float64(run, op, *operands):
    result = run_elementwise(run, op, *operands)
    expected = (REFERENCES.get(op) or getattr(torch, op))(*(x.double() for x in operands))
    dtype = torch.bool if expected.dtype == torch.bool else operands[0].dtype
    limits = torch.finfo(operands[0].dtype)
    # The tail of gelu magnifies the rounding of its argument.
    rtol = limits.eps * (1 if limits.bits == 16 else 64 if "gelu" in op else 4)
    atol = 2 * limits.smallest_normal * limits.eps
    torch.testing.assert_close(
        result, expected.to(dtype), rtol=rtol, atol=atol, equal_nan=True, msg=f"{op}: {{}}".format
    )


def check_every_op(run, dtype, size):
    torch.manual_seed(0)
    x = torch.cat([torch.tensor(SPECIAL_VALUES), torch.randn(size - len(SPECIAL_VALUES)) * 2]).to(dtype)
    for op in UNARY_OPS:
        check_against_float64(run, op, x)
    for op in BINARY_OPS:
        check_against_float64(run, op, x[:16, None], x)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 32), (torch.float32, 32), (torch.float32, 31), (torch.float64, 31)], ids=str
)
def test_every_op_agrees_with_float64(run, dtype, size):
    check_every_op(run, dtype, size)


@pytest.mark.parametrize("size", [32, 31])
def test_every_op_in_bfloat16(run_natively, size):
    check_every_op(run_natively, torch.bfloat16, size)


def test_integer_ops_are_exact(run):
    a, b = torch.tensor([0, 1, -1, 2, -7, 2**53 + 1, -(2**63)])[:, None], torch.tensor([0, 1, -1, -2, 3, 62, 2**53])
    for op in set(BINARY_OPS) - {"div"}:
        assert torch.equal(run_elementwise(run, op, a, b), getattr(torch, op)(a, b)), op
    for op in "neg", "abs", "relu":
        assert torch.equal(run_elementwise(run, op, a), getattr(torch, op)(a)), op
    torch.testing.assert_close(run_elementwise(run, "div", a, b), a / b, equal_nan=True)
    assert run_elementwise(run, "add", torch.tensor([127], dtype=torch.int8), 1).tolist() == [-128]
    assert run_elementwise(run, "add", torch.tensor([127], dtype=torch.int8), 1, out_dtype="int32").tolist() == [128]
    assert run_elementwise(run, "add", torch.tensor([True, False]), True, out_dtype="int32").tolist() == [1, 1]


def test_dtypes_are_promoted_as_in_pytorch():
    operands = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((), (1,))] + [1, 1.0, True]
    for a, b in product(operands, repeat=2):
        expected = torch.tensor(1, dtype=torch.result_type(a, b))
        torch.testing.assert_close(elementwise(a, b, op="mul").reshape(()), expected)


def test_mixed_dtypes(run):
    a, b = torch.arange(-4, 12), torch.linspace(0, 7.5, 16)
    for first, second in (torch.int32, torch.float16), (torch.float16, torch.float32), (torch.int8, torch.uint8):
        for op in "mul", "lt":
            expected = getattr(torch, op)(a.to(first), b.to(second))
            torch.testing.assert_close(run_elementwise(run, op, a.to(first), b.to(second)), expected, rtol=0, atol=0)
    assert run_elementwise(run, "neg", b[:3].to(torch.float8_e4m3fn)).float().tolist() == [0, -0.5, -1]


def test_numbers_keep_their_type_and_precision(run):
    ones = torch.ones(8, dtype=torch.int32)
    for number in 1, 1.0, True, np.float32(1):
        assert run_elementwise(run, "add", ones, number).dtype == (ones + number).dtype
    assert [run_elementwise(run, "div", ones, zero)[0] for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    assert run_elementwise(run, "sub", 2**62 + 2, ones.long())[0] == 2**62 + 1
    assert run_elementwise(run, "mul", ones.double(), 0.1)[0].item() == 0.1
    assert run_elementwise(run, "mul", ones.half() / 1024, 2**20)[0] == 1024
    assert run_elementwise(run, "mul", ones * 2.0**-100, 2.0**200)[0] == 2.0**100
    assert run_elementwise(run, "eq", ones.half() / 10, 0.1).all()
    assert run_elementwise(run, "lt", ones.byte() * 200, 300).all()
    assert run_elementwise(run, "pow", ones * -3.0, 2)[0] == 9
    assert run_elementwise(run, "neg", ones * 0.0).signbit().all()


@pytest.mark.parametrize("width", [16, 5])
def test_where(run, width):
    torch.manual_seed(0)
    x = torch.randn(3, width).half()
    for condition in x > 0, x[:, :1] > 0:
        for b, c in (x, x[0]), (x, -math.inf), (0.0, 1.5), (x.int(), 7):
            torch.testing.assert_close(run_elementwise(run, "where", condition, b, c), torch.where(condition, b, c))
    assert torch.equal(run_elementwise(run, "where", False, 1, x), x)


def test_views_and_broadcasting(run):
    torch.manual_seed(0)
    x = torch.randn(4, 6, 40, device=run.backend.device)
    high_rank = x.flatten()[:256].view([2] * 8)
    pairs = [(x, x[0, 0]), (x[..., 1:33], x[..., 8:]), (x[..., ::2], x[:, :1, :20]), (x[..., :8], x[:, :, 3:4])]
    pairs += [(x[:, :4].transpose(0, 1), x[:, 2:]), (high_rank.permute(*range(7, -1, -1)), high_rank)]
    pairs += [(x[0, 0, 0], x[1, 1, 1]), (x[:0], x[0])]
    for a, b in pairs:
        assert torch.equal(run_elementwise(run, "sub", a, b), (a - b).cpu())


def test_large_problems_are_split_and_transposed_operands_are_copied(run, monkeypatch):
    monkeypatch.setattr(indexing, "MAX_LAUNCH_ELEMENTS", 1000)
    monkeypatch.setattr("tilewire_kernels.ops.elementwise.plan._MIN_LARGE_ELEMENTS", 100)
    x = torch.arange(43.0 * 43, device=run.backend.device).view(43, 43)
    for other in x.T, x[0]:
        assert torch.equal(run_elementwise(run, "sub", x, other), (x - other).cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16], ids=str)
def test_the_epilogue(run, dtype):
    x = torch.arange(2000, 2032, device=run.backend.device).half().view(2, 16)
    assert torch.equal(run_elementwise(run, "mul", x, 3, out_dtype=dtype), (x.cpu().double() * 3).to(dtype))
    out = torch.ones(2, 32, dtype=dtype, device=x.device)
    run_elementwise(run, "add", x, x[0], out=out[:, ::2], mode="add")
    assert torch.equal(out[:, ::2].double(), x.double() + x[0] + 1)
    assert (out[:, 1::2] == 1).all()
    expected = x - x[0]
    run_elementwise(run, "sub", x, x[0], out=x)
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("add", [torch.ones(2)], "b: is required; op add takes a, b"),
        ("neg", [None], "a: is required"),
        ("neg", [torch.ones(2), 1], "b: was given; op neg takes a"),
        ("erf", [torch.ones(2)], "op: got 'erf'"),
        ("add", [torch.ones(2), torch.ones(3)], r"b: got shape \[3\]; to broadcast with \[2\]"),
        ("add", [torch.ones(2), "one"], "b: got 'one'; give a tensor or a number"),
        ("add", [torch.ones(2), 2**63], "b: got 9223372036854775808, which int64 cannot hold"),
        ("where", [torch.ones(2), 1, 2], "a: got float32; the condition of where must be bool"),
        ("sub", [torch.ones(2).bool(), True], "a: got bool"),
        ("pow", [torch.ones(2).int(), -1], "b: got -1; an integer has no negative integer power"),
        ("maximum", [torch.ones(2).byte(), 300], "b: got 300; the result is uint8"),
    ],
)
def test_invalid_calls_raise_spec_error(op, operands, message):
    with pytest.raises(SpecError, match=message):
        elementwise(*operands, op=op)
