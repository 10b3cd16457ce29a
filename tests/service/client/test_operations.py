"""Tensors and options, through both clients to a real service."""

import asyncio
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.service.v2.stock.cases import assert_close, list_cases
from tilewire import AsyncClient, Client, Inline, Ref, errors
from tilewire.client import operations
from tilewire.jobs.parse import get_extra_fields
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.dtypes import DType

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_every_operation(client):
    for operation, inputs, parameters, expected in list_cases():
        result = getattr(client, operation)(**inputs, **parameters)
        outputs = result._asdict() if len(expected) > 1 else {"out": result}
        assert list(outputs) == list(expected)
        for name, array in expected.items():
            assert_close(outputs[name], array)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_results_keep_the_tensor_type_and_bits(service, dtype, shape):
    numpy_dtype = np.dtype(getattr(ml_dtypes, dtype, dtype.value))
    bits = np.random.default_rng(0).integers(0, 2 if dtype == DType.BOOL else 256, (*shape, dtype.itemsize), np.uint8)
    array = bits.view(numpy_dtype).reshape(shape)
    tensor = torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype))
    with Client(service.url) as client:
        actual = client.copy(array.T)
        assert (actual.dtype, actual.shape, actual.tobytes()) == (numpy_dtype, shape[::-1], array.T.tobytes())
        assert actual.flags.writeable
        assert actual.flags.aligned
        actual = client.copy(tensor.t())
        assert (actual.dtype, actual.shape) == (tensor.dtype, shape[::-1])
        assert actual.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().tobytes() == array.T.tobytes()


@pytest.mark.parametrize(
    "x",
    [
        X[::-1, ::2],
        X[0, ::2],
        X.astype(">f4"),
        np.broadcast_to(X, (2, 4, 6)),
        np.float64(0.1),
        [[1, float("-inf")]],
        torch.ones(3, requires_grad=True),
        torch.arange(12.0)[5::2],
        torch.ones(1).expand(4),
        torch.tensor([1 + 2j]).conj().imag,
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_accepts_any_layout(client, x):
    assert client.copy(x).tolist() == (x if isinstance(x, list) else x.tolist())


def test_a_list_of_tensors_is_stacked(client):
    parts, lse = [torch.full((1, 2), value, dtype=torch.bfloat16) for value in (1, 3)], [torch.zeros(1)] * 2
    merged = client.merge(parts, lse).out
    assert (merged.dtype, merged.tolist()) == (torch.bfloat16, [[2, 2]])


class Table:
    """Like a pandas DataFrame, it converts to an array but has no `dtype`."""

    def __array__(self, dtype=None, copy=None):
        return np.array([[7, 8]])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([np.array([2**40 + 1])] * 2, "i8"), ([[np.array([0.1])] * 2] * 3, "f8"), ([[1, 2]], "f4"), (Table(), "i8")],
)
def test_a_value_converts_to_the_same_tensor_in_every_method(client, value, dtype):
    expected = np.asarray(value, dtype)
    client.put_tensor("x", value)
    for actual in client.copy(value), client.copy(Inline(value)[:]), client.get_tensor("x"):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_multiple_outputs_can_be_pickled(client):
    restored = pickle.loads(pickle.dumps(client.reduce(X, ["max", "min"])))
    assert (restored.max, restored.min) == (23, 0)


def test_options_that_compare_equal_are_cached_separately(client):
    assert client.reduce(X, dims=1).shape == (4,)
    with pytest.raises(errors.Invalid, match="got true; give a number"):
        client.reduce(X, dims=True)


def test_zero_keeps_its_sign(client):
    assert [np.signbit(client.copy(zero)) for zero in (0.0, -0.0)] == [False, True]


def test_options_can_be_numpy_and_torch_values(client):
    for dtype in np.float16, np.dtype("float16"), torch.half, "FP16":
        assert client.copy(X, out_dtype=dtype).dtype == np.float16
    for dims in np.int64(1), np.array([1]), torch.tensor([1]), range(1, 2), torch.Size([1]):
        assert np.array_equal(client.reduce(X, dims=dims, keepdim=None), X.sum(1))


