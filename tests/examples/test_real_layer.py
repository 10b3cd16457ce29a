"""A pretrained model's q, k and v, sent over HTTP as safetensors, give that model's attention output."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save

from tests.examples.capture import capture_attention_layer
from tests.service.harness import Service


@pytest.fixture(scope="module")
def captured_layer(request):
    if path := os.environ.get("TILEWIRE_TEST_CAPTURE"):
        return load_file(path)
    request.getfixturevalue("downloaded_model")
    return capture_attention_layer()


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def post_tensors(request):
    def post_tensors(target, **tensors):
        return load(service.http.post(target, content=save(tensors)).raise_for_status().content)["out"]

    if request.param == "cpu":
        service = request.getfixturevalue("service")
        yield post_tensors
        return
    with Service("--device", "auto", "--workers", 1) as service:
        yield post_tensors
        (worker,) = service.list_workers()
        assert worker["backend"] != "cpu"
        assert not worker["triton_imported"]
        assert "/triton/" not in Path(f"/proc/{worker['pid']}/maps").read_text()


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_matches_model_output(post_tensors, captured_layer, dtype):
    q, k, v = (captured_layer[name].to(dtype) for name in "qkv")
    baseline = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    baseline_error = compute_relative_error(baseline, captured_layer["out"])
    error = compute_relative_error(post_tensors("/v1/attention?causal=true", q=q, k=k, v=v), captured_layer["out"])
    print(f"{dtype}: relative error {error:.2g}; PyTorch's is {baseline_error:.2g}")
    assert error < 2 * baseline_error + 2e-6


def test_reduce_and_copy_match_pytorch(post_tensors, captured_layer):
    k = captured_layer["k"]
    assert compute_relative_error(post_tensors("/v1/reduce?op=mean&dims=0,2", x=k), k.double().mean((0, 2))) < 1e-6
    assert torch.equal(post_tensors("/v1/reduce?op=max&dims=3", x=k), k.amax(3))
    assert torch.equal(post_tensors("/v1/copy?permute=0,3,1,2&out_dtype=bf16", x=k), k.permute(0, 3, 1, 2).bfloat16())
