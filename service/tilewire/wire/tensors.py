"""The tensors of the body formats: dense, little-endian and row-major."""

from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Shape

Bytes = bytes | bytearray | memoryview

NUMPY_DTYPES = {dtype: np.dtype(getattr(import_module("ml_dtypes"), dtype, dtype.value)) for dtype in DType}


class HostTensor(NamedTuple):
    dtype: DType
    shape: Shape
    data: Bytes

    def numpy(self) -> NDArray[Any]:
        return np.frombuffer(self.data, NUMPY_DTYPES[self.dtype]).reshape(self.shape)


class BodyTensorRef(NamedTuple):
    """A tensor whose bytes are in a request or response body, starting at `offset`."""

    dtype: DType
    shape: Shape
    offset: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize
