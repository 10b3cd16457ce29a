"""The inputs and validation of gather."""

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_axes
from tilewire_kernels.specs.fields import Integer
from tilewire_kernels.specs.operation import IndexValues, InputSpec, Layouts, Operation, Options, OutputSpec


class GatherOptions(Options):
    dim: Integer = 0
    """The dimension of `x` that `indices` select from."""


def _infer_outputs(inputs: Layouts, options: GatherOptions) -> dict[str, OutputSpec]:
    x, indices = inputs["x"], inputs["indices"]
    (dim,) = check_axes("dim", [options.dim], x.rank)
    if indices.numel and not x.shape[dim]:
        raise SpecError("indices", f"got shape {list(indices.shape)}, but dimension {dim} of x is empty; give none")
    return {"out": OutputSpec((*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]), x.dtype)}


def _check_indices(inputs: Layouts, options: GatherOptions, values: IndexValues) -> None:
    if (indices := values.get("indices")) is None:
        return
    size = inputs["x"].shape[options.dim]
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not -size <= index < size:
            raise SpecError("indices", f"got {index}; dimension {options.dim} of x takes {-size} to {size - 1}")


OPERATION = Operation(
    name="gather",
    summary="Select slices along one dimension by index, as numpy.take does. Bit-exact unless it casts.",
    inputs={
        "x": InputSpec("the tensor to select from"),
        "indices": InputSpec("indices along `dim`, of any shape; a negative one counts from the end", is_index=True),
    },
    options=GatherOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 0,
    check_indices=_check_indices,
)
