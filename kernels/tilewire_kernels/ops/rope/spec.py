"""The inputs and validation of rope."""

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_dtype
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import Flag
from tilewire_kernels.specs.layout import Shape
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec

_FLOAT_DTYPES = tuple(dtype for dtype in DType if dtype.is_float)


class RopeOptions(Options):
    interleaved: Flag = False
    """Whether column 2i is paired with column 2i + 1. By default, column i is paired with column i + R / 2."""


def get_rotary_dim(x_shape: Shape, *table_shapes: Shape) -> int:
    """Return R, the number of rotated columns. Tables of one column broadcast to all of them."""
    return next((shape[-1] for shape in table_shapes if shape and shape[-1] != 1), x_shape[-1])


def _infer_outputs(inputs: Layouts, options: RopeOptions) -> dict[str, OutputSpec]:
    for name, layout in inputs.items():
        check_dtype(name, layout, _FLOAT_DTYPES)
    x = inputs["x"]
    if not x.rank:
        raise SpecError("x", "got shape []; give [..., L, D]")
    rotary_dim = get_rotary_dim(x.shape, inputs["cos"].shape, inputs["sin"].shape)
    rotated_shape = (*x.shape[:-1], min(rotary_dim, x.shape[-1]))
    for name in "cos", "sin":
        if not inputs[name].broadcasts_to(rotated_shape):
            raise SpecError(name, f"got shape {list(inputs[name].shape)}; it must broadcast to {list(rotated_shape)}")
    if rotary_dim % 2:
        name = "x" if rotary_dim == x.shape[-1] else "cos"
        raise SpecError(name, f"got {rotary_dim} columns to rotate; they form pairs, so give an even number")
    return {"out": OutputSpec(x.shape, x.dtype)}


OPERATION = Operation(
    name="rope",
    summary="Apply rotary position embedding: rotate pairs of columns by the angles that `cos` and `sin` give.",
    inputs={
        "x": InputSpec("the queries or keys, [..., L, D]"),
        "cos": InputSpec("the cosine for each column; it broadcasts to the first R columns of `x`, [..., L, R]"),
        "sin": InputSpec("the sine for each column, like `cos`"),
    },
    options=RopeOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 3 * inputs["x"].numel,
)
