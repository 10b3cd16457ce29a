"""The fused segment maximum on the CPU, in chunks of segments whose products fit in the cache."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewire_kernels.ops.matmul import cpu as matmul
from tilewire_kernels.ops.matmul.spec import MatmulOptions
from tilewire_kernels.ops.reduce.cpu.segments import reduce_segments
from tilewire_kernels.ops.reduce.spec import Op
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import Layouts

_PRODUCTS_PER_CHUNK = 1 << 21


def compute_outputs(inputs: Mapping[str, Tensor], options: MatmulOptions, outputs: Layouts) -> dict[str, Tensor]:
    a, b = inputs["a"], inputs["b"]
    offsets, segment_count = inputs["segments"].long().clamp(0, len(a)).cummax(0).values, outputs["out"].shape[0]
    segments_per_chunk = max(_PRODUCTS_PER_CHUNK * segment_count // (len(a) * b.shape[1]), 1)
    parts = []
    for first in range(0, segment_count, segments_per_chunk):
        chunk_offsets = offsets[first : first + segments_per_chunk + 1]
        products = matmul.compute_outputs(
            {"a": a[int(chunk_offsets[0]) : int(chunk_offsets[-1])], "b": b}, options, outputs
        )["out"]
        parts.append(reduce_segments(Op.MAX, products, 0, chunk_offsets - chunk_offsets[0], DType.FLOAT32))
    return {"out": torch.cat(parts)}
