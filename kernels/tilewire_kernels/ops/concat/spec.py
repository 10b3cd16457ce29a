"""The inputs and validation of concat."""

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.elementwise.operands import promote_dtypes
from tilewire_kernels.specs.checks import check_axes
from tilewire_kernels.specs.fields import Integer
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec


class ConcatOptions(Options):
    dim: Integer = 0
    """The dimension along which `b` follows `a`."""


def _infer_outputs(inputs: Layouts, options: ConcatOptions) -> dict[str, OutputSpec]:
    a, b = inputs["a"], inputs["b"]
    (dim,) = check_axes("dim", [options.dim], a.rank)
    outer, inner = a.shape[:dim], a.shape[dim + 1 :]
    if b.rank != a.rank or b.shape != (*outer, b.shape[dim], *inner):
        raise SpecError("b", f"got shape {list(b.shape)}; it must equal a's {list(a.shape)} except in dimension {dim}")
    return {"out": OutputSpec((*outer, a.shape[dim] + b.shape[dim], *inner), promote_dtypes(a.dtype, b.dtype))}


OPERATION = Operation(
    name="concat",
    summary="Join two tensors along one dimension. Bit-exact unless it casts.",
    inputs={"a": InputSpec("the first part"), "b": InputSpec("the second part, of a's shape except along `dim`")},
    options=ConcatOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 0,
)
