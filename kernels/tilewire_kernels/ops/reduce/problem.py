"""The canonical form of a reduction: kept and reduced dimensions separated, each sorted by stride."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from tilewire_kernels.ops.reduce.arguments import MAX_RANK
from tilewire_kernels.planning.variant import get_vector_length
from tilewire_kernels.specs.layout import Layout, Shape, merge_dims

Chunk = tuple[range, ...]

_MAX_OUTPUTS_PER_OUTER_SEGMENT = 1024
_MIN_COUNT_AFTER_DEFERRING = 32
_MAX_DEFERRED_LENGTH = 256
_MIN_VECTORS_PER_ROW = 16


class SegmentLayout(NamedTuple):
    offsets: Layout
    axis: int
    """The kept dimension that indexes segments. Its stride is 0, because `offsets` gives each segment's start."""
    limit: int


class ReduceProblem(NamedTuple):
    kept: Layout
    """The layout of the first input element of each output."""
    reduced: Layout
    """The merged reduced dimensions, of rank 1 or more. Its offset is added to that of `kept`."""
    segments: SegmentLayout | None = None

    @property
    def mean_row_length(self) -> int:
        """The length of the innermost reduced dimension, divided by the segment count if there are segments."""
        return self.reduced.shape[-1] // (self.kept.shape[self.segments.axis] if self.segments else 1)

    @property
    def are_rows_aligned(self) -> bool:
        """Whether every row (innermost reduced dimension) starts on a 16-byte boundary."""
        starts = self.kept.with_dims(self.kept.get_dims() + self.reduced.get_dims())
        return not self.segments and starts._replace(offset=self.kept.offset + self.reduced.offset).rows_aligned

    @property
    def can_vectorize_outputs(self) -> bool:
        """Whether every aligned 16-byte vector holds one element each of adjacent outputs."""
        (kept,) = merge_dims(self.kept)
        combined = kept.with_dims(self.reduced.get_dims() + kept.get_dims())._replace(
            offset=kept.offset + self.reduced.offset
        )
        return kept.rank > 0 and is_vector_aligned(combined, get_vector_length(kept.dtype))


def is_vector_aligned(layout: Layout, vector_length: int) -> bool:
    *outer, (size, step) = layout.get_dims()
    return step == 1 and not any(
        n % vector_length for n in (size, layout.offset, *(stride for n, stride in outer if n > 1))
    )


def simplify_problem(x: Layout, dims: Sequence[int], *, preserve_order: bool = False) -> tuple[ReduceProblem, Shape]:
    """Return the problem and, for each kept dimension, its axis in `x`.

    With `preserve_order`, reduced elements stay in row-major order, as argmax requires.
    """
    reduced = x.permute(dims)._replace(offset=0)
    if not preserve_order:
        for axis, stride in enumerate(reduced.strides):
            reduced = reduced.slice(axis, None, None, -1 if stride < 0 else 1)
        reduced = reduced.permute(sort_by_stride(reduced, range(reduced.rank)))
    order = sort_by_stride(x, [axis for axis in range(x.rank) if axis not in dims])
    return ReduceProblem(x.permute(order), _merge_reduced_dims(reduced)), order


def simplify_segmented_problem(x: Layout, dim: int, offsets: Layout) -> tuple[ReduceProblem, Shape]:
    (size, step), count = x.get_dims()[dim], offsets.numel - 1
    other_axes = sort_by_stride(x, [axis for axis in range(x.rank) if axis != dim])
    # With the segment axis outermost, all outputs of a block share one segment and finish at the same time. With many
    # outputs per segment, that order would evict a cache line between the reads of its two halves.
    has_few_outputs = prod(x.shape[axis] for axis in other_axes) <= _MAX_OUTPUTS_PER_OUTER_SEGMENT
    index = 0 if has_few_outputs else sum(not 0 < abs(x.strides[axis]) < abs(step) for axis in other_axes)
    order = (*other_axes[:index], dim, *other_axes[index:])
    kept = x.with_dims([(count, 0) if axis == dim else x.get_dims()[axis] for axis in order])
    return ReduceProblem(
        kept, x.with_dims([(size, step)])._replace(offset=0), SegmentLayout(offsets, index, size)
    ), order


def defer_dims(problem: ReduceProblem) -> tuple[ReduceProblem, Shape]:
    """Defer some reduced dimensions to a second launch, if that lets the first use vector loads.

    Return the new problem and the deferred axes of its `kept` layout. For example, a channel of 7 x 7 pixels becomes 49
    columns, and 3 color columns become 96.
    """
    reduced, deferred_dims = problem.reduced.get_dims(), []
    vector_length = get_vector_length(problem.kept.dtype)
    if reduced[-1][1] == 1 and reduced[-1][0] >= _MIN_VECTORS_PER_ROW * vector_length and problem.are_rows_aligned:
        return problem, ()
    if len(reduced) > 1 and reduced[-1][1] == 1 and reduced[-1][0] <= _MAX_DEFERRED_LENGTH:
        deferred_dims.append(reduced.pop())
    size, step = reduced[-1]
    factors = (width // gcd(width, step) for width in (4 * vector_length, vector_length))
    if step > 1 and step % vector_length and (factor := next((factor for factor in factors if size % factor == 0), 0)):
        deferred_dims.append((factor, step))
        reduced[-1] = size // factor, step * factor
    widened = problem.kept.with_dims(problem.kept.get_dims() + deferred_dims)
    order = sort_by_stride(widened, range(widened.rank))
    result = ReduceProblem(widened.permute(order), problem.reduced.with_dims(reduced))
    is_rank_supported = merge_dims(result.kept)[0].rank <= MAX_RANK
    if result.reduced.numel < _MIN_COUNT_AFTER_DEFERRING or not (is_rank_supported and result.can_vectorize_outputs):
        return problem, ()
    return result, tuple(index for index, axis in enumerate(order) if axis >= problem.kept.rank)


def split_into_chunks(shape: Shape, limit: int) -> Iterator[Chunk]:
    """Split `shape`, in row-major order, into chunks of at most `limit` elements."""
    if prod(shape) <= limit:
        yield tuple(map(range, shape))
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= limit)
    step = limit // prod(shape[axis + 1 :])
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        axis_range = range(start, min(start + step, shape[axis]))
        yield (*(range(index, index + 1) for index in outer), axis_range, *map(range, shape[axis + 1 :]))


def slice_chunk(layout: Layout, chunk: Chunk) -> Layout:
    for axis, kept in enumerate(chunk):
        layout = layout.slice(axis, kept.start, kept.stop)
    return layout


def sort_by_stride(layout: Layout, axes: Sequence[int]) -> Shape:
    """Return `axes` by descending stride. Broadcast dimensions come first, since they never help to coalesce loads."""
    return tuple(sorted(axes, key=lambda axis: (layout.strides[axis] != 0, -abs(layout.strides[axis]))))


def _merge_reduced_dims(layout: Layout) -> Layout:
    if not layout.numel:
        return layout.with_dims([(0, 0)])
    (merged,) = merge_dims(layout)
    return merged if merged.rank else merged.unsqueeze(0)
