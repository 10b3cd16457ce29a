"""Argument groups of the matmul kernels."""

from typing import Any, NamedTuple

from tilewire_kernels.planning.variant import I64, Int, Pointer, get_vector_length
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout


class MatrixArgs(NamedTuple):
    """The address and strides of a tensor [outer, inner, rows, cols], where outer and inner are batch dimensions."""

    base: Any
    """None for the output, whose address is in `OutputArgs`."""
    outer_stride: Any
    inner_stride: Any
    row_stride: Any
    col_stride: Any

    @classmethod
    def declare_strided(cls, base: Any) -> "MatrixArgs":
        return cls(base, I64, I64, I64, I64)

    @classmethod
    def declare_aligned(cls, dtype: DType, *, column_major: bool = False) -> "MatrixArgs":
        """Declare matrices with contiguous rows (or columns) that each start on a 16-byte boundary."""
        stride = Int(64, get_vector_length(dtype))
        return cls(Pointer(dtype, ALIGNMENT), stride, stride, *((1, stride) if column_major else (stride, 1)))

    def without_batch(self) -> "MatrixArgs":
        return self._replace(outer_stride=0, inner_stride=0)

    @classmethod
    def from_layout(cls, layout: Layout) -> "MatrixArgs":
        """A dimension of size 1 gets stride 0, which satisfies every alignment requirement."""
        return cls(layout, *[0, 0, *(stride if size > 1 else 0 for size, stride in layout.get_dims())][-4:])


NO_BIAS, BIAS_INPUT_DTYPE, BIAS_ACCUMULATOR_DTYPE = range(3)
"""The values of `bias_kind`, which tells a kernel the dtype of the bias."""
