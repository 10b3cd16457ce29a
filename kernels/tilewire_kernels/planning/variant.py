"""A variant is a kernel specialized on some of its arguments. Each variant is one binary in the pack.

Each argument is a compile-time constant, a parameter whose value is passed at launch, or a tuple (named or not) of
these. A parameter declares what the compiler may assume about its value. `Variant.bind` checks each assumption, because
a false one causes out-of-bounds accesses.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout

Value = int | float | Layout
Path = tuple[int, ...]


@dataclass(frozen=True)
class Int:
    bits: int = 32
    multiple_of: int = 1

    def accepts(self, value: object) -> bool:
        limit = 1 << self.bits - 1
        return isinstance(value, int) and -limit <= value < limit and value % self.multiple_of == 0


@dataclass(frozen=True)
class Float:
    """A float32 scalar."""

    def accepts(self, value: object) -> bool:
        return isinstance(value, int | float)


@dataclass(frozen=True)
class Pointer:
    """The address of a layout's first element. Float8 and bool are passed as uint8 pointers."""

    dtype: DType | None
    """None accepts any dtype, passed as a uint8 pointer."""
    align: int = 1

    def accepts(self, value: object) -> bool:
        if not isinstance(value, Layout):
            return False
        return self.dtype in (None, value.dtype) and value.offset * value.dtype.itemsize % self.align == 0


@dataclass(frozen=True)
class TensorMap:
    """A layout passed as a TMA descriptor. TMA copies whole blocks and fills out-of-bounds elements with zeros."""

    dtype: DType
    block: tuple[int, ...]

    def accepts(self, value: object) -> bool:
        if not isinstance(value, Layout) or value.dtype != self.dtype or value.rank != len(self.block):
            return False
        in_range = all(0 < size < 1 << 31 and (size == 1 or 0 < stride < 1 << 36) for size, stride in value.get_dims())
        return in_range and value.rows_aligned


Param = Int | Float | Pointer | TensorMap
I32, I64, F32 = Int(32), Int(64), Float()


def get_vector_length(dtype: DType) -> int:
    """Return the number of `dtype` elements in one 16-byte vector load."""
    return ALIGNMENT // dtype.itemsize


@dataclass(frozen=True)
class Variant:
    kernel: str
    """The kernel's "module:function" path relative to `ops`, such as "copy.kernels.linear:copy_linear"."""
    arguments: tuple[tuple[str, Any], ...]
    """The kernel's arguments by name, and compiler options such as num_warps."""

    @classmethod
    def from_arguments(cls, kernel: str, /, **arguments: Any) -> "Variant":
        return cls(kernel, tuple(arguments.items()))

    @property
    def module(self) -> str:
        return "tilewire_kernels.ops." + self.kernel.partition(":")[0]

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]

    def __getitem__(self, name: str) -> Any:
        return dict(self.arguments)[name]

    def bind(self, values: Mapping[str, Any]) -> dict[str, tuple[tuple[Param, Value], ...]]:
        """Pair each parameter with its value. A value given for a constant must equal it, unless either is None."""
        declared = dict(self.arguments)
        if unknown := values.keys() - declared.keys():
            raise TypeError(f"{self.name} has no argument {', '.join(unknown)}")
        return {
            name: tuple(self._bind_argument(name, argument, values.get(name))) for name, argument in declared.items()
        }

    def accepts(self, values: Mapping[str, Any]) -> bool:
        """Return whether `values`, which may cover only some arguments, satisfy the variant's assumptions."""
        try:
            for name, value in values.items():
                tuple(self._bind_argument(name, self[name], value))
        except TypeError:
            return False
        return True

    def _bind_argument(self, name: str, argument: Any, value: Any) -> Iterator[tuple[Param, Value]]:
        if isinstance(argument, tuple):
            for item, item_value in zip(argument, value or [None] * len(argument), strict=True):
                yield from self._bind_argument(name, item, item_value)
        elif isinstance(argument, Param) and argument.accepts(value):
            yield argument, value
        elif isinstance(argument, Param) or (None not in (argument, value) and value != argument):
            raise TypeError(f"{self.name} was compiled for {name} as {argument}, but the plan passed {value}")


def iter_leaves(argument: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each constant and parameter in `argument`, with its index path through the nested tuples."""
    if isinstance(argument, tuple):
        for index, item in enumerate(argument):
            yield from iter_leaves(item, (*path, index))
    else:
        yield path, argument


def map_leaves(function: Any, argument: Any) -> Any:
    """Return `argument` with `function` applied to each leaf, preserving the tuple types."""
    if not isinstance(argument, tuple):
        return function(argument)
    items = [map_leaves(function, item) for item in argument]
    return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
