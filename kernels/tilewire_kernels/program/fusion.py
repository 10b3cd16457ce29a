"""Replaces sequences of calls by single kernels."""

from collections import Counter
from collections.abc import Collection, Sequence

from tilewire_kernels.ops.matmul import segment_max
from tilewire_kernels.ops.reduce.spec import Op, ReduceOptions, get_reduced_dims
from tilewire_kernels.program.typed import Call
from tilewire_kernels.specs.layout import Layout

_MAX_SEGMENT_MAX_ROWS = 1 << 30
"""One block walks a whole segment. With this bound, even one that has every row ends well within the watchdog."""


def fuse_calls(calls: Sequence[Call], external_slots: Collection[int], validated_steps: Collection[int]) -> list[Call]:
    """Fuse adjacent calls whose intermediate result has no other reader and is not in `external_slots`.

    `validated_steps` are those whose index inputs the host checks. Overlapping segments could take unbounded time.
    """
    reader_counts = Counter(layout.slot for call in calls for layout in call.inputs.values())
    fused = list(calls)
    for index in range(len(calls) - 1):
        producer, consumer = fused[index : index + 2]
        is_private = all(
            reader_counts[out.slot] == 1 and out.slot not in external_slots for out in producer.outputs.values()
        )
        if (
            is_private
            and consumer.step_index in validated_steps
            and (replacement := _fuse_segment_max(producer, consumer))
        ):
            fused[index : index + 2] = replacement
    return fused


def _fuse_segment_max(matmul: Call, reduction: Call) -> tuple[Call, Call] | None:
    """Turn a matmul and a max over segments into one kernel, and a copy that applies the reduction's epilogue."""
    options, product = reduction.options, matmul.outputs.get("out")
    if not (isinstance(options, ReduceOptions) and options.op == Op.MAX and "segments" in reduction.inputs):
        return None
    if matmul.operation.name != "matmul" or matmul.inputs.keys() != {"a", "b"}:
        return None
    if product != reduction.inputs["x"] or product.rank != 2:
        return None
    # Segments of columns are segments of rows of the transposed product.
    order, names = ((0, 1), "ab") if get_reduced_dims(options, 2) == (0,) else ((1, 0), "ba")
    (a, b), segments = (matmul.inputs[name].permute(order) for name in names), reduction.inputs["segments"]
    if a.shape[0] > _MAX_SEGMENT_MAX_ROWS or not segment_max.should_fuse(a, b, segments, product.dtype):
        return None
    # The maxima are smaller than the product, and take over its buffer.
    maxima = Layout.dense(product.dtype, (segments.numel - 1, b.shape[1]))._replace(slot=product.slot)
    kernel = Call(segment_max.OPERATION, {"a": a, "b": b, "segments": segments}, matmul.options, {"out": maxima})
    copy = Call.for_copy(maxima.permute(order), reduction.outputs["out"])
    return kernel, copy._replace(options=copy.operation.options(mode=options.mode), destinations=reduction.destinations)
