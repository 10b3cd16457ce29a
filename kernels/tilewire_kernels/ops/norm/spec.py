"""The inputs, options, validation and cost model of norm."""

from typing import Annotated, Literal

from pydantic import Field

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.elementwise.operands import promote_dtypes
from tilewire_kernels.specs.checks import check_dtype
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType
from tilewire_kernels.specs.fields import CaseInsensitive, Real
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec

ROW_DTYPES = (*HALF_DTYPES, DType.FLOAT32, DType.FLOAT64)


class NormOptions(Options):
    op: Annotated[Literal["rms", "layer", "l2"], CaseInsensitive] = "rms"
    """rms: x / sqrt(mean(x²) + eps). layer: (x - mean(x)) / sqrt(var(x) + eps). l2: x / max(‖x‖, eps)."""
    eps: Annotated[Real, Field(ge=0, le=1e30)] | None = None
    """The default is PyTorch's: 2^-23 for rms (2^-52 in float64), 1e-5 for layer, and 1e-12 for l2."""

    def get_min_denominator(self, is_float64: bool) -> float:
        """Return the denominator of a row of zeros. Unlike `eps`, it has the unit of x for every op."""
        defaults = {"rms": 2.0**-52 if is_float64 else 2.0**-23, "layer": 1e-5, "l2": 1e-12}
        eps = defaults[self.op] if self.eps is None else self.eps
        return eps if self.op == "l2" else float(eps**0.5)


def estimate_row_overhead(x: Layout, axis: int) -> int:
    """A row occupies at least the width of a tile, and one GPU program reads all of its tiles sequentially."""
    return (x.numel // x.shape[axis] + x.shape[axis]) << 12 if x.numel else 0


def _infer_outputs(inputs: Layouts, options: NormOptions) -> dict[str, OutputSpec]:
    x = inputs["x"]
    if not x.rank:
        raise SpecError("x", "got shape []; norm needs at least one dimension")
    for name, layout in inputs.items():
        check_dtype(name, layout, ROW_DTYPES)
        if not layout.broadcasts_to(x.shape):
            raise SpecError(name, f"got shape {list(layout.shape)}; it must broadcast to x's shape {list(x.shape)}")
    if "residual" not in inputs:
        return {"out": OutputSpec(x.shape, x.dtype)}
    dtype = promote_dtypes(x.dtype, inputs["residual"].dtype)
    return {"out": OutputSpec(x.shape, dtype), "sum": OutputSpec(x.shape, dtype, follows_out_dtype=False)}


OPERATION = Operation(
    name="norm",
    summary="Normalize the last dimension: RMS, layer or L2 norm, optionally after adding a residual.",
    inputs={
        "x": InputSpec("the rows to normalize, [..., N]"),
        "weight": InputSpec("multiplies the normalized rows, [N]", required=False),
        "bias": InputSpec("added after `weight`, [N]", required=False),
        "residual": InputSpec("added to x before normalizing; the result is the output `sum`", required=False),
    },
    options=NormOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 8 * inputs["x"].numel,
    estimate_overhead=lambda inputs, options: estimate_row_overhead(inputs["x"], -1),
)
