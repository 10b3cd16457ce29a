"""Argument groups for the shared device code.

Each is a named tuple. A variant fills it with parameters, a plan fills it with values, and a kernel reads its fields.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.variant import I32, Pointer
from tilewire_kernels.specs.dtypes import DType

ALL_DTYPES = tuple(DType)


class OutputArgs(NamedTuple):
    """The arguments of `epilogue.store`: the output pointer, whether to accumulate, and the output dtype."""

    base: Any
    add: Any
    choice: Any
    """The index in `dtypes` of the destination's dtype."""
    dtypes: Any
    """The dtypes that this variant can store. Each adds code, so performance-critical kernels list one or two.

    This is a space-separated string, because Triton cannot take the length of a tuple of strings.
    """
    native_e4m3: Any = False
    """Whether to round to float8_e4m3fn with the GPU's native conversion instruction."""

    @classmethod
    def declare_param(cls, dtypes: Sequence[DType], *, can_add: bool = False, align: int = 1) -> "OutputArgs":
        if len(dtypes) == 1:
            return cls(Pointer(dtypes[0], align), I32 if can_add else False, 0, " ".join(dtypes))
        return cls(Pointer(None, align), I32 if can_add else False, I32, " ".join(dtypes))

    def accepts_destination(self, out: Destination) -> bool:
        """Return whether this parameter supports the dtype, alignment and `add` of `out`. Strides are not checked."""
        supports_dtype = out.layout.dtype in self.dtypes.split()
        return supports_dtype and self.base.accepts(out.layout) and bool(self.add or not out.add)

    def bind_destination(self, out: Destination) -> "OutputArgs":
        """Return the launch values that make this parameter write to `out`."""
        return OutputArgs(out.layout, out.add, self.dtypes.split().index(out.layout.dtype), self.dtypes, None)


class FastDivmod(NamedTuple):
    """A divisor with the constants that replace division by one multiplication, for dividends below 2^31."""

    value: Any = I32
    magic: Any = I32
    shift: Any = I32

    @classmethod
    def from_divisor(cls, value: int) -> "FastDivmod":
        # Granlund and Montgomery, "Division by Invariant Integers using Multiplication", section 4.
        shift = (value - 1).bit_length()
        magic = (((1 << shift) - value) << 32) // value + 1
        return cls(value, magic - (magic >> 31 << 32), shift)
