"""The inputs, options, validation and cost model of softmax."""

from tilewire_kernels.ops.norm.spec import ROW_DTYPES, estimate_row_overhead
from tilewire_kernels.specs.checks import check_axes, check_dtype
from tilewire_kernels.specs.fields import Flag, Integer
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec


class SoftmaxOptions(Options):
    dim: Integer = -1
    """The dimension along which the results sum to 1."""
    log: Flag = False
    """Return the natural logarithm of the softmax."""


def _infer_outputs(inputs: Layouts, options: SoftmaxOptions) -> dict[str, OutputSpec]:
    x = inputs["x"]
    check_dtype("x", x, ROW_DTYPES)
    check_axes("dim", [options.dim], x.rank)
    return {"out": OutputSpec(x.shape, x.dtype)}


OPERATION = Operation(
    name="softmax",
    summary="Softmax or log-softmax along one dimension.",
    inputs={"x": InputSpec("the logits")},
    options=SoftmaxOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 8 * inputs["x"].numel,
    estimate_overhead=lambda inputs, options: estimate_row_overhead(inputs["x"], options.dim),
)
