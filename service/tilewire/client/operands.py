"""Inputs other than plain arrays: resident tensors, step outputs, and views of these or of an inline tensor."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

type Tensor = NDArray[Any] | torch.Tensor


class Operand:
    """A reference to a tensor. Each method returns a new view, which the service applies."""

    view: tuple[dict[str, Any], ...] = ()

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> Self:
        """Slice the leading dimensions."""
        items = slices if isinstance(slices, tuple) else (slices,)
        if not all(isinstance(item, slice) for item in items):
            raise TypeError(f"got index {slices!r:.80}; a view takes slices, such as [3:4] for row 3")
        return self._append_view_step(slice=[[item.start, item.stop, item.step] for item in items])

    def permute(self, *dims: int | Sequence[int]) -> Self:
        return self._append_view_step(permute=_unpack_sizes(dims))

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        return self._append_view_step(reshape=_unpack_sizes(shape))

    def broadcast(self, *shape: int | Sequence[int]) -> Self:
        return self._append_view_step(broadcast=_unpack_sizes(shape))

    def tile(self, shape: Sequence[int], index: int) -> Self:
        """Select tile `index`, in row-major order, of the tiles of `shape`. Tiles at the edges may be smaller."""
        return self._append_view_step(tile={"shape": copy(shape), "index": index})

    def partition(self, grid: Sequence[int], index: int) -> Self:
        """Select block `index`, in row-major order, of a `grid` of contiguous blocks."""
        return self._append_view_step(partition={"grid": copy(grid), "index": index})

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        """Apply an explicit layout, in elements of the stored tensor. It must be the first view step."""
        return self._append_view_step(strided={"shape": copy(shape), "strides": copy(strides), "offset": offset})

    def _append_view_step(self, **step: Any) -> Self:
        operand = copy(self)
        operand.view = (*self.view, step)
        return operand


def _unpack_sizes(sizes: tuple[int | Sequence[int], ...]) -> Sequence[Any]:
    """Sizes are given as separate arguments or as one sequence, as in NumPy and torch."""
    return copy(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


class Ref(Operand):
    """A resident tensor."""

    def __init__(self, name: str) -> None:
        self.name = name


class Inline(Operand):
    """A tensor that is sent whole, so that the service's kernels apply the view."""

    def __init__(self, tensor: "Tensor | Sequence[Any]") -> None:
        self.tensor = tensor


class Step(Operand):
    """The first output of a pipeline's step."""

    output_name: str | None = None

    def __init__(self, pipeline: object, name: str) -> None:
        self.pipeline = pipeline
        self.name = name

    def output(self, name: str) -> Self:
        """Select another output of the step, such as `lse` or `indices`, with the same view."""
        other = copy(self)
        other.output_name = name
        return other


type Input = Tensor | Operand | Sequence[Any]
"""Nested numbers are float32, or int64 for an input that holds indices. A list of tensors is stacked."""
