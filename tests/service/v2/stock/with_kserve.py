"""usage: with_kserve.py URL KEY. Fails unless KServe's REST client can run the operations."""

import asyncio
import sys

import httpx
import numpy as np
from cases import assert_close, list_cases
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.utils.numpy_codec import from_np_dtype

URL, HEADERS = sys.argv[1], {"Authorization": f"Bearer {sys.argv[2]}"}


def create_input(name, array, binary):
    entry = InferInput(name, list(array.shape), from_np_dtype(array.dtype))
    entry.set_data_from_numpy(array, binary_data=binary)
    return entry


async def run_inference(client, model, inputs, parameters, binary):
    tensors = [create_input(name, array, binary) for name, array in inputs.items()]
    request = InferRequest(model, tensors, parameters=parameters | {"binary_data_output": binary})
    response = await client.infer(URL, request, model, dict(HEADERS))
    return {output.name: output.as_numpy() for output in response.outputs}


async def main():
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(URL, HEADERS)
        assert await client.is_server_ready(URL, HEADERS)
        assert await client.is_model_ready(URL, "attention", HEADERS)
        assert not await client.is_model_ready(URL, "resnet", HEADERS)
        for binary in True, False:
            for model, inputs, parameters, expected in list_cases():
                outputs = await run_inference(client, model, inputs, parameters, binary)
                assert outputs.keys() == expected.keys()
                for name, array in expected.items():
                    assert_close(outputs[name], array)
        error_message = ""
        try:
            await run_inference(client, "reduce", {"x": np.ones(3, np.float32)}, {"op": "median"}, binary=False)
        except httpx.HTTPStatusError as error:
            error_message = str(error)
        assert "op: got 'median'; the ops are sum" in error_message


asyncio.run(main())
