"""Runs norm, softmax and sample through a real service."""

import numpy as np
import pytest


def _post_json(service, path, body):
    response = service.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()["outputs"]


def test_a_pipeline_of_norm_softmax_and_sample(service):
    steps = [
        {"name": "normalized", "norm": {"x": [[1, 3], [4, 1]], "residual": [[2, 1], [0, 2]], "op": "l2"}},
        {"name": "logits", "softmax": {"x": {"step": "normalized"}, "log": True}},
        {"name": "tokens", "sample": {"logits": {"step": "logits"}, "top_k": 1, "seed": [1, 2**63 - 1]}},
    ]
    outputs = _post_json(service, "/v1/pipeline", {"steps": steps, "outputs": ["logits", "tokens"]})
    expected = np.array([0.6, 0.8, 0.8, 0.6]) - np.logaddexp(0.6, 0.8)
    assert np.ravel(outputs["logits"]["data"]) == pytest.approx(expected, rel=1e-6)
    assert outputs["tokens"] == {"dtype": "int64", "shape": [2], "data": [1, 0]}


def test_a_repeated_request_follows_its_seed_under_v1_and_v2(service):
    logits = {"name": "logits", "datatype": "FP32", "shape": [1, 100], "data": [0] * 100}
    seeds, v1_tokens, v2_tokens = [1, 2, 3, 1], [], []
    for seed in seeds:
        parameters = {"temperature": 0.5, "seed": seed}
        v1_tokens += _post_json(service, "/v1/sample", {"logits": [logits["data"]], **parameters})["out"]["data"]
        body = {"inputs": [logits], "parameters": parameters}
        v2_tokens += _post_json(service, "/v2/models/sample/infer", body)[0]["data"]
    assert v1_tokens == v2_tokens
    assert v1_tokens[0] == v1_tokens[3]
    assert len(set(v1_tokens)) == 3
