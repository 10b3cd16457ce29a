"""Copy's inputs, options and validation."""

from tilewire_kernels.specs.checks import check_permutation
from tilewire_kernels.specs.fields import Integers
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec


class CopyOptions(Options):
    permute: Integers | None = None
    """The new order of the dimensions, as in NumPy's transpose."""


def get_permuted_input(inputs: Layouts, options: CopyOptions) -> Layout:
    """Return the layout of `x` with its dimensions in the output's order."""
    x = inputs["x"]
    return x if options.permute is None else x.permute(check_permutation("permute", options.permute, x.rank))


def _infer_outputs(inputs: Layouts, options: CopyOptions) -> dict[str, OutputSpec]:
    x = get_permuted_input(inputs, options)
    return {"out": OutputSpec(x.shape, x.dtype)}


OPERATION = Operation(
    name="copy",
    summary="Copy a tensor into another layout or dtype. Bit-exact unless it casts.",
    inputs={"x": InputSpec("the tensor to copy")},
    options=CopyOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 0,
)
