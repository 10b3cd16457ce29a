"""Selects the kernel for a copy. Other operations stage uncommon dtypes and layouts through it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewire_kernels.ops.copy.arguments import Dim
from tilewire_kernels.ops.copy.plan_direct import launch_direct
from tilewire_kernels.ops.copy.plan_transposed import launch_transposed
from tilewire_kernels.ops.copy.problem import CopyProblem, Transposition
from tilewire_kernels.ops.copy.spec import CopyOptions, get_permuted_input
from tilewire_kernels.ops.copy.variants import list_variants
from tilewire_kernels.planning.planner import Destination, Destinations, Planner
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout
from tilewire_kernels.specs.operation import Layouts

__all__ = ["list_variants", "plan_as_dense", "plan_copy", "plan_dense_copy", "plan_launches", "plan_staged_output"]

_MAX_PER_LAUNCH = 1 << 30
"""The limit on elements per launch, and on bytes per row, that keeps indices within int32."""
_MIN_TAIL_SPLIT_ELEMENTS = 1 << 25


def plan_launches(planner: Planner, inputs: Layouts, options: CopyOptions, outputs: Destinations) -> None:
    plan_copy(planner, get_permuted_input(inputs, options), outputs["out"])


def plan_copy(planner: Planner, x: Layout, out: Destination) -> None:
    """Copy `x` to a destination of the same shape."""
    if x.numel:
        _plan_problem(planner, CopyProblem.canonicalize(x, out))


def plan_dense_copy(planner: Planner, tensor: Layout, dtype: DType | None = None) -> Layout:
    """Copy `tensor` into contiguous, aligned scratch memory, cast to `dtype`."""
    copied = planner.allocate_scratch(dtype or tensor.dtype, tensor.shape)
    plan_copy(planner, tensor, Destination(copied))
    return copied


@contextmanager
def plan_staged_output(planner: Planner, out: Destination, staging: Layout | None) -> Iterator[Destination]:
    """Yield a kernel's destination: `out` itself, or `staging`, which is copied to `out` afterwards."""
    yield out if staging is None else Destination(staging)
    if staging is not None:
        plan_copy(planner, staging, out)


def plan_as_dense(planner: Planner, tensor: Layout, dtype: DType) -> Layout:
    """Return `tensor` if it is contiguous and has `dtype`, and otherwise such a copy of it."""
    return tensor if tensor.dtype == dtype and tensor.is_dense else plan_dense_copy(planner, tensor, dtype)


def _plan_problem(planner: Planner, copy: CopyProblem) -> None:
    if parts := _split_problem(copy):
        for part in parts:
            _plan_problem(planner, part)
        return
    # Widening turns short contiguous runs into single elements, which may leave a transpose of those elements.
    copy = copy.widen_elements()
    transposition = None if copy.is_small(planner.target) else Transposition.from_copy(copy)
    if transposition is None:
        launch_direct(planner, copy)
    elif oversized_dim := transposition.find_oversized_dim():
        for half in copy.split_in_half(oversized_dim):
            _plan_problem(planner, half)
    elif not launch_transposed(planner, copy, transposition):
        # No variant both transposes and casts these dtypes, so transpose bitwise into scratch memory and then cast.
        launch_direct(planner, CopyProblem.canonicalize(plan_dense_copy(planner, copy.x), copy.destination))


def _split_problem(copy: CopyProblem) -> tuple[CopyProblem, ...]:
    """Split a copy that is too large for one launch, or a 1-D copy whose unaligned tail prevents vectorization."""
    size = copy.x.numel
    if size > _MAX_PER_LAUNCH:
        return copy.split_in_half(copy.dims[-1])
    if copy.dims[0].size * copy.x.dtype.itemsize > _MAX_PER_LAUNCH:
        return copy.split_in_half(copy.dims[0])
    if size > _MIN_TAIL_SPLIT_ELEMENTS and copy.dims == [Dim(size, 1, 1)] and size % ALIGNMENT:
        return copy.split_at(0, size - size % ALIGNMENT)
    return ()
