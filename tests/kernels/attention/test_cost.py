"""FLOPs plus overhead exceed the service's default limits for slow calls, and stay within them for ordinary ones."""

import numpy as np
import pytest

from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.ops.attention.spec import estimate_overhead
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

CPU_MAX_FLOPS, GPU_MAX_FLOPS = 1 << 42, 1 << 48
MAX_STEPS = 64


def _compute_cost(operation_name, shapes, **options):
    operation = OPERATIONS[operation_name]
    inputs = {
        name: Layout.dense(DType.INT32 if operation.inputs[name].is_index else DType.BFLOAT16, shape)
        for name, shape in shapes.items()
    }
    parsed = operation.parse_options(options)
    operation.check(inputs, parsed)
    return operation.count_flops(inputs, parsed) + operation.estimate_overhead(inputs, parsed)


def _compute_attention_cost(q_shape, kv_shape, index_shapes=(), **options):
    return _compute_cost("attention", {"q": q_shape, "k": kv_shape, "v": kv_shape, **dict(index_shapes)}, **options)


def test_many_one_token_sequences_fit_in_one_step_but_not_in_a_pipeline():
    shape = (1 << 18, 1, 1, 1)
    cost = _compute_attention_cost(shape, shape, {"kv_len": shape[:1]})
    assert cost <= CPU_MAX_FLOPS < MAX_STEPS * cost


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "index_shapes", "options"),
    [
        ((1 << 15, 1 << 15, 1, 1), (1 << 15, 1 << 15, 1, 1), {}, {}),
        ((1 << 18, 1), (1 << 18, 1), {}, {}),
        ((1 << 23, 1, 1), (1 << 23, 1, 1), {"cu_seqlens_q": (1 << 23,), "cu_seqlens_k": (1 << 23,)}, {}),
        ((1 << 21, 128), (1 << 20, 128), {}, {"causal": True, "align": "end"}),
        ((1 << 20, 128), (1 << 18, 128), {"q_offset": (1,)}, {"causal": True}),
    ],
    ids=["many heads", "narrow heads", "many packed sequences", "more queries than keys", "unknown offset"],
)
def test_slow_calls_with_few_counted_flops_exceed_the_cpu_limit(q_shape, kv_shape, index_shapes, options):
    assert _compute_attention_cost(q_shape, kv_shape, index_shapes, **options) > CPU_MAX_FLOPS


def test_ordinary_large_calls_are_within_the_limits():
    assert _compute_attention_cost((1, 32, 1 << 17, 128), (1, 8, 1 << 17, 128), causal=True) < GPU_MAX_FLOPS
    assert _compute_attention_cost((1, 32, 1 << 14, 128), (1, 8, 1 << 14, 128), causal=True) < CPU_MAX_FLOPS
    decode_cost = _compute_attention_cost((16, 32, 1, 128), (16, 8, 2048, 128), {"kv_len": (16,)})
    assert MAX_STEPS * decode_cost < CPU_MAX_FLOPS


def test_packed_offsets_reveal_one_long_sequence_among_empty_ones():
    tokens, offsets = Layout.dense(DType.BFLOAT16, (1 << 18, 1, 128)), Layout.dense(DType.INT32, (1025,))
    inputs = {"q": tokens, "k": tokens, "v": tokens, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    even, skewed = (
        estimate_overhead(inputs, OPERATIONS["attention"].options(), {"cu_seqlens_q": values, "cu_seqlens_k": values})
        for values in (np.arange(1025) << 8, np.arange(1025).clip(max=1) << 18)
    )
    assert even < CPU_MAX_FLOPS < skewed


def test_a_merge_of_very_many_shards_exceeds_the_gpu_limit():
    assert _compute_cost("merge", {"parts": (1 << 30, 1), "lse": (1 << 30,)}) > GPU_MAX_FLOPS
    assert _compute_cost("merge", {"parts": (64, 1 << 18, 128), "lse": (64, 1 << 18)}) < CPU_MAX_FLOPS
