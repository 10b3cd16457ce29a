from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.arrays import to_numpy, to_torch
from tests.kernels.conftest import GPU, get_dispatcher
from tilewire_kernels import SpecError, matmul
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.planning.call import CallSignature
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.runtime.blas import find_blas_call, find_int4_call
from tilewire_kernels.runtime.dispatch import Dispatcher
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

UNIT_ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


def list_dtypes(run):
    interpreted = run.backend.name != run.backend.device.type == "cpu"
    return [dtype for dtype in UNIT_ROUNDOFF if dtype != "bfloat16" or not interpreted]


def make_tensor(run, array, column_major=False):
    if column_major:
        return to_torch(array.swapaxes(-1, -2), run.backend.device).mT
    return to_torch(array, run.backend.device)


def assert_product(result, a, b, *addends, accumulator="float32", weights_roundoff=0.0):
    """Allow each element one rounding of the result, plus the accumulator's rounding error over its terms."""
    result = to_numpy(result)
    a, b, *addends = (array.astype(np.float64) for array in (a, b, *addends))
    expected, magnitude = a @ b + sum(addends), np.abs(a) @ np.abs(b) + sum(map(np.abs, addends))
    tolerance = UNIT_ROUNDOFF[result.dtype.name] * np.abs(expected) + 2.0**-24 * (result.dtype == np.float16)
    tolerance += 8 * UNIT_ROUNDOFF[accumulator] * magnitude + 3 * weights_roundoff * np.sqrt(a**2 @ b**2)
    assert result.shape == expected.shape
    assert (np.abs(result.astype(np.float64) - expected) <= tolerance).all()


@settings(max_examples=80)
@given(st.data(), st.sampled_from([0, 1, 8, 33, 72, 136]), *[st.sampled_from([0, 1, 8, 40, 67, 72, 136])] * 2)
def test_dense_products_with_every_epilogue(run, data, m, n, k):
    draw, rng = data.draw, np.random.default_rng(0)
    dtype = draw(st.sampled_from(list_dtypes(run)))
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 1, 2), (1, 2, 1))]
    a_batch, b_batch = draw(st.sampled_from(batches[: 5 if m < 40 else 2]))
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in ((*a_batch, m, k), (*b_batch, k, n)))
    shape = (*np.broadcast_shapes(a_batch, b_batch), m, n)
    arguments = {
        "a": make_tensor(run, a, draw(st.sampled_from([0, 0, 1]))),
        "b": make_tensor(run, b, draw(st.booleans())),
    }
    addends = []
    if bias_shape := draw(st.sampled_from([None, (n,), (m, 1), shape])):
        addends.append(rng.standard_normal(bias_shape).astype(draw(st.sampled_from([dtype, "float32", "float16"]))))
        arguments["bias"] = make_tensor(run, addends[0])
    out_dtype = draw(st.sampled_from([dtype, dtype, "float32", "float16", "float64"]))
    if mode := draw(st.sampled_from([None, None, "set", "add"])):
        old_values = rng.standard_normal(shape).astype(out_dtype)
        arguments |= {"out": make_tensor(run, old_values, draw(st.booleans())), "mode": mode}
        addends += [old_values] * (mode == "add")

    result = run("matmul", **arguments, out_dtype=out_dtype)

    assert_product(result, a, b, *addends, accumulator="float64" if dtype == "float64" else "float32")


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(("gpu_size", "default_size"), [(2056, 264), (1032, 136)])
def test_products_large_enough_for_the_larger_tiles(run, gpu_size, default_size, column_major):
    size = gpu_size if run.backend.device.type == "cuda" else default_size
    a, b, bias = (np.random.default_rng(1).standard_normal(s).astype("float16") for s in ((size, 72), (72, size), size))
    inputs = {"a": make_tensor(run, a), "b": make_tensor(run, b, column_major), "bias": make_tensor(run, bias)}
    assert_product(run("matmul", **inputs, out_dtype="float32"), a, b, bias)


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "n"), [((2, 1101, 1021), 1027), ((2200, 1024), 1027), ((9, 1021), 515), ((1, 999), 7)]
)
def test_unaligned_blas_products(run_on_gpu, a_shape, n, column_major):
    rng = np.random.default_rng(4)
    a, b, bias = (rng.standard_normal(shape).astype("float16") for shape in (a_shape, (a_shape[-1], n), n))
    inputs = {"a": make_tensor(run_on_gpu, a), "b": make_tensor(run_on_gpu, b, column_major)}
    assert_product(out := run_on_gpu("matmul", **inputs), a, b)
    assert out.is_contiguous()
    run_on_gpu("matmul", **inputs, bias=make_tensor(run_on_gpu, bias), out=out)
    assert_product(out, a, b, bias)


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(("a_shape", "n"), [((2, 21, 35), 19), ((40, 32), 19), ((3, 35), 16), ((1, 35), 19)])
def test_padded_and_unfused_blas_products_on_the_cpu(a_shape, n, column_major):
    rng, target = np.random.default_rng(5), Target.from_arch("sm_90")
    a, b, bias = (rng.standard_normal(shape).astype("float16") for shape in (a_shape, (a_shape[-1], n), n))
    inputs = {"a": torch.tensor(a), "b": torch.tensor(b.T.copy()).T if column_major else torch.tensor(b)}
    inputs["bias"], out = torch.tensor(bias), Destination(Layout.dense(DType.FLOAT16, (*a_shape[:-1], n)))
    layouts = tuple((name, StridedView.from_tensor(x).layout) for name, x in inputs.items())
    call = CallSignature("matmul", layouts, OPERATIONS["matmul"].options(), (("out", out),))
    low_limits = {"matmul.library": {"small_k": 0, "min_padded_dim": 16, "min_padded_multiply_adds": 0}}
    result = find_blas_call(call, target.with_tuning(low_limits)).run(*inputs.values())
    assert result.is_contiguous()
    assert_product(result, a, b, bias)


