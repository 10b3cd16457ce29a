"""Maps layouts of one shape to the index space and strides of a launch. Gather and rope use it too."""

from collections.abc import Iterator, Sequence

from tilewire_kernels.ops.copy.plan import plan_dense_copy
from tilewire_kernels.ops.elementwise.arguments import IndexSpace
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Planner
from tilewire_kernels.planning.variant import I32
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, MAX_RANK, Layout, merge_dims

MAX_LAUNCH_ELEMENTS = 1 << 30
"""Keeps indices within int32."""
_MAX_VECTOR_RANK = 4


def get_max_rank(vector_size: int) -> int:
    """Each dimension costs launch arguments, so only the variants that access single elements take every rank."""
    return MAX_RANK if vector_size == 1 else _MAX_VECTOR_RANK


def declare_index_space(vector_size: int) -> IndexSpace:
    return IndexSpace(I32, I32, (FastDivmod(),) * (get_max_rank(vector_size) - 1))


def bind_index_space(layout: Layout, vector_size: int) -> IndexSpace:
    sizes = [layout.shape[-1] // vector_size, *layout.shape[-2::-1], *[1] * MAX_RANK][: get_max_rank(vector_size) - 1]
    return IndexSpace(layout.numel // vector_size, layout.rank, tuple(map(FastDivmod.from_divisor, sizes)))


def bind_strides(layout: Layout, vector_size: int) -> tuple[int, ...]:
    """Return the strides, innermost first: in vectors if the last dimension is contiguous, otherwise in elements."""
    inner, *outer = reversed(layout.strides)
    strides = [inner, *(stride // vector_size if inner else stride for stride in outer)]
    return (*strides, *[0] * (get_max_rank(vector_size) - layout.rank))


def is_vectorizable(layout: Layout, vector_size: int, *, may_broadcast: bool = False) -> bool:
    """Whether the last dimension consists of aligned vectors or, if `may_broadcast`, of one repeated element."""
    *outer, inner = layout.strides
    if layout.rank > _MAX_VECTOR_RANK or layout.shape[-1] % vector_size:
        return False
    if layout.offset * layout.dtype.itemsize % ALIGNMENT:
        return False
    return may_broadcast if inner == 0 else inner == 1 and all(stride % vector_size == 0 for stride in outer)


def split_launches(layouts: Sequence[Layout]) -> Iterator[list[Layout]]:
    """Merge the dimensions of `layouts`, and yield parts that have at least one dimension and fit in one launch."""
    merged = [layout if layout.rank else layout.unsqueeze(0) for layout in merge_dims(*layouts)]
    if merged[0].numel <= MAX_LAUNCH_ELEMENTS:
        yield merged
        return
    size = max(merged[0].shape)
    axis, middle = merged[0].shape.index(size), size // 2 // ALIGNMENT * ALIGNMENT or size // 2
    for start, stop in (0, middle), (middle, size):
        yield from split_launches([layout.slice(axis, start, stop) for layout in merged])


def plan_compact_copy(planner: Planner, tensor: Layout, dtype: DType) -> Layout:
    """Return a copy of `tensor` in `dtype`, contiguous except that broadcast dimensions keep stride 0."""
    compact = tensor.with_dims([(size if stride else 1, stride) for size, stride in tensor.get_dims()])
    return plan_dense_copy(planner, compact, dtype).broadcast(tensor.shape)


def plan_cast(planner: Planner, tensor: Layout, dtype: DType) -> Layout:
    return tensor if tensor.dtype == dtype else plan_compact_copy(planner, tensor, dtype)
