"""usage: with_tritonclient.py HOST:PORT KEY. Fails unless NVIDIA's client can use the whole protocol."""

import os
import sys

import ml_dtypes
import numpy as np
from cases import assert_close, list_cases
from tritonclient import http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

client = http.InferenceServerClient(sys.argv[1])


def create_auth():
    """Return a new dict each time, since the client adds its own headers to it."""
    return {"headers": {"Authorization": f"Bearer {sys.argv[2]}"}}


def create_input(name, array, binary=True):
    return http.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def get_error_message(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except InferenceServerException as error:
        return str(error)
    raise AssertionError("the call did not fail")


def check_metadata():
    assert client.is_server_live(**create_auth())
    assert client.is_server_ready(**create_auth())
    assert client.is_model_ready("copy", "1", **create_auth())
    assert not client.is_model_ready("resnet", **create_auth())
    assert "system_shared_memory" in client.get_server_metadata(**create_auth())["extensions"]
    assert [entry["name"] for entry in client.get_model_metadata("attention", **create_auth())["inputs"]] == [
        "q",
        "k",
        "v",
    ]
    assert (
        client.get_model_config("reduce", **create_auth())["parameters"]["optional_inputs"]["string_value"]
        == "segments"
    )
    assert "matmul" in [model["name"] for model in client.get_model_repository_index(**create_auth())]


def check_operations():
    for binary, compression in (True, None), (False, None), (True, "gzip"), (False, "deflate"):
        for model, inputs, parameters, expected in list_cases():
            result = client.infer(
                model,
                [create_input(name, array, binary) for name, array in inputs.items()],
                outputs=None if binary else [http.InferRequestedOutput(name, binary_data=False) for name in expected],
                parameters=parameters,
                request_compression_algorithm=compression,
                response_compression_algorithm=compression,
                **create_auth(),
            )
            for name, array in expected.items():
                assert_close(result.as_numpy(name), array)
    assert client.get_inference_statistics("merge", **create_auth())["model_stats"][0]["inference_count"] >= 4


def check_non_finite_values():
    for dtype, binary in (np.float32, False), (np.float16, True), (ml_dtypes.bfloat16, True):
        x = np.array([np.nan, -np.inf, 1.5], dtype)
        outputs = [http.InferRequestedOutput("out", binary_data=binary)]
        reserved = {"request_id": "seven", "model_version": "1", "priority": 1, "timeout": 30_000_000}
        result = client.infer("copy", [create_input("x", x, binary)], outputs=outputs, **reserved, **create_auth())
        np.testing.assert_array_equal(result.as_numpy("out").astype(np.float32), x.astype(np.float32))
        assert result.get_response()["id"] == "seven"


def check_errors():
    x = [create_input("x", np.ones((2, 3), np.float32))]
    assert "dims: got [5]; a tensor of rank 2" in get_error_message(
        client.infer, "reduce", x, parameters={"dims": 5}, **create_auth()
    )
    assert "there is no model 'resnet'; the models are" in get_error_message(client.infer, "resnet", x, **create_auth())
    assert "Authorization: is missing" in get_error_message(client.infer, "copy", x)
    assert "there is no route" in get_error_message(client.get_cuda_shared_memory_status, **create_auth())


def check_shared_memory():
    x, key = np.arange(12, dtype=np.float32).reshape(3, 4), f"/tilewire-test-{os.getpid()}"
    region = shared_memory.create_shared_memory_region("both", key, 128)
    try:
        shared_memory.set_shared_memory_region(region, [x])
        client.register_system_shared_memory("both", key, 128, **create_auth())
        assert client.get_system_shared_memory_status("both", **create_auth())[0]["byte_size"] == 128
        inputs, output = (
            [http.InferInput("x", x.shape, "FP32").set_shared_memory("both", 48)],
            http.InferRequestedOutput("out"),
        )
        output.set_shared_memory("both", 64, offset=64)
        description = client.infer(
            "reduce", inputs, outputs=[output], parameters={"dims": 1}, **create_auth()
        ).get_output("out")
        assert_close(shared_memory.get_contents_as_numpy(region, np.float32, description["shape"], 64).copy(), x.sum(1))
        client.unregister_system_shared_memory(**create_auth())
        client.unregister_cuda_shared_memory(**create_auth())
        assert "there is no region 'both'" in get_error_message(client.infer, "copy", inputs, **create_auth())
    finally:
        shared_memory.destroy_shared_memory_region(region)


check_metadata()
check_operations()
check_non_finite_values()
check_errors()
check_shared_memory()
