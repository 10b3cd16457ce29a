"""Copy on the CPU. The epilogue moves the data directly into the destination."""

from collections.abc import Mapping

from torch import Tensor

from tilewire_kernels.ops.copy.spec import CopyOptions
from tilewire_kernels.specs.operation import Layouts


def compute_outputs(inputs: Mapping[str, Tensor], options: CopyOptions, outputs: Layouts) -> dict[str, Tensor]:
    x = inputs["x"]
    return {"out": x if options.permute is None else x.permute(options.permute)}
