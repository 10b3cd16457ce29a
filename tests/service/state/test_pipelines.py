import ml_dtypes
import numpy as np
import pytest

from tests.service.state.support import (
    PAGE_TOKENS,
    assert_cache_contents,
    assert_close,
    compute_reference,
    fill_quota,
    get_error_message,
    make_normal,
    make_qkv,
    read_resident_bytes,
)
from tilewire import Inline, Pipeline, Ref, errors
from tilewire.jobs.pipeline import parse_pipeline
from tilewire.jobs.types import ComputeJob
from tilewire_kernels.program.fusion import fuse_calls
from tilewire_kernels.program.shape_inference import infer_shapes
from tilewire_kernels.program.typed import Signature
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout


def test_the_response_uses_the_names_that_outputs_gives(http):
    steps = [
        {"name": "s", "matmul": {"a": [[1, 2]], "b": [[1, 0, 3], [0, 1, 1]]}},
        {"name": "t.0", "reduce": {"x": {"step": "s"}, "op": "topk", "k": 2, "dims": [1]}},
        {"name": "m", "reduce": {"x": {"step": "t.0", "output": "indices", "view": [{"reshape": [-1]}]}}},
    ]
    response = http.post("/v1/pipeline", json={"steps": steps, "outputs": ["m", "t.0.indices", "t.0", "s", "s.out"]})
    data = {name: tensor["data"] for name, tensor in response.json()["outputs"].items()}
    assert data == {"m": [3], "t.0.indices": [2, 1], "t.0": [5, 2], "s": [1, 2, 5], "s.out": [1, 2, 5]}
    assert http.post("/v1/pipeline", json={"steps": steps}).json()["outputs"]["out"]["data"] == [3]
    assert list(http.post("/v1/pipeline?outputs=s,m", json={"steps": steps}).json()["outputs"]) == ["s", "m"]


def test_intermediates_share_memory_without_overwriting_live_ones(client):
    """A random DAG whose results have many sizes and lifetimes."""
    rng, steps = np.random.default_rng(0), Pipeline()
    nodes = [(steps.copy(x := make_normal(0, 40, 8)), x.astype(np.float64))]
    for seed in range(1, 60):
        step, value = nodes[rng.integers(max(len(nodes) - 6, 0), len(nodes))]
        weights = make_normal(seed, value.shape[1], rng.integers(1, 200)) / np.float32(np.sqrt(value.shape[1]))
        nodes.append((steps.matmul(step, weights), value @ weights))
    for _ in range(3):
        results = client.pipeline(steps, *(step for step, _ in nodes[-8:]))
        for result, (_, expected) in zip(results, nodes[-8:], strict=True):
            assert_close(result, expected, 1e-4)


def test_a_step_may_be_typed_in_any_letter_case(http):
    response = http.post("/v1/pipeline", json={"Steps": [{"Name": "A", " Reduce": {"X": [1, 2]}}], "Outputs": ["A"]})
    assert response.json()["outputs"]["A"]["data"] == [3]


def test_a_step_sees_earlier_writes_and_its_own_output_stays_as_it_was(client):
    steps = Pipeline()
    first = steps.copy([1.0, 2.0], store_as="x")
    second = steps.copy([10.0], out=Ref("x")[1:], mode="add")
    steps.copy(first, out=Ref("x"), mode="add")
    total = steps.reduce(Ref("x"))
    assert [out.tolist() for out in client.pipeline(steps, first, second, total)] == [[1, 2], [12], 16]
    assert client.get_tensor("x").tolist() == [2, 14]


def test_consecutive_steps_can_append_to_one_cache(client):
    q, k, v = make_qkv(0, PAGE_TOKENS + 9)
    steps = Pipeline()
    parts = [
        steps.attention(q[:, :, cut], k[:, :, cut], v[:, :, cut], cache="c", position=cut.start, causal=True)
        for cut in (slice(0, 5), slice(5, PAGE_TOKENS + 9))
    ]
    again = steps.attention(q, cache="c", causal=True)
    *pieces, whole = client.pipeline(steps, *parts, again)
    assert_close(np.concatenate(pieces, 2), compute_reference(q, k, v, causal=True))
    assert_close(whole, compute_reference(q, k, v, causal=True))


