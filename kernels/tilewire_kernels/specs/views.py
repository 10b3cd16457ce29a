"""Views: steps that change a tensor's layout without moving data."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Self

from pydantic import Field, model_validator

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_permutation, check_shape
from tilewire_kernels.specs.fields import FrozenModel, Integer, Integers
from tilewire_kernels.specs.layout import Layout, Shape

Slice = Annotated[tuple[Integer | None, ...], Field(max_length=3)]


class Tile(FrozenModel):
    shape: Integers
    """The size of a tile in each dimension. Tiles at the edges may be smaller."""
    index: Integer
    """The tile's index, in row-major order."""


class Partition(FrozenModel):
    grid: Integers
    """The number of blocks along each dimension. A block has ceil(size / block count) elements."""
    index: Integer
    """The block's index, in row-major order."""


class Strided(FrozenModel):
    shape: Integers
    strides: Integers
    offset: Integer = 0


class ViewStep(FrozenModel):
    """One step of a view. Exactly one field is given."""

    slice: tuple[Slice | None, ...] | None = None
    """[start, stop, step] for each leading dimension, as in Python."""
    permute: Integers | None = None
    reshape: Integers | None = None
    """The new shape. One size may be -1."""
    broadcast: Integers | None = None
    tile: Tile | None = None
    partition: Partition | None = None
    strided: Strided | None = None
    """An explicit layout, in elements of the stored tensor. Allowed only as the first step."""

    @model_validator(mode="after")
    def _check_exactly_one_field(self) -> Self:
        set_fields = [name for name, value in self if value is not None]
        if len(set_fields) != 1:
            raise ValueError(f"got {set_fields}; a step has exactly one of {', '.join(type(self).model_fields)}")
        return self


def resolve_view(field: str, stored: Layout, steps: Sequence[ViewStep]) -> list[Layout]:
    """Apply `steps` to the contiguous tensor `stored`.

    The result is usually one layout, relative to `stored`. Each reshape that strides cannot express appends another
    layout, relative to a contiguous copy of the previous one.
    """
    stages = [stored]
    for step_index, step in enumerate(steps):
        step_field = f"{field}.view.{step_index}"
        layout = stages.pop()
        if step.reshape is not None:
            shape = _infer_shape(f"{step_field}.reshape", layout, step.reshape)
            reshaped = layout.reshape(shape)
            stages += [reshaped] if reshaped else [layout, Layout.dense(layout.dtype, shape)]
        elif step.strided is not None and step_index > 0:
            raise SpecError(f"{step_field}.strided", f"got it as step {step_index}; it can only be the first step")
        else:
            stages.append(_apply_step(step_field, layout, step))
    return stages


def _apply_step(step_field: str, layout: Layout, step: ViewStep) -> Layout:
    if step.slice is not None:
        return _apply_slices(f"{step_field}.slice", layout, step.slice)
    if step.permute is not None:
        return layout.permute(check_permutation(f"{step_field}.permute", step.permute, layout.rank))
    if step.broadcast is not None:
        return _apply_broadcast(f"{step_field}.broadcast", layout, step.broadcast)
    if step.tile is not None:
        counts = _ceil_divide_shape(f"{step_field}.tile.shape", layout.shape, step.tile.shape)
        return _select_block(f"{step_field}.tile.index", layout, step.tile.shape, counts, step.tile.index)
    if step.partition is not None:
        sizes = _ceil_divide_shape(f"{step_field}.partition.grid", layout.shape, step.partition.grid)
        return _select_block(f"{step_field}.partition.index", layout, sizes, step.partition.grid, step.partition.index)
    assert step.strided is not None
    return _apply_strided(f"{step_field}.strided", layout, step.strided)


def _apply_slices(field: str, layout: Layout, slices: Sequence[Slice | None]) -> Layout:
    if len(slices) > layout.rank:
        raise SpecError(field, f"got {len(slices)} slices; shape {list(layout.shape)} takes at most {layout.rank}")
    for axis, bounds in enumerate(slices):
        if bounds and len(bounds) == 1:
            raise SpecError(field, f"got {list(bounds)}; give [start, stop] or [start, stop, step]")
        start, stop, step = (*(bounds or ()), None, None, None)[:3]
        if step == 0:
            raise SpecError(field, f"got step 0 for dimension {axis}; a step is positive or negative")
        layout = layout.slice(axis, start, stop, step)
    return layout


def _infer_shape(field: str, layout: Layout, requested: Shape) -> Shape:
    shape = requested
    if requested.count(-1) == 1 and (known_product := -prod(requested)) > 0:
        shape = tuple(layout.numel // known_product if size == -1 else size for size in requested)
    check_shape(field, shape)
    if prod(shape) != layout.numel:
        raise SpecError(field, f"got {list(requested)}; the sizes must multiply to {layout.numel}")
    return shape


def _apply_broadcast(field: str, layout: Layout, shape: Shape) -> Layout:
    check_shape(field, shape)
    if not layout.broadcasts_to(shape):
        raise SpecError(field, f"got {list(shape)}; only sizes of 1 in {list(layout.shape)} can be broadcast")
    return layout.broadcast(shape)


def _ceil_divide_shape(field: str, shape: Shape, divisors: Shape) -> Shape:
    if len(divisors) != len(shape) or any(divisor < 1 for divisor in divisors):
        raise SpecError(field, f"got {list(divisors)}; give a positive number for each dimension of {list(shape)}")
    return tuple(-(-size // divisor) for size, divisor in zip(shape, divisors, strict=True))


def _select_block(field: str, layout: Layout, sizes: Shape, counts: Shape, index: int) -> Layout:
    if not 0 <= index < prod(counts):
        raise SpecError(field, f"got {index}; the grid {list(counts)} has {prod(counts)} blocks, indexed from 0")
    for axis in reversed(range(layout.rank)):
        index, block_index = divmod(index, counts[axis])
        layout = layout.slice(axis, block_index * sizes[axis], (block_index + 1) * sizes[axis])
    return layout


def _apply_strided(field: str, stored: Layout, view: Strided) -> Layout:
    check_shape(f"{field}.shape", view.shape)
    if len(view.strides) != len(view.shape):
        raise SpecError(f"{field}.strides", f"got {list(view.strides)}; give one for each of {list(view.shape)}")
    if 0 in view.shape:
        return Layout.dense(stored.dtype, view.shape)
    dims = [(size, stride if size > 1 else 0) for size, stride in zip(view.shape, view.strides, strict=True)]
    layout = stored.with_dims(dims)._replace(offset=view.offset)
    extent = layout.extent
    if extent.start < 0 or extent.stop > stored.numel:
        raise SpecError(field, f"addresses elements {extent.start} to {extent.stop - 1}; the tensor has {stored.numel}")
    return layout._replace(offset=stored.offset + view.offset)
