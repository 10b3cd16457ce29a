"""JSON and safetensors on /v1, as users and libraries write them."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load, save

from tilewire_kernels.specs.dtypes import DType

X = np.arange(6, dtype="f4").reshape(2, 3)
SAFETENSORS = {"Accept": "application/x-safetensors"}


def get_output(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"]["out"]


def build_safetensors(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 51)])
def test_every_dtype_keeps_its_bits_in_both_formats(service, dtype, shape):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2 if dtype == "bool" else 256, (math.prod(shape), dtype.itemsize), generator=generator)
    x = bits.byte().flatten().view(getattr(torch, dtype)).reshape(shape)
    body = safetensors.torch.save({"x": x})
    as_json = get_output(service.http.post("/v1/copy", content=body, headers={"Accept": "application/json"}))
    assert (as_json["dtype"], as_json["shape"]) == (dtype, list(shape))
    for request in ({"content": body}, {"json": {"x": as_json}}):
        out = safetensors.torch.load(service.http.post("/v1/copy", headers=SAFETENSORS, **request).content)["out"]
        assert (out.dtype, out.shape) == (x.dtype, x.shape)
        wide = torch.float64 if dtype.is_float else torch.int64
        torch.testing.assert_close(out.to(wide), x.to(wide), rtol=0, atol=0, equal_nan=True)


def test_attention_matches_float64_and_reports_its_stages(service):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 37, 16), np.float32)
    scores = np.where(np.tri(37), np.exp(q.astype("f8") @ k.transpose(0, 2, 1) / 4), 0)
    response = service.http.post("/v1/attention?causal=True&return_lse=1", content=save({"q": q, "k": k, "v": v}))
    outputs = load(response.content)
    np.testing.assert_allclose(outputs["out"], scores / scores.sum(-1, keepdims=True) @ v, atol=1e-5)
    np.testing.assert_allclose(outputs["lse"], np.log(scores.sum(-1)), atol=1e-5)
    stages = [entry.split(";")[0] for entry in response.headers["server-timing"].split(", ")]
    assert stages == ["receive", "queue", "upload", "kernel", "download"]
    for stage in (*stages, "send"):
        assert (
            service.read_metric("tilewire_stage_duration_seconds_bucket", op="attention", stage=stage, le="+Inf") >= 1
        )
    assert 'le="5e-05"' in service.http.get("/metrics").text


SUM = {"x": X.tolist(), "dims": [1]}


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("", json.dumps(SUM, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
        ("", json.dumps(SUM).encode("utf-16")),
        (
            "",
            json.dumps({"x": {"dtype": " FP32", "shape": [2, 3], "data": X.ravel().tolist()}, "dims": 1, "op": "SUM"}),
        ),
        ("?dims=1&dims=[1]", json.dumps(SUM)),
        ("/?Dims=1&Out-Dtype=FP32", json.dumps({"X": {"Data": X.tolist()}, " Op": "Sum"})),
        ("?dims=1", save({"X": X})),
        ("?op=sum&dims=-1", save({"x": X}, {"format": "pt", "op": "sum"})),
        ("", save({"mine": X}, {"request": json.dumps({"x": {"body": "mine"}, "dims": [1]})})),
        ("?dims=0", save({"x": X}, {"Request": json.dumps({"x": {"View": [{"permute": [1, 0]}]}})})),
        ("?dims=1", build_safetensors({"x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}, X.tobytes())),
    ],
    ids=["windows", "utf-16", "flat", "repeated", "names", "file-names", "query", "metadata", "view", "misaligned"],
)
def test_every_spelling_of_a_request_gives_the_same_result(service, query, body):
    headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
    response = service.http.post(f"/v1/reduce{query}", content=body, headers=headers)
    assert get_output(response) == {"dtype": "float32", "shape": [2], "data": [3, 12]}


def test_non_finite_values_are_accepted_bare_or_quoted_and_returned_quoted(service):
    response = service.http.post("/v1/copy", content='{"x": [NaN, "NaN", 0.1, Infinity, "-Infinity"]}')
    assert get_output(response)["data"] == ["NaN", "NaN", 0.1, "Infinity", "-Infinity"]


def test_the_dtype_of_a_bare_list_of_booleans_or_indices_is_inferred(service):
    request = {"q": [[[[0]]]], "k": [[[[0], [0], [0]]]], "v": [[[[1], [2], [9]]]], "mask": [False, True, True]}
    assert get_output(service.http.post("/v1/attention?kv_len=2", json=request))["data"] == [2]


def test_a_mask_of_zeros_and_ones_requires_a_dtype(service):
    def post_attention(mask):
        return service.http.post("/v1/attention", json={"q": [[0]], "k": [[0], [0]], "v": [[0], [1]], "mask": mask})

    assert "mask: got only 0 and 1" in post_attention([0, 1]).json()["error"]
    assert get_output(post_attention({"data": [0, 1], "dtype": "bool"}))["data"] == [1]
    assert get_output(post_attention({"data": [0, 1], "dtype": "float32"}))["data"] == pytest.approx(
        [1 / (1 + 1 / math.e)]
    )
    assert get_output(post_attention([0, 0]))["data"] == [0.5]


@pytest.mark.parametrize(
    ("query", "body", "status", "message"),
    [
        ("", "", 422, "x: is required"),
        ("", "{'x': [1]}", 400, "a JSON object or a safetensors file"),
        ("", b"PK\3\4 and so on", 400, "is a .pt or .npz archive"),
        ("", '{"x": "weights"}', 422, '{"ref": name}'),
        ("", '{"x": {"ref": "w", "slice": []}}', 422, "x.slice: got a field that is not among view, ref"),
        ("", "[1, 2]", 422, "got a JSON list"),
        ("", '{"x": [1, null]}', 422, "x: got null"),
        ("", '{"x": ["1.5"]}', 422, 'x: got "1.5"'),
        ("", '{"x": [[1, 2], [3]]}', 422, "unequal length"),
        ("", '{"x": {"data": [1, 2, 3], "shape": [2, 2]}}', 422, "takes 4 values"),
        ("", '{"x": {"data": [[1, 2, 3], [4, 5, 6]], "shape": [3, 2]}}', 422, "got data of shape [2, 3]"),
        ("", '{"x": {"data": [1.5], "dtype": "int32"}}', 422, "whole numbers"),
        ("", '{"x": {"data": [128], "dtype": "int8"}}', 422, "from -128 to 127"),
        ("", '{"x": {"data": [1e5], "dtype": "float16"}}', 422, "float16 cannot hold"),
        ("", '{"x": {"data": [1], "dtype": "complex64"}}', 422, "x.dtype: got 'complex64'"),
        ("", '{"x": [1], "axis": 0}', 422, "axis: reduce has no such option"),
        ("", '{"x": [1], "op": "sum", "op": "max"}', 422, "op: is given twice"),
        ("?op=max", '{"x": [1], "op": "sum"}', 422, "op: is given twice"),
        ("?op=max&op=min", save({"x": X}), 422, "op: is given twice"),
        ("", '{"x": [1], "X": [2]}', 422, "x: is given twice"),
        ("", save({"x": X, "X": X}), 422, "is given twice"),
        ("", save({"x": X}, {"op": "max"}), 422, "op: is a key of the file's metadata"),
        ("?dims=", save({"x": X}), 422, "dims: has no value"),
        ("?timeout_s=-1", save({"x": X}), 422, "timeout_s: got"),
        ("", save({"weight": X}), 422, "weight: reduce has no such input"),
        ("", save({"x": X})[:-1], 400, "send the file whole"),
        ("", save({"x": X})[:20], 400, "send all of it"),
        ("", save({"x": X.astype("u4")}), 422, "x: got dtype 'U32'"),
        (
            "",
            build_safetensors({"x": {"dtype": "F32", "shape": [9], "data_offsets": [0, 4]}}, bytes(4)),
            400,
            "takes 36",
        ),
        (
            "",
            build_safetensors({"x": {"dtype": "F32", "shape": [1], "data_offsets": [-4, 0]}}, bytes(4)),
            400,
            "starts at -4",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_errors_name_the_invalid_input(service, query, body, status, message):
    response = service.http.post(f"/v1/reduce{query}", content=body)
    assert (response.status_code, message in response.json()["error"]) == (status, True), response.text


def test_routing_errors_have_the_same_format(service):
    assert service.http.post("/v1/fft").json()["code"] == "not_found"
    response = service.http.get("/v1/copy")
    assert (response.status_code, response.headers["allow"], response.json()["code"]) == (405, "POST", "wrong_method")
    assert service.http.post("/v1/tensors/w").headers["allow"] == "DELETE, GET, PUT"


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("accept", ["application/json", "application/x-safetensors"])
def test_requests_that_differ_only_in_data_get_their_own_results(service, padding, accept):
    text = json.dumps({"x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).ljust(80 + padding).encode()
    for x in (X, -X, X + 7):
        body = len(text).to_bytes(8, "little") + text + x.tobytes()
        response = service.http.post("/v1/reduce?dims=1", content=body, headers={"Accept": accept})
        out = get_output(response)["data"] if "json" in accept else load(response.content)["out"].tolist()
        assert out == x.sum(1).tolist()
