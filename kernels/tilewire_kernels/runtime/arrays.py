"""A layout over torch memory. Unlike a torch tensor, it can have negative strides."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype) for dtype in DType}
DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
HALF_DTYPES = (torch.float16, torch.bfloat16)

FRESHLY_MAPPED_BYTES = 4 << 20
"""Faulting in new pages costs more than a copy. From this size, NumPy asks for huge ones."""


class StridedView(NamedTuple):
    memory: Tensor
    """A tensor of the layout's dtype. The layout's offset counts from this tensor's first element."""
    layout: Layout

    @classmethod
    def from_tensor(cls, tensor: Tensor, field: str = "tensor") -> "StridedView":
        if tensor.dtype not in DTYPES:
            raise SpecError(field, f"got {tensor.dtype}; the dtypes are {', '.join(DType)}")
        return cls(tensor, Layout(DTYPES[tensor.dtype], tuple(tensor.shape), tensor.stride()))

    @classmethod
    def empty(cls, layout: Layout, device: torch.device) -> "StridedView":
        """Allocate uninitialized memory for a dense layout."""
        dtype = TORCH_DTYPES[layout.dtype]
        if device.type == "cpu" and layout.nbytes >= FRESHLY_MAPPED_BYTES:
            return cls(torch.from_numpy(np.empty(layout.nbytes, np.uint8)).view(dtype).view(layout.shape), layout)
        return cls(torch.empty(layout.shape, dtype=dtype, device=device), layout)

    def to_tensor_view(self) -> tuple[Tensor, list[int]]:
        """Return a torch view of the elements, and the axes along which it is reversed."""
        memory, layout = self
        if layout.offset == 0 and layout.strides == memory.stride() and layout.shape == memory.shape:
            return memory, []
        start = int(memory.storage_offset()) + layout.extent.start
        view = memory.as_strided(layout.shape, [abs(stride) for stride in layout.strides], start)
        return view, [axis for axis, (size, stride) in enumerate(layout.get_dims()) if stride < 0 and size > 1]

    def overlaps(self, other: "StridedView") -> bool:
        """Whether the two may share bytes, judged by their lowest and highest addresses."""
        first, second = self._get_address_range(), other._get_address_range()
        return max(first.start, second.start) < min(first.stop, second.stop)

    def _get_address_range(self) -> range:
        origin, extent, itemsize = self.memory.data_ptr(), self.layout.extent, self.layout.dtype.itemsize
        return range(origin + extent.start * itemsize, origin + extent.stop * itemsize)


@lru_cache(4096)
def wrap_address(address: int, nbytes: int, dtype: DType, device: torch.device) -> Tensor:
    """Return a flat tensor over memory that it does not own, as `torch.compile`'s CUDA graphs do."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=TORCH_DTYPES[dtype], device=device).set_(storage)


@cache
def has_native_matmul(dtype: torch.dtype) -> bool:
    """On a CPU without instructions for a half float, PyTorch's products are up to 90 times slower than in float32."""
    library = torch.ops.mkldnn
    supported = {torch.float16: library._is_mkldnn_fp16_supported, torch.bfloat16: library._is_mkldnn_bf16_supported}
    return dtype not in supported or bool(supported[dtype]())
