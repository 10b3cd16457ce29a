"""Builds and parses /v2 messages without a client library."""

import json
import secrets
from contextlib import contextmanager
from pathlib import Path

import numpy as np

LENGTH_HEADER = "Inference-Header-Content-Length"
DTYPES = {"FP64": "f8", "FP32": "f4", "FP16": "f2", "INT64": "i8", "INT32": "i4", "UINT8": "u1", "BOOL": "?"}


def describe_input(name, array, **parameters):
    datatype = next(datatype for datatype, dtype in DTYPES.items() if array.dtype == dtype)
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "parameters": parameters}


def describe_json_input(name, array, **parameters):
    return describe_input(name, array, **parameters) | {"data": array.tolist()}


def describe_binary_input(name, array, **parameters):
    return describe_input(name, array, binary_data_size=array.nbytes, **parameters)


def build_binary_request(message, *arrays):
    """Return httpx's arguments for a message with binary tensors after it."""
    text = json.dumps(message).encode()
    return {
        "content": b"".join([text, *(array.tobytes() for array in arrays)]),
        "headers": {LENGTH_HEADER: str(len(text))},
    }


def parse_outputs(response):
    """Return the tensors of a response, by name."""
    assert response.status_code == 200, response.text
    offset = int(response.headers.get(LENGTH_HEADER, len(response.content)))
    tensors = {}
    for output in json.loads(response.content[:offset])["outputs"]:
        dtype, size = DTYPES[output["datatype"]], output.get("parameters", {}).get("binary_data_size")
        if size is not None:
            data, offset = response.content[offset : offset + size], offset + size
            tensors[output["name"]] = np.frombuffer(data, dtype).reshape(output["shape"])
        elif "data" in output:
            tensors[output["name"]] = np.array(output["data"], dtype).reshape(output["shape"])
    assert offset == len(response.content)
    return tensors


def describe_region_slice(region, nbytes, offset=0):
    return {"shared_memory_region": region, "shared_memory_byte_size": nbytes, "shared_memory_offset": offset}


@contextmanager
def create_shared_object(nbytes):
    """Yield the key and the bytes of a new shared memory object."""
    path = Path("/dev/shm") / f"tilewire-test-{secrets.token_hex(8)}"
    try:
        yield f"/{path.name}", np.memmap(path, np.uint8, "w+", shape=nbytes)
    finally:
        path.unlink()
