"""Encodes a workload as a request in each of the service's formats, with a function that checks the response."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from tests.service.raw import build_post_request
from tilewire.client.tensors import pack_numpy
from tilewire.loadtest.workloads import WORKLOADS, Array, Workload
from tilewire.v2.schemas import DATATYPES
from tilewire.wire import json_format, safetensors_format
from tilewire.wire.tensors import HostTensor
from tilewire_kernels.specs.dtypes import DType

COPIES_AND_SUMS = [workload for workload in WORKLOADS if workload.operation in ("copy", "reduce")]


class EncodedRequest(NamedTuple):
    request: bytes
    check_result: Callable[[bytes, memoryview], None]
    """Takes a response's headers and body, and raises if they are wrong."""


class WorkloadData:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.inputs = workload.make_inputs()
        self.expected = workload.compute_expected(self.inputs)
        self.tensors = {name: pack_numpy(name, array) for name, array in self.inputs.items()}

    def check_result(self, out: Array) -> None:
        if not self.workload.is_close(out, self.expected):
            raise AssertionError(f"{self.workload.name} gave a wrong result")

    def encode_json(self) -> EncodedRequest:
        body = json_format.dumps(json_format.encode_tensors(self.tensors) | self.workload.options)
        return self._make_request(
            f"/v1/{self.workload.operation}",
            body,
            lambda _, response: json_format.decode_tensor("out", json.loads(bytes(response))["outputs"]["out"]),
        )

    def encode_safetensors(self) -> EncodedRequest:
        metadata = (("request", json.dumps(self.workload.options)),)
        header, names = safetensors_format.encode_header(safetensors_format.describe_tensors(self.tensors), metadata)
        body = b"".join([header, *(self.tensors[name].data for name in names)])
        return self._make_request(f"/v1/{self.workload.operation}", body, _decode_safetensors_output)

    def encode_v2(self) -> EncodedRequest:
        """The Open Inference Protocol's binary format, which NVIDIA's server also accepts."""
        inputs = [
            {"name": name, "datatype": DATATYPES[dtype], "shape": shape, "parameters": {"binary_data_size": len(data)}}
            for name, (dtype, shape, data) in self.tensors.items()
        ]
        text = json_format.dumps({"inputs": inputs, "parameters": self.workload.options | {"binary_data_output": True}})
        body = b"".join([text, *(tensor.data for tensor in self.tensors.values())])
        target = f"/v2/models/{self.workload.operation}/infer"
        return self._make_request(target, body, _decode_v2_output, Inference_Header_Content_Length=len(text))

    def _make_request(
        self, target: str, body: bytes, decode_output: Callable[[bytes, memoryview], HostTensor], **headers: object
    ) -> EncodedRequest:
        return EncodedRequest(
            build_post_request(target, body, **headers),
            lambda *response: self.check_result(decode_output(*response).numpy()),
        )


def _decode_safetensors_output(headers: bytes, body: memoryview) -> HostTensor:
    tensors, _ = safetensors_format.read_header(body, len(body))
    out = tensors["out"]
    return HostTensor(out.dtype, out.shape, body[out.offset :][: out.nbytes])


def _decode_v2_output(headers: bytes, body: memoryview) -> HostTensor:
    start = int(re.search(rb"inference-header-content-length: *(\d+)", headers, re.IGNORECASE)[1])
    out = json.loads(bytes(body[:start]))["outputs"][0]
    return HostTensor(DType.parse(out["datatype"]), out["shape"], body[start:][: out["parameters"]["binary_data_size"]])
