"""Metadata, config and statistics."""

import numpy as np
import pytest

from tests.service.v2.inference import describe_json_input, parse_outputs
from tilewire_kernels.ops import OPERATIONS

REQUIRED_OPTIONS = {"elementwise": {"op": "neg"}}


@pytest.mark.parametrize("model", OPERATIONS)
def test_the_listed_inputs_give_the_listed_outputs(service, model):
    metadata, config = (service.http.get(f"/v2/models/{model}/versions/1{part}").json() for part in ("", "/config"))
    names = {kind: [entry["name"] for entry in metadata[f"{kind}s"]] for kind in ("input", "output")}
    assert names == {kind: [entry["name"] for entry in config[kind]] for kind in names}
    dtypes = {entry["name"]: {"FP32": np.float32, "INT64": np.int64}[entry["datatype"]] for entry in metadata["inputs"]}
    inputs = [describe_json_input(name, np.ones(2 if name == "lse" else (2, 2), dtypes[name])) for name in dtypes]
    request = {"inputs": inputs, "parameters": REQUIRED_OPTIONS.get(model, {})}
    assert list(parse_outputs(service.http.post(f"/v2/models/{model}/infer", json=request))) == names["output"]


@pytest.mark.parametrize(
    ("path", "message"), [("fft", "the models are attention"), ("copy/versions/2", "only one is 1")]
)
def test_unknown_models_and_versions(service, path, message):
    for method, part in ("GET", ""), ("GET", "/ready"), ("GET", "/config"), ("GET", "/stats"), ("POST", "/infer"):
        response = service.http.request(method, f"/v2/models/{path}{part}")
        assert response.status_code == 404
        assert message in response.json()["error"]


def test_statistics_count_successes_and_failures(service):
    def read_statistics():
        return service.http.get("/v2/models/copy/stats").json()["model_stats"][0]["inference_stats"]

    before = read_statistics()
    for name in "xxy":
        service.http.post("/v2/models/copy/infer", json={"inputs": [describe_json_input(name, np.ones(3))]})
    after = read_statistics()
    increments = {name: after[name]["count"] - before[name]["count"] for name in after}
    expected_counts = dict.fromkeys(["success", "queue", "compute_input", "compute_infer", "compute_output"], 2)
    assert increments == expected_counts | {"fail": 1, "cache_hit": 0, "cache_miss": 0}
    assert after["success"]["ns"] > after["compute_infer"]["ns"] > before["compute_infer"]["ns"]
    assert [entry["name"] for entry in service.http.get("/v2/models/stats").json()["model_stats"]] == list(OPERATIONS)
