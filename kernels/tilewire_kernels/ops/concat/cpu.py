"""Concat on the CPU."""

from collections.abc import Mapping

from torch import Tensor

from tilewire_kernels.ops.concat.spec import ConcatOptions
from tilewire_kernels.runtime.arrays import DTYPES, StridedView
from tilewire_kernels.runtime.cpu_epilogue import store_output
from tilewire_kernels.specs.dtypes import get_accumulator_dtype
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts


def compute_outputs(inputs: Mapping[str, Tensor], options: ConcatOptions, outputs: Layouts) -> dict[str, Tensor]:
    a, b, out = inputs["a"], inputs["b"], outputs["out"]
    # Each element is rounded once: here, or else by the epilogue after it has added.
    dtype = out.dtype if options.mode == "set" else get_accumulator_dtype(DTYPES[a.dtype], DTYPES[b.dtype])
    result = StridedView.empty(Layout.dense(dtype, out.shape), a.device).memory
    for destination, part in zip(result.tensor_split([a.shape[options.dim]], options.dim), (a, b), strict=True):
        store_output(destination, part)
    return {"out": result}
