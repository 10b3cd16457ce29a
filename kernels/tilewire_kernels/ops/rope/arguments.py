"""The argument group of the rope kernel."""

from typing import Any, NamedTuple


class HalvesArgs(NamedTuple):
    """An input, as two halves of one shape. A thread reads the same vector of each."""

    base: Any
    strides: Any
    """In vectors, as is `second_offset`."""
    second_offset: Any
    """The distance from the first half to the second."""
