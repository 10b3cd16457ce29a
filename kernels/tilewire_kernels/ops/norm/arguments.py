"""The argument group of the kernels that read whole rows."""

from typing import Any, NamedTuple


class RowArgs(NamedTuple):
    """A matrix with contiguous rows."""

    base: Any
    """An untyped pointer for half floats."""
    row_stride: Any
    is_bfloat16: Any
    """One variant reads both half floats, which saves a third of the variants."""
