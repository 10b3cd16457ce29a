"""The specification of an operation: its inputs, options, validation, shape inference and cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_shape, check_writable
from tilewire_kernels.specs.dtypes import DType, DTypeName
from tilewire_kernels.specs.fields import CaseInsensitive, FrozenModel
from tilewire_kernels.specs.layout import Layout, Shape

Layouts = Mapping[str, Layout]
IndexValues = Mapping[str, NDArray[np.int64]]


class Options(FrozenModel):
    """The epilogue's options, which every operation has."""

    out_dtype: DTypeName | None = None
    """The result's dtype, cast from the accumulator."""
    mode: Annotated[Literal["set", "add"], CaseInsensitive] = "set"
    """Whether the result overwrites the contents of `out` or is added to them."""


class InputSpec(NamedTuple):
    description: str
    required: bool = True
    is_index: bool = False
    """True for integers used in addressing. They are validated if they are in host memory, and kernels clamp them."""


class OutputSpec(NamedTuple):
    """One output, before the epilogue."""

    shape: Shape
    dtype: DType
    follows_out_dtype: bool = True
    """False for outputs with a fixed dtype, such as indices."""


@dataclass(frozen=True, eq=False)
class Operation[OptionsT: Options]:
    name: str
    summary: str
    inputs: Mapping[str, InputSpec]
    options: type[OptionsT]
    infer_outputs: Callable[[Layouts, OptionsT], dict[str, OutputSpec]]
    """Validate the inputs' shapes and dtypes against the options, and return the output specs in order."""
    count_flops: Callable[[Layouts, OptionsT], int]
    """Return the approximate FLOP count of a validated call."""
    check_indices: Callable[[Layouts, OptionsT, IndexValues], None] = lambda inputs, options, values: None
    """Validate the values of the index inputs that are in host memory. Called after `infer_outputs`."""
    estimate_overhead: Callable[[Layouts, OptionsT], int] = lambda inputs, options: 0
    """An upper bound on the time that FLOPs and elements do not account for, such as a loop over sequences.

    The unit is the time of one FLOP. It counts against the service's `max_flops`, so that no accepted request can reach
    the watchdog's timeout.
    """
    estimate_index_overhead: Callable[[Layouts, OptionsT, IndexValues], int] = lambda inputs, options, values: 0
    """The further overhead that depends on index values. For an index input that is not in `values`, the worst case."""

    def parse_options(self, values: Mapping[str, Any]) -> OptionsT:
        for name in values:
            if name not in self.options.model_fields:
                valid_names = ", ".join([*self.inputs, *self.options.model_fields])
                raise SpecError(f"{name:.80}", f"{self.name} has no such option; it takes {valid_names}")
        try:
            return self.options.model_validate(values)
        except ValidationError as error:
            raise SpecError.from_validation(error) from None

    def check(self, inputs: Layouts, options: OptionsT, out: Layouts | None = None) -> dict[str, Layout]:
        """Validate a call and return each output's layout: the one in `out`, or else a contiguous one."""
        out = out or {}
        self._check_inputs(inputs)
        output_specs = self.infer_outputs(inputs, options)
        for name in out:
            if name not in output_specs:
                raise SpecError("out", f"got output {name!r:.80}; this call gives {', '.join(output_specs)}")
        if options.mode == "add" and not out:
            raise SpecError("mode", "got add with nothing to add to; give `out` as well")
        outputs = {}
        for name, output_spec in output_specs.items():
            requested_dtype = options.out_dtype if output_spec.follows_out_dtype else None
            check_shape(name, output_spec.shape)
            if name in out:
                _check_destination(
                    "out" if name == "out" else f"out.{name}", out[name], output_spec.shape, requested_dtype
                )
            outputs[name] = out.get(name) or Layout.dense(requested_dtype or output_spec.dtype, output_spec.shape)
        return outputs

    def _check_inputs(self, inputs: Layouts) -> None:
        for name, layout in inputs.items():
            if name not in self.inputs:
                raise SpecError(f"{name:.80}", f"{self.name} has no such input; it takes {', '.join(self.inputs)}")
            check_shape(name, layout.shape)
            if self.inputs[name].is_index and not layout.dtype.is_integer:
                raise SpecError(name, f"got {layout.dtype}; use an integer dtype, such as int32")
        for name, input_spec in self.inputs.items():
            if input_spec.required and name not in inputs:
                raise SpecError(name, f"is required: {input_spec.description}")


def _check_destination(field: str, destination: Layout, shape: Shape, requested_dtype: DType | None) -> None:
    if destination.shape != shape:
        raise SpecError(field, f"got shape {list(destination.shape)}; the result has shape {list(shape)}")
    if requested_dtype not in (None, destination.dtype):
        raise SpecError("out_dtype", f"got {requested_dtype}, but {field} is {destination.dtype}; leave out_dtype out")
    check_writable(field, destination)
