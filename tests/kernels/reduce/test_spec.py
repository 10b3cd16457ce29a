import pytest
import torch

import tilewire_kernels as tw
from tilewire_kernels import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize("op", ["mean,var", " Mean, VAR ", '["mean", "var"]', ["MEAN", "var"]])
def test_op_list_syntaxes(op):
    assert tw.reduce(X, op, "1")._asdict().keys() == {"mean", "var"}


@pytest.mark.parametrize(
    ("dtype", "op", "expected"),
    [
        (torch.bfloat16, "var", torch.bfloat16),
        (torch.uint8, "sum", torch.int64),
        (torch.uint8, "max", torch.uint8),
        (torch.bool, "mean", torch.float64),
        (torch.float32, "argmin", torch.int64),
        (torch.float32, "any", torch.bool),
    ],
)
def test_result_dtypes(dtype, op, expected):
    assert tw.reduce(X.to(dtype), op).dtype == expected


def test_out_dtype_applies_to_indices_only_without_value_outputs():
    assert [out.dtype for out in tw.reduce(X, ["max", "argmax"], out_dtype="fp16")] == [torch.float16, torch.int64]
    assert tw.reduce(X, "argmax", out_dtype="int32").dtype == torch.int32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "median"}, "op: got 'median'; the ops are sum, mean"),
        ({"op": ["sum", "sum"]}, "op: .*each only once"),
        ({"op": []}, "op: .*at least one"),
        ({"op": ["topk", "sum"], "k": 1}, "op: got topk in a list"),
        ({"dims": [2]}, r"dims: got \[2\]; a tensor of rank 2"),
        ({"dims": [1, -1]}, "dims: .*each dimension once"),
        ({"op": "var", "correction": -1}, "correction: got -1"),
        ({"x": X[:, :0], "op": "argmax", "dims": 1}, "dims: .*argmax needs at least one element"),
        ({"x": X[:1, :1].expand(2**21, 2**20)}, r"x: .*at most 2\^40"),
        ({"k": 2}, "k: got 2, which only topk takes"),
        ({"op": "topk", "dims": 1}, "k: is required"),
        ({"op": "topk", "dims": 1, "k": 4}, "k: got 4; dimension 1 has 3 elements"),
        ({"op": "topk", "k": 1}, "dims: got none, .*name one dimension"),
        ({"x": X[0, 0], "op": "topk", "k": 1}, "x: got rank 0"),
        ({"op": "var", "dims": 1, "segments": [0, 3]}, "op: got var; with segments, use sum, mean, max, min"),
        ({"dims": 1, "segments": [[0, 3]]}, r"segments: got shape \[1, 2\]"),
        ({"dims": 1, "segments": [0.0, 3.0]}, "segments: got float32"),
        ({"dims": 1, "segments": [2, 1]}, r"segments: got 1 at position 1; give offsets \(not lengths\)"),
        ({"dims": 1, "segments": [0, 4]}, "segments: got 4 at position 1; .*from 0 to 3"),
        ({"dims": 1, "segments": [-1, 3]}, "segments: got -1 at position 0"),
    ],
)
def test_errors_name_the_field_and_valid_values(arguments, message):
    with pytest.raises(SpecError, match=message):
        tw.reduce(**{"x": X, **arguments})


@pytest.mark.parametrize(
    ("shape", "segment_count", "options", "is_accepted"),
    [
        ((2**32,), None, {"op": "var"}, True),
        ((2**22, 2**10), None, {"op": "sum,max,l2", "dims": 1}, True),
        ((2**14, 2**17), None, {"op": "topk", "dims": 1, "k": 50}, True),
        ((2**30,), 2**24, {"op": "mean"}, True),
        ((2**30, 2), None, {"op": "var,std", "dims": 1}, False),
        ((2**32,), None, {"op": "sum,mean,prod,var,std,l1,l2,sumsq,logsumexp,argmax"}, False),
        ((2**16, 2**16), None, {"op": "topk", "dims": 1, "k": 5000}, False),
        ((2**30,), 2**30, {"op": "sum,mean,max,min"}, False),
    ],
)
def test_cost_against_the_cpu_flop_limit(shape, segment_count, options, is_accepted):
    operation, inputs = OPERATIONS["reduce"], {"x": Layout.dense(DType.FLOAT64, shape)}
    if segment_count:
        inputs["segments"] = Layout.dense(DType.INT32, (segment_count + 1,))
    options = operation.parse_options(options)
    cost = operation.count_flops(inputs, options) + operation.estimate_overhead(inputs, options)
    assert (cost <= 2**42) == is_accepted