@pytest.mark.parametrize(
    ("last_step", "error"),
    [
        (lambda steps: steps.copy(np.ones(1 << 20, np.uint8), store_as="large"), errors.OutOfMemory),
        (lambda steps: steps.attention(*make_qkv(2, 20 * PAGE_TOKENS), cache="c", position=3), errors.OutOfMemory),
        (lambda steps: steps.attention(*make_qkv(2, 1), cache="c", position=200), errors.Conflict),
        (lambda steps: steps.reduce(Ref("missing")), errors.NotFound),
        (lambda steps: steps.reduce(Ref("new"), dims=5), errors.Invalid),
        (lambda steps: steps.reduce(Ref("x"), dims=0, segments=[0, 99]), errors.Invalid),
    ],
)
def test_a_late_failure_undoes_every_earlier_step(stateful_service, client, last_step, error):
    x, (q, k, v) = make_normal(0, 4, 4), make_qkv(0, PAGE_TOKENS + 50)
    client.put_tensor("x", x)
    client.put_tensor("replaced", x, ttl_s=1000)
    client.attention(q, k, v, cache="c", position=0)
    client.fork_cache("fork", "c")
    client.attention(q[:, :, :9], k[:, :, :9], v[:, :, :9], cache="own", position=0)
    fill_quota(stateful_service, client, free_bytes=1 << 19)
    before = read_resident_bytes(stateful_service)

    steps = Pipeline()
    steps.copy(np.ones((2, 4), np.float32), out=Ref("x")[::-2], mode="add")
    steps.copy(Ref("x").permute(1, 0), out=Ref("x"))
    steps.copy([1], store_as="replaced")
    steps.copy([1], store_as="new")
    for cache, position in ("c", 100), ("fork", PAGE_TOKENS + 1), ("own", 2), ("new", 0):
        steps.attention(*make_qkv(1, 3), cache=cache, position=position)
    last_step(steps)
    with pytest.raises(error):
        client.pipeline(steps)

    listed = client.list_tensors()["tensors"]
    assert [(t["name"], bool(t["ttl_s"])) for t in listed] == [("filler", False), ("replaced", True), ("x", False)]
    assert [cache["name"] for cache in client.list_caches()["caches"]] == ["c", "fork", "own"]
    for name in "x", "replaced":
        np.testing.assert_array_equal(client.get_tensor(name), x)
    for name, length in ("c", None), ("fork", None), ("own", 9):
        assert_cache_contents(client, name, k[:, :, :length], v[:, :, :length])
    assert read_resident_bytes(stateful_service) == before


ONE = {"name": "a", "copy": {"x": [1]}}


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({}, "steps: is required"),
        ({"steps": []}, "at least 1"),
        ({"steps": [ONE], "output": ["a"]}, "output: got"),
        ({"steps": [ONE, ONE]}, "steps.1.name: got 'a', as in step 0"),
        ({"steps": [{"name": "a"}]}, "one of attention, "),
        ({"steps": [ONE | {"reduce": {}}]}, "one of attention, "),
        ({"steps": [{"copy": [1]}]}, "steps.0.copy: got [1]"),
        ({"steps": [{"name": "a", "copy": {"x": {"step": "a"}}}]}, "steps.a.copy.x.step: got 'a'"),
        ({"steps": [ONE, {"copy": {"x": {"step": "a", "output": "lse"}}}]}, "steps.1.copy.x: got output 'lse'"),
        ({"steps": [ONE, {"name": "b", "reduce": {"x": {"step": "a"}, "dims": 3}}]}, "steps.b.reduce.dims: got [3]"),
        ({"steps": [ONE], "outputs": ["b"]}, "outputs: got 'b'"),
        ({"steps": [ONE], "outputs": ["a.lse"]}, "that step has the outputs out"),
        ({"steps": [{"copy": {"x": [1]}}] * 65}, "--max-steps"),
    ],
)
def test_an_invalid_pipeline_names_the_invalid_step(http, request_, cause):
    assert cause in get_error_message(http.post("/v1/pipeline", json=request_), 422)