def test_returns_selects_the_tensor_type(connect, service):
    assert isinstance(connect(service.url, returns="torch").copy(X), torch.Tensor)
    assert isinstance(connect(service.url, returns="numpy").copy(torch.ones(2)), np.ndarray)
    assert isinstance(connect(service.url).matmul(X, torch.ones(6, 2)), torch.Tensor)


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (Inline(X)[1:3, ::-2], X[1:3, ::-2]),
        (Inline(X).permute(1, 0).reshape((-1, 8)), X.T.reshape(-1, 8)),
        (Inline(X)[:1].broadcast(3, 6), np.tile(X[0], (3, 1))),
        (Inline(X).tile([3, 4], 3), X[3:, 4:]),
        (Inline(X).partition([2, 2], 1), X[:2, 3:]),
        (Inline(X).strided([3], [7], offset=1), X.ravel()[1:16:7]),
    ],
)
def test_views(client, view, expected):
    assert np.array_equal(client.copy(view), expected)


def test_errors_name_the_invalid_input(client):
    with pytest.raises(errors.Invalid, match=r"dims: got \[2\]; a tensor of rank 2"):
        client.reduce(X, "sum", 2)
    with pytest.raises(errors.Invalid, match="copy has no such option"):
        client.copy(X, permuet=[1, 0])
    with pytest.raises(errors.Invalid, match="x: got complex64; the dtypes are"):
        client.copy(X.astype(np.complex64))
    with pytest.raises(errors.Invalid, match=r"b: got torch\.uint16; the dtypes are"):
        client.matmul(X, torch.ones(2, dtype=torch.uint16))
    with pytest.raises(errors.Invalid, match="attn_mask: attention has no such input; it takes q, k, v, mask"):
        client.attention(X, X, X, attn_mask=np.ones((512, 512), bool))
    with pytest.raises(errors.Invalid, match="x: got a masked array"):
        client.reduce(np.ma.masked_less(X, 3))
    with pytest.raises(errors.Invalid, match="x: got a list of tensors that do not stack"):
        client.copy([X, X.T])
    with pytest.raises(errors.Invalid, match="x: got rank 9"):
        client.copy(np.zeros([1] * 9))
    with pytest.raises(errors.Invalid, match="got set where a tensor, a number"):
        client.reduce(X, dims={0, 1})
    with pytest.raises(errors.Invalid, match=r"dtype: got torch\.complex64; the dtypes are"):
        client.copy(X, out_dtype=torch.complex64)
    with pytest.raises(errors.Invalid, match="out: got a local tensor"):
        client.copy(X, out=X)
    with pytest.raises(errors.Invalid, match="name: got ndarray"):
        client.put_tensor(X, "x")
    with pytest.raises(errors.TimedOut, match=r"timeout_s: .* never ran"):
        client.copy(X, timeout_s=1e-9)
    with pytest.raises(TypeError, match="a view takes slices"):
        Ref("x")[3]


@pytest.mark.parametrize("name", OPERATIONS)
def test_typed_options_match_the_service(name):
    operation = OPERATIONS[name]
    models = (operation.options, *get_extra_fields(operation))
    typed = getattr(operations, f"{name.title()}Options", operations.Options).__optional_keys__
    positional = set(getattr(Client, name).__annotations__) - {"options", "return"}
    assert typed | positional == {"timeout_s", *operation.inputs, *(f for model in models for f in model.model_fields)}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_the_only_large_allocation_is_the_result(client, convert):
    x = convert(np.random.default_rng(0).random(2 << 20))
    tracemalloc.start()
    try:
        result = client.copy(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (result == x).all()
    assert x.nbytes < peak < 1.1 * x.nbytes


def test_threads_and_tasks_that_share_a_client_get_their_own_results(service):
    inputs = [np.full(1 + index * 997 % 30_000, index, np.int32) for index in range(600)]

    async def copy_concurrently():
        async with AsyncClient(service.url, retries=0) as client:
            return await asyncio.gather(*map(client.copy, inputs))

    with Client(service.url, retries=0) as client, ThreadPoolExecutor(8) as threads:
        for results in list(threads.map(client.copy, inputs)), asyncio.run(copy_concurrently()):
            assert all(map(np.array_equal, results, inputs))


def test_the_client_imports_no_large_library(service):
    script = f"""
import sys, tilewire
assert "numpy" not in sys.modules
import numpy
assert tilewire.Client({service.url!r}).reduce(numpy.ones(3), out_dtype="bf16") == 3
assert not {{"torch", "triton", "fastapi", "uvicorn"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "tilewire", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in process.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "torch", "triton", "fastapi"}
