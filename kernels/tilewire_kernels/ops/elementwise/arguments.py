"""Argument groups of the kernels that compute each element independently: elementwise, gather and rope."""

from typing import Any, NamedTuple

NUMBER, VECTOR, BROADCAST = range(3)
"""How an operand fills a vector: with its `number`, with contiguous elements, or with one repeated element."""


class IndexSpace(NamedTuple):
    """The shape that a launch covers, counted in vectors and listed innermost first, for `tiles.compute_offsets`."""

    total: Any
    rank: Any
    sizes: Any


class OperandArgs(NamedTuple):
    base: Any
    strides: Any
    """In vectors if `kind` is VECTOR, and otherwise in elements."""
    kind: Any
    number: Any
    """The bits of a number in the compute dtype."""
    dtype: Any
