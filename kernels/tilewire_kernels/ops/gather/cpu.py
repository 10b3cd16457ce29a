"""Gather on the CPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewire_kernels.ops.gather.spec import GatherOptions
from tilewire_kernels.runtime.arrays import TORCH_DTYPES
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE
from tilewire_kernels.specs.operation import Layouts


def compute_outputs(inputs: Mapping[str, Tensor], options: GatherOptions, outputs: Layouts) -> dict[str, Tensor]:
    x, indices = inputs["x"], inputs["indices"].reshape(-1).long()
    dim, size = options.dim % x.ndim, x.shape[options.dim]
    # Indices that an earlier step computed were not validated, so they are clamped as on a GPU.
    indices = torch.where(indices < 0, indices + size, indices).clamp_(0, size - 1)
    bits = x.view(TORCH_DTYPES[INTEGER_BY_ITEMSIZE[x.element_size()]])
    # `index_select` would first copy all of a strided `x`, which may be a broadcast view of any size.
    selected = bits.index_select(dim, indices) if x.is_contiguous() else bits[(slice(None),) * dim + (indices,)]
    return {"out": selected.view(x.dtype).reshape(outputs["out"].shape)}
