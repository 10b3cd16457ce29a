"""Validates every step of a program for one signature, and lowers the steps to calls over numbered buffers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.ops.attention.paged import checks as paged
from tilewire_kernels.ops.attention.paged.format import PageFormat
from tilewire_kernels.program.ir import Operand, Program, ProgramInput, Step, StepOutput, TensorRef, prefix_errors
from tilewire_kernels.program.typed import Call, IndexInputs, Signature, TypedProgram, remove_dead_calls
from tilewire_kernels.specs.checks import check_disjoint
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts
from tilewire_kernels.specs.views import resolve_view


def infer_shapes(program: Program, signature: Signature) -> TypedProgram:
    """Raise `SpecError`, naming the step and field, if any step is invalid."""
    builder = _Builder(program, signature)
    for step_index, step in enumerate(program.steps):
        with prefix_errors(step.label):
            builder.add_step(step_index, step)
    return builder.build_typed_program()


class _Builder:
    def __init__(self, program: Program, signature: Signature) -> None:
        self._program = program
        self._signature = signature
        self._calls: list[Call] = []
        self._buffer_sizes: list[int] = []
        self._inputs = [self._add_buffer(layout) for layout in signature.inputs]
        self._residents = dict(zip(program.resident_names, map(self._add_buffer, signature.residents), strict=True))
        self._unmodified_slots = set(range(len(self._buffer_sizes)))
        self._cache_formats = dict(signature.cache_formats)
        self._step_outputs: list[dict[str, Layout]] = []
        self._default_outputs: dict[str, StepOutput] = {}
        self._stored: list[tuple[str, Layout, float | None]] = []
        self._index_inputs: dict[int, IndexInputs] = {}

    def add_step(self, step_index: int, step: Step) -> None:
        operation = OPERATIONS[step.operation]
        views = {name: self._resolve_operand(name, operand) for name, operand in step.inputs.items()}
        inputs = {name: self._materialize_view(stages) for name, stages in views.items()}
        cache_format = self._resolve_cache_format(step_index, step, inputs)
        if step.ttl_s and not (step.store_as or (cache_format and "k" in inputs)):
            raise SpecError("ttl_s", "has nothing to expire; give it with `store_as`, or when appending to a cache")

        check_call = (
            partial(paged.check_call, cache_format, inputs) if cache_format else partial(operation.check, inputs)
        )
        store_as, out = _resolve_output_names(
            step, lambda: list(check_call(step.options.model_copy(update={"mode": "set"})))
        )
        destinations = self._resolve_destinations(out)
        results = check_call(step.options, destinations)
        outputs = {name: destinations.get(name) or self._add_buffer(layout) for name, layout in results.items()}
        call = Call(operation, inputs, step.options, outputs, tuple(destinations), step_index, cache_format)
        self._calls.append(call)

        indices = {name: stages for name, stages in views.items() if operation.inputs[name].is_index}
        if indices:
            known = {name: stages for name, stages in indices.items() if stages[0].slot in self._unmodified_slots}
            self._index_inputs[step_index] = IndexInputs(call, known)
        self._unmodified_slots -= {layout.slot for layout in destinations.values()}
        for output, name in store_as.items():
            self._residents[name] = outputs[output]
            self._stored.append((name, outputs[output], step.ttl_s))
        # A later step may overwrite a resident tensor, so readers of the output get a copy. Unused ones are removed.
        may_change = any(later.out for later in self._program.steps[step_index + 1 :])
        copied = {name: self._add_copy(outputs[name]) for name in (*out, *(store_as if may_change else ()))}
        self._step_outputs.append(outputs | copied)
        self._default_outputs = {name: StepOutput(step_index, name) for name in outputs if name not in store_as | out}

    def build_typed_program(self) -> TypedProgram:
        requested = self._default_outputs if self._program.outputs is None else self._program.outputs
        external_slots = {layout.slot for _, layout, _ in self._stored}
        outputs = {}
        for name, source in requested.items():
            layout = self._get_step_output("outputs", source)
            outputs[name] = self._add_copy(layout) if layout.slot in external_slots else layout
            external_slots.add(outputs[name].slot)
        calls = remove_dead_calls(self._calls, external_slots)
        return TypedProgram(
            self._program, self._signature, calls, self._buffer_sizes, outputs, self._stored, self._index_inputs
        )

    def _add_buffer(self, like: Layout) -> Layout:
        self._buffer_sizes.append(like.nbytes)
        return Layout.dense(like.dtype, like.shape)._replace(slot=len(self._buffer_sizes) - 1)

    def _add_copy(self, source: Layout) -> Layout:
        self._calls.append(Call.for_copy(source, destination := self._add_buffer(source)))
        return destination

    def _get_step_output(self, field: str, source: StepOutput) -> Layout:
        outputs = self._step_outputs[source.step_index]
        name = next(iter(outputs)) if source.output is None else source.output
        if name not in outputs:
            raise SpecError(field, f"got output {name!r:.80}; that step has the outputs {', '.join(outputs)}")
        return outputs[name]

    def _resolve_operand(self, field: str, operand: Operand) -> list[Layout]:
        source = operand.source
        if isinstance(source, ProgramInput):
            stored = self._inputs[source.input_index]
        elif isinstance(source, TensorRef):
            stored = self._residents[source.name]
        else:
            assert isinstance(source, StepOutput)
            stored = self._get_step_output(field, source)
        first, *rest = resolve_view(field, stored, operand.view)
        return [first._replace(slot=stored.slot), *rest]

    def _materialize_view(self, stages: Sequence[Layout]) -> Layout:
        """Insert a copy before each reshape that strides cannot express."""
        layout = stages[0]
        for stage in stages[1:]:
            layout = stage._replace(slot=self._add_copy(layout).slot)
        return layout

    def _resolve_destinations(self, out: Mapping[str, Operand]) -> dict[str, Layout]:
        layouts = {}
        for output, operand in out.items():
            field = "out" if output == "out" else f"out.{output}"
            layouts[output], *copies = self._resolve_operand(field, operand)
            if copies:
                raise SpecError(f"{field}.view", "has a reshape that strides cannot express; reshape before slicing")
        for slot in {layout.slot for layout in layouts.values()}:
            check_disjoint({output: (0, layout) for output, layout in layouts.items() if layout.slot == slot})
        return layouts

    def _resolve_cache_format(self, step_index: int, step: Step, inputs: Layouts) -> PageFormat | None:
        cache_format = self._cache_formats.get(step_index)
        if cache_format is None:
            if step.layer is not None:
                raise SpecError("layer", "was given without `cache`; name the cache that has this layer")
            return None
        if "q" not in inputs:
            raise SpecError("q", "is required: the queries, [B, Hq, Lq, D]")
        if cache_format == step_index:
            cache_format = self._cache_formats[step_index] = paged.infer_format(inputs, step.options)
        elif isinstance(cache_format, int):
            cache_format = self._cache_formats[cache_format]
        assert isinstance(cache_format, PageFormat)
        layer_count = cache_format.layers
        if not (layer_count == 1 if step.layer is None else step.layer < layer_count):
            raise SpecError(
                "layer",
                f"got {step.layer}; the cache has layers={layer_count}, so give 0 to {layer_count - 1} "
                "(PUT /v1/caches/{name} creates a cache of several layers)",
            )
        return cache_format


def _resolve_output_names(
    step: Step, list_outputs: Callable[[], list[str]]
) -> tuple[dict[str, str], dict[str, Operand]]:
    """Return the step's `store_as` and `out`, each keyed by output name."""
    if not (step.store_as or step.out):
        return {}, {}
    outputs = list_outputs()
    store_as, out = _key_by_output("store_as", step.store_as, outputs), _key_by_output("out", step.out, outputs)
    if both := store_as.keys() & out.keys():
        raise SpecError("store_as", f"was given as well as `out` for output {min(both)}; give one of them")
    targets = [*map(TensorRef, store_as.values()), *{source for source, _ in out.values()}]
    if len(set(targets)) < len(targets):
        raise SpecError("store_as", "got a name that another output of this step is written to; give each its own")
    return store_as, out


def _key_by_output[T](field: str, targets: Mapping[str | None, T], outputs: Sequence[str]) -> dict[str, T]:
    if None in targets and len(outputs) > 1:
        raise SpecError(
            field,
            f"expected a mapping from output name to tensor, because the operation has {len(outputs)} outputs "
            f"({', '.join(outputs)}); got a single tensor",
        )
    named = {outputs[0] if output is None else output: target for output, target in targets.items()}
    if unknown := named.keys() - outputs:
        raise SpecError(field, f"got output {min(unknown)!r:.80}; this call gives {', '.join(outputs)}")
    return named