@pytest.mark.parametrize("with_bias", [False, True])
def test_float16_products_are_summed_in_float32(run, with_bias):
    # The sum over either half of K overflows float16, and BLAS would use split-K for this shape.
    k = 65536 if run.backend.device.type == "cuda" else 512
    a, b = np.full((8, k), 32, "float16"), np.repeat([[32] * 8, [-32] * 8], k // 2, 0).astype("float16")
    bias = make_tensor(run, np.ones(8, "float16")) if with_bias else None
    assert run("matmul", a=make_tensor(run, a), b=make_tensor(run, b), bias=bias).unique().tolist() == [with_bias]


@settings(max_examples=40)
@given(st.data(), st.sampled_from([(1,), (16,), (2, 3), (40,), (300,)]), st.sampled_from([16, 7, 272]))
def test_int4_weights(run, data, rows, n):
    draw, rng = data.draw, np.random.default_rng(2)
    dtype = draw(st.sampled_from(["float16", *list_dtypes(run)]))
    k, group_size = draw(
        st.sampled_from(
            [(384, 128), (512, 256), (96, 32), (30, 6), (6, 1), (192, 128), (384, 256), (200, 96), (10, 3), (64, 1000)]
        )
    )
    a, nibbles = rng.standard_normal((*rows, k)).astype(dtype), rng.integers(0, 16, (k, n), np.uint8)
    scales = rng.uniform(0.5, 2, (-(-k // group_size), n)).astype(draw(st.sampled_from([dtype, "float32", "float16"])))
    bias = rng.standard_normal(n).astype(dtype) * draw(st.sampled_from([0, 1]))
    packed = nibbles[0::2] | nibbles[1::2] << 4

    inputs = {"a": a, "b": packed, "b_scales": scales} | ({"bias": bias} if bias.any() else {})
    is_inferable = k % group_size == 0 and group_size.bit_count() == 1
    options = {} if is_inferable and draw(st.booleans()) else {"group_size": group_size}
    result = run("matmul", **{name: make_tensor(run, array) for name, array in inputs.items()}, **options)

    weights = (nibbles - 8.0) * scales.astype(np.float64).repeat(group_size, 0)[:k]
    assert_product(result, a, weights, bias, weights_roundoff=UNIT_ROUNDOFF[dtype])


@pytest.mark.parametrize("first_col", [0, 3])
def test_int4_weights_for_many_rows_from_views_and_into_out(run, first_col):
    rng = np.random.default_rng(6)
    a, nibbles = rng.standard_normal((2, 130, 192)).astype("float16"), rng.integers(0, 16, (192, 80), np.uint8)
    scales, bias = rng.uniform(0.5, 2, (3, 80)).astype("float16"), rng.standard_normal(80).astype("float16")
    stored = {"b_scales": scales, "bias": bias, "b": nibbles[0::2] | nibbles[1::2] << 4}
    inputs = {name: make_tensor(run, array)[..., first_col:] for name, array in stored.items()} | {
        "a": make_tensor(run, a)
    }
    weights = ((nibbles - 8.0) * scales.astype(np.float64).repeat(64, 0))[:, first_col:]
    out = run("matmul", **inputs)
    assert_product(out, a, weights, bias[first_col:], weights_roundoff=UNIT_ROUNDOFF["float16"])
    assert torch.equal(run("matmul", **inputs, out=torch.zeros_like(out)), out)


@pytest.mark.parametrize("row_count", [1, 130])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_int4_with_a_short_last_group(run, dtype, row_count):
    arrays = {"a": np.ones((row_count, 192), dtype), "b": np.full((96, 16), 0x99, "uint8")}
    arrays["b_scales"] = np.repeat([[1], [2]], 16, 1).astype(dtype)
    inputs = {name: make_tensor(run, array) for name, array in arrays.items()}
    assert run("matmul", **inputs, group_size=128).unique().tolist() == [128 * 1 + 64 * 2]
    assert run("matmul", **inputs, group_size=96).unique().tolist() == [96 * 1 + 96 * 2]
    with pytest.raises(SpecError, match="group_size: is required, because K = 192"):
        run("matmul", **inputs)


def make_out_of_range_int4(row_count, n, scale, scale_dtype):
    """Return inputs whose last column has weights outside the range of float16, but a product inside it."""
    rng = np.random.default_rng(7)
    a = (rng.standard_normal((row_count, 160)) * (1e-3 if scale > 1 else 1e3)).astype("float16")
    nibbles, scales = rng.integers(0, 16, (160, n), np.uint8), np.full((5, n), 2.0**-5, scale_dtype)
    scales[:, -1] = scale
    inputs = {"a": a, "b": nibbles[0::2] | nibbles[1::2] << 4, "b_scales": scales}
    return inputs, (nibbles - 8.0) * scales.astype(np.float64).repeat(32, 0)


@pytest.mark.parametrize("epilogue", ["none", "bias", "cast", "add"])
@pytest.mark.parametrize(("row_count", "n"), [(3, 16), (3, 7), (130, 80)])
@pytest.mark.parametrize(("scale", "scale_dtype"), [(3e4, "float16"), (1e5, "float32"), (1e-9, "float32")])
def test_int4_weights_outside_the_range_of_float16(run, scale, scale_dtype, row_count, n, epilogue):
    inputs, weights = make_out_of_range_int4(row_count, n, scale, scale_dtype)
    addend = np.full((row_count, n), 2.0**-12 * (epilogue in ("bias", "add")), "float16")
    arrays = inputs | {"bias": {"bias": addend[0]}, "add": {"out": addend}}.get(epilogue, {})
    options = {"cast": {"out_dtype": "float32"}, "add": {"mode": "add"}}.get(epilogue, {})
    result = run("matmul", **{name: make_tensor(run, array) for name, array in arrays.items()}, **options)
    assert_product(result, inputs["a"], weights, addend)


@pytest.mark.parametrize("with_out", [False, True])
def test_int4_through_blas_with_interpreted_kernels(with_out):
    backend = get_dispatcher("interpreter").backend
    inputs, weights = make_out_of_range_int4(130, 80, 3e4, "float16")
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    layouts = tuple((name, StridedView.from_tensor(x).layout) for name, x in tensors.items())
    outputs = (("out", Destination(Layout.dense(DType.FLOAT16, (130, 80)))),)

    def compile_call(call):
        views = {name: StridedView(torch.empty(0), layout) for name, layout in call.inputs}
        operation = replace(OPERATIONS["matmul"], name=call.operation)
        return backend.compile_call(operation, views, call.options, {name: out.layout for name, out in call.outputs})

    call = CallSignature("matmul", layouts, OPERATIONS["matmul"].options(), outputs)
    out = [torch.empty(130, 80, dtype=torch.float16)] * with_out
    result = find_int4_call(call, backend.target, compile_call).run(*tensors.values(), *out)
    assert_product(out[0] if with_out else result, inputs["a"], weights)


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("bias_shape", [(8,), (1, 8), ()])
@pytest.mark.parametrize("rows", [(1,), (2,), (40,), (2, 1), (2, 20)])
@pytest.mark.parametrize("k", [4, 512])
def test_bias_is_added_before_rounding_to_float16(run, k, rows, bias_shape, column_major):
    # The product, 2^16, overflows float16. Slicing makes the rows of `a` non-contiguous.
    a = make_tensor(run, np.full((*rows, k + 8), 2**16 // k, "float16"))[..., :k]
    b = make_tensor(run, np.ones((k, 8), "float16"), column_major)
    bias = make_tensor(run, np.full(bias_shape, -(2**15), "float16"))
    assert run("matmul", a=a, b=b, bias=bias).unique().tolist() == [2**15]
    out = make_tensor(run, np.full((*rows, 8), -(2**15), "float16"))
    assert run("matmul", a=a, b=b, out=out, mode="add").unique().tolist() == [2**15]


@pytest.mark.parametrize("kind", ["interpreter", GPU])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(("a_shape", "b_batch"), [((3, 200), ()), ((2, 1, 5, 192), (3,))])
def test_a_long_k_is_split(kind, dtype, a_shape, b_batch):
    backend, rng = get_dispatcher(kind).backend, np.random.default_rng(8)
    tuning = {"matmul.split_k": {"max_unsplit_k": 100, "chunk_k": 64}}
    run = Dispatcher(backend.with_target(backend.target.with_tuning(tuning)))
    a, b, bias = (rng.standard_normal(shape).astype(dtype) for shape in (a_shape, (*b_batch, a_shape[-1], 8), 8))
    inputs = {"a": make_tensor(run, a), "b": make_tensor(run, b), "bias": make_tensor(run, bias)}
    accumulator = "float64" if dtype == "float64" else "float32"
    assert_product(out := run("matmul", **inputs), a, b, bias, accumulator=accumulator)
    old_values = to_numpy(out)
    assert_product(run("matmul", **inputs, out=out, mode="add"), a, b, bias, old_values, accumulator=accumulator)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "is_accepted"),
    [
        ((8192, 8192), (8192, 32768), True),
        ((4096, 1, 8192), (8192, 8192), True),
        ((2**24, 3, 3), (2**24, 3, 3), True),
        ((1, 2**30), (2**30, 1), True),
        ((2**15, 1), (1, 2**15), True),
        ((2**15, 1, 1, 1), (2**15, 1, 1), False),
        ((2**13, 1, 1, 2**14), (2**13, 2**14, 1), False),
    ],
)
def test_the_cost_includes_padding_of_small_matrices(a_shape, b_shape, is_accepted):
    operation, cpu_limit = OPERATIONS["matmul"], 2**42
    arguments = (
        {"a": Layout.dense(DType.FLOAT32, a_shape), "b": Layout.dense(DType.FLOAT32, b_shape)},
        operation.options(),
    )
    flops = operation.count_flops(*arguments)
    assert flops <= cpu_limit
    assert (flops + operation.estimate_overhead(*arguments) <= cpu_limit) == is_accepted


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["dense", "padded", "int4"])
def test_blas_calls_can_be_captured_in_a_graph(path):
    m, n, k = (2200, 1027, 1021) if path == "padded" else (256, 256, 256)
    inputs = {"a": torch.zeros(m, k), "b": torch.randn(k, n), "bias": torch.randn(n)}
    inputs = {name: x.half().cuda() for name, x in inputs.items()}
    if path == "int4":
        inputs |= {"b": torch.randint(0, 256, (k // 2, n)).byte().cuda(), "b_scales": torch.rand(2, n).half().cuda()}
    matmul(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = matmul(**inputs)
    inputs["a"].normal_()
    graph.replay()
    assert torch.equal(result, matmul(**inputs))


def test_the_low_nibble_comes_first(run):
    inputs = {"a": np.array([[1.0, 100.0]], "float32"), "b": np.array([[0x9F]], "uint8"), "b_scales": np.array([[0.5]])}
    assert run("matmul", **{name: make_tensor(run, array) for name, array in inputs.items()}).tolist() == [[53.5]]


def test_out_may_alias_an_input(run):
    a = np.random.default_rng(3).standard_normal((136, 136), np.float32)
    square = make_tensor(run, a)
    assert_product(run("matmul", a=square, b=square, out=square), a, a)


def make_zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": make_zeros(4)}, r"a: got shape \[4\]; give at least two dimensions"),
        ({"b": make_zeros(5, 3)}, "b needs 4 rows"),
        ({"b": make_zeros(4, 3, dtype=torch.float16)}, "give both in one dtype"),
        ({"b": make_zeros(2, 3, dtype=torch.uint8)}, "add b_scales"),
        ({"a": make_zeros(2, 4, dtype=torch.int32)}, "a: got int32; use float16"),
        ({"a": make_zeros(2, 2, 4), "b": make_zeros(3, 4, 3)}, "must broadcast with a's"),
        ({"bias": make_zeros(2)}, r"bias: got shape \[2\]"),
        ({"b": make_zeros(4, 3, dtype=torch.uint8), "b_scales": make_zeros(1, 3)}, r"are \[2, N\]"),
        ({"b": make_zeros(2, 3, dtype=torch.uint8), "b_scales": make_zeros(3, 3)}, "group_size: is required"),
        ({"b": make_zeros(2, 3, dtype=torch.uint8), "b_scales": make_zeros(3)}, r"b_scales: got shape \[3\]"),
        ({"b": make_zeros(2, 3, dtype=torch.uint8), "b_scales": make_zeros(1, 3), "group_size": 3}, r"needs \[2, 3\]"),
        (
            {"b": make_zeros(2, 3, dtype=torch.uint8), "b_scales": make_zeros(1, 3), "group_size": 0},
            "group_size: got 0",
        ),
        ({"group_size": 4}, "group_size: got 4 without b_scales"),
    ],
)
def test_invalid_inputs_are_rejected(arguments, message):
    with pytest.raises(SpecError, match=message):
        matmul(**{"a": make_zeros(2, 4), "b": make_zeros(4, 3)} | arguments)
