"""Decides whether several calls of a program can run as one, with their inputs and outputs stacked along the batch."""

from collections.abc import Mapping
from typing import NamedTuple

from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.paged.checks import count_sequences
from tilewire_kernels.ops.attention.shapes import to_heads_first
from tilewire_kernels.program.ir import ProgramInput, TensorRef
from tilewire_kernels.program.typed import Signature, TypedProgram
from tilewire_kernels.specs.layout import Layout

_PER_HEAD_INPUTS = ("sinks", "alibi_slopes")


class BatchSpec(NamedTuple):
    """Calls of one program can be batched if they have equal specs and equal values of their shared inputs."""

    signature: Signature
    """That of one call, with the batch as the leading dimension of each stacked input, and masks of one column."""
    shared_inputs: tuple[int, ...]
    """The indices of the inputs that are not stacked. Resident tensors are shared too."""
    masks: tuple[tuple[int, int], ...]
    """The input index and step index of each mask. Its columns are padded to the width of the step's page table."""

    def stack_signature(self, call_count: int, kv_lens: Mapping[int, int]) -> Signature:
        """Return the signature of `call_count` calls. `kv_lens` has the padded key count of each masked step."""
        shapes = [
            list(layout.shape) if index in self.shared_inputs else [call_count * layout.shape[0], *layout.shape[1:]]
            for index, layout in enumerate(self.signature.inputs)
        ]
        for input_index, step_index in self.masks:
            shapes[input_index][-1] = max(shapes[input_index][-1], kv_lens[step_index])
        dtypes = [layout.dtype for layout in self.signature.inputs]
        return self.signature._replace(inputs=tuple(map(Layout.dense, dtypes, shapes)))


def find_batch_spec(typed: TypedProgram) -> BatchSpec | None:
    """Return None unless the rows are provably independent: every step attends to caches, and stores nothing."""
    steps, layouts = typed.program.steps, list(typed.signature.inputs)
    if len(typed.cache_calls) < len(steps) or any(step.store_as or step.out for step in steps):
        return None
    shapes: dict[int, set[tuple[int, ...] | None]] = {index: set() for index in range(len(layouts))}
    masks = []
    for step_index, call in typed.cache_calls.items():
        assert isinstance(call.options, AttentionOptions)
        sequence_count = count_sequences(call.inputs)
        for name, (source, view) in steps[step_index].inputs.items():
            if name in _PER_HEAD_INPUTS and isinstance(source, TensorRef):
                continue
            if not isinstance(source, ProgramInput) or view or name.startswith("cu_seqlens"):
                return None
            shapes[source.input_index].add(_get_row_shape(name, call.inputs[name], call.options, sequence_count))
            if name == "mask":
                masks.append((source.input_index, step_index))
    # An input that has two roles, such as q and mask, cannot be stacked for both.
    if any(len(roles) != 1 for roles in shapes.values()):
        return None
    if not all(layout.numel for layout in layouts):
        return None
    row_shapes = [roles.pop() for roles in shapes.values()]
    inputs = [
        Layout.dense(layout.dtype, shape) if shape else layout
        for layout, shape in zip(layouts, row_shapes, strict=True)
    ]
    cache_formats = tuple((index, call.cache_format) for index, call in typed.cache_calls.items() if call.cache_format)
    shared_inputs = tuple(index for index, shape in enumerate(row_shapes) if not shape)
    signature = Signature(tuple(inputs), typed.signature.residents, cache_formats)
    return BatchSpec(signature, shared_inputs, tuple(masks))


def _get_row_shape(name: str, layout: Layout, options: AttentionOptions, sequence_count: int) -> tuple[int, ...] | None:
    """Return the shape of an attention input with the batch as its leading dimension, or None if it has no batch."""
    if name in _PER_HEAD_INPUTS:
        return None
    if name == "mask":
        return sequence_count, *(1, 1, 1, *layout.shape)[-3:-1], 1
    if name in ("kv_len", "q_offset"):
        return (sequence_count,)
    _, head_count, length, head_dim = to_heads_first(layout, name, (), options).shape
    return sequence_count, *((length, head_count) if options.layout == "bshd" else (head_count, length)), head_dim