def test_a_step_outside_a_pipeline_is_rejected(http):
    assert "/v1/pipeline" in get_error_message(http.post("/v1/copy", json={"x": {"step": "a"}}), 422)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_product_and_its_segment_maxima_give_the_same_as_one_kernel(client, dim, dtype):
    offsets = np.cumsum(np.random.default_rng(0).integers(0, 80, 1500))
    # Small whole numbers, whose products every dtype holds exactly.
    corpus, query = (np.sign(make_normal(rows, rows, 40)).astype(dtype) for rows in (offsets[-1] + 3, 5))
    products = corpus.astype(float) @ query.astype(float).T
    expected = np.array([rows.max(0, initial=-np.inf) for rows in np.split(products, offsets)[1:-1]])
    client.put_tensor("total", np.ones(expected.T.shape if dim else expected.shape, np.float32))
    steps = Pipeline()
    resident, inline_query = steps.copy(corpus), Inline(query)
    sides = (inline_query, resident.permute(1, 0)) if dim else (resident, inline_query.permute(1, 0))
    best = steps.reduce(steps.matmul(*sides), "max", dim, segments=offsets)
    steps.reduce(steps.matmul(*sides), "max", dim - 2, segments=offsets, out=Ref("total"), mode="add")
    for result in client.pipeline(steps, best), client.get_tensor("total") - 1:
        np.testing.assert_array_equal((result.T if dim else result).astype(float), expected)


@pytest.mark.parametrize(
    ("product", "reduction", "outputs", "fuses"),
    [
        ({}, {}, ["m"], True),
        (
            {"a": {"ref": "b", "view": {"permute": [1, 0]}}, "b": {"ref": "a", "view": {"permute": [1, 0]}}},
            {"dims": 1},
            ["m"],
            True,
        ),
        ({}, {}, ["m", "s"], False),
        ({"store_as": "s"}, {}, ["m"], False),
        ({"bias": [1]}, {}, ["m"], False),
        ({"out_dtype": "int8"}, {}, ["m"], False),
        ({}, {"op": "min"}, ["m"], False),
        ({}, {"x": {"step": "s", "view": {"slice": [[None, None, -1]]}}}, ["m"], False),
    ],
)
def test_steps_are_fused_only_where_nothing_needs_the_product(product, reduction, outputs, fuses):
    product = {"a": {"ref": "a"}, "b": {"ref": "b"}} | product
    reduction = {"x": {"step": "s"}, "op": "max", "dims": 0, "segments": {"ref": "offsets"}} | reduction
    fields = {"steps": [{"name": "s", "matmul": product}, {"name": "m", "reduce": reduction}], "outputs": outputs}
    residents = {name: Layout.dense(DType.FLOAT16, shape) for name, shape in [("a", (60_000, 40)), ("b", (40, 5))]}
    residents["offsets"] = Layout.dense(DType.INT64, [1500])
    program, _, inputs = ComputeJob(*parse_pipeline(fields, {})[:2]).lowered
    typed = infer_shapes(program, Signature(inputs, tuple(residents[name] for name in program.resident_names)))
    external_slots = {layout.slot for layout in (*typed.outputs.values(), *(layout for _, layout, _ in typed.stored))}
    operations = [call.operation.name for call in fuse_calls(typed.calls, external_slots, typed.index_inputs)]
    assert operations == (["matmul.segment_max", "copy"] if fuses else ["matmul", "reduce"])
