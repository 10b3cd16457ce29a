"""The inputs, validation and cost model of attention."""

import numpy as np
from numpy.typing import NDArray

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.options import MAX_OFFSET, UNBOUNDED, AttentionOptions
from tilewire_kernels.ops.attention.shapes import AttentionSizes, check_sizes
from tilewire_kernels.specs.checks import check_dtype
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import IndexValues, InputSpec, Layouts, Operation, OutputSpec

QUERY_DTYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)

# The cost model's constants, in units of the time of one FLOP.
_SEQUENCE_COST = 3 << 22  # The CPU backend loops over sequences in Python if a call has index inputs.
_HEAD_COST = 1 << 15  # Each head of each sequence takes a GPU program, or two matrix multiplications on the CPU.
_ROW_COST = 1 << 14
_MIN_SCORE_COST = 256  # Narrow heads save arithmetic but no time, since the softmax remains.
_MIN_MODIFIED_SCORE_COST = 768  # With a softcap or ALiBi.


def _infer_outputs(inputs: Layouts, options: AttentionOptions) -> dict[str, OutputSpec]:
    q = inputs["q"]
    check_dtype("q", q, QUERY_DTYPES)
    for name in "kv":
        check_dtype(name, inputs[name], (q.dtype, *FLOAT8_DTYPES))
    sizes = check_sizes(inputs, options)
    _check_vectors(inputs, sizes)
    if "mask" in inputs:
        _check_mask(inputs["mask"], inputs, sizes)
    _check_alignment(inputs, options, sizes)
    outputs = {"out": OutputSpec((*q.shape[:-1], sizes.v_head_dim), q.dtype)}
    if options.return_lse:
        outputs["lse"] = OutputSpec(q.shape[:-1], DType.FLOAT32, follows_out_dtype=False)
    return outputs


def _check_vectors(inputs: Layouts, sizes: AttentionSizes) -> None:
    per_sequence, per_head = (sizes.batch_size, "sequence"), (sizes.head_count, "query head")
    counts = {"kv_len": per_sequence, "q_offset": per_sequence, "alibi_slopes": per_head, "sinks": per_head}
    for name, (count, unit) in counts.items():
        if name in inputs and (inputs[name].rank > 1 or inputs[name].numel != count):
            raise SpecError(name, f"got shape {list(inputs[name].shape)}; give [{count}], one for each {unit}")


def _check_mask(mask: Layout, inputs: Layouts, sizes: AttentionSizes) -> None:
    if mask.dtype.is_integer:
        raise SpecError("mask", f"got {mask.dtype}; use bool (true attends) or a float dtype (added to the scores)")
    if "cu_seqlens_q" in inputs or "cu_seqlens_k" in inputs:
        raise SpecError("mask", "is not supported with packed sequences; pad them to one length, or omit the mask")
    scores_shape = [sizes.batch_size, sizes.head_count, sizes.q_len, sizes.kv_len]
    if not mask.broadcasts_to(scores_shape):
        raise SpecError(
            "mask", f"got shape {list(mask.shape)}; it must broadcast to [B, Hq, Lq, Lk], here {scores_shape}"
        )


def _check_alignment(inputs: Layouts, options: AttentionOptions, sizes: AttentionSizes) -> None:
    if options.align and "q_offset" in inputs:
        raise SpecError("align", f"got {options.align} as well as q_offset; give one of them")
    if "kv_len" in inputs:
        _require_alignment(inputs, options, "kv_len is given")
    if ("cu_seqlens_q" in inputs) != ("cu_seqlens_k" in inputs):
        _require_alignment(inputs, options, "only one of q and k is packed")
    if sizes.q_len != sizes.kv_len:
        _require_alignment(inputs, options, f"there are {sizes.q_len} queries and {sizes.kv_len} keys")


def _require_alignment(inputs: Layouts, options: AttentionOptions, reason: str) -> None:
    positions_matter = options.window != (UNBOUNDED, UNBOUNDED) or "alibi_slopes" in inputs
    if positions_matter and not options.align and "q_offset" not in inputs:
        raise SpecError(
            "align",
            f"is required, since positions matter and {reason}; give align=start (the first query is aligned with "
            "the first key, as in PyTorch), align=end (the last with the last, as in FlashAttention) or q_offset",
        )


def _check_indices(inputs: Layouts, options: AttentionOptions, values: IndexValues) -> None:
    if not values:
        return
    sizes = check_sizes(inputs, options)
    totals = {"cu_seqlens_q": sizes.q_len, "cu_seqlens_k": sizes.kv_len}
    lengths = {
        name: _compute_sequence_lengths(name, values[name], total) for name, total in totals.items() if name in values
    }
    if len(lengths) == 2 and not np.array_equal(lengths["cu_seqlens_q"], lengths["cu_seqlens_k"]):
        _require_alignment(inputs, options, "a sequence has unequal numbers of queries and keys")
    if "kv_len" in values:
        _check_range("kv_len", values["kv_len"], 0, lengths.get("cu_seqlens_k", sizes.kv_len))
    if "q_offset" in values:
        _check_range("q_offset", values["q_offset"], -MAX_OFFSET, MAX_OFFSET)


def _compute_sequence_lengths(field: str, offsets: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    if offsets[0] != 0 or offsets[-1] != total:
        raise SpecError(field, f"runs from {offsets[0]} to {offsets[-1]}; it must run from 0 to the total, {total}")
    if (decreases := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        raise SpecError(
            field, f"got {offsets[decreases[0] + 1]} after {offsets[decreases[0]]}; offsets cannot decrease"
        )
    return np.diff(offsets)


def _check_range(field: str, values: NDArray[np.int64], low: int, high: int | NDArray[np.int64]) -> None:
    values = values.ravel()
    if (invalid_indices := np.flatnonzero((values < low) | (values > high))).size:
        sequence = invalid_indices[0]
        maximum = np.broadcast_to(high, values.shape)[sequence]
        raise SpecError(field, f"got {values[sequence]} for sequence {sequence}; it must be from {low} to {maximum}")


def _count_flops(inputs: Layouts, options: AttentionOptions) -> int:
    """Estimate the FLOPs as if every query were the middle one of a sequence of average length."""
    sizes = check_sizes(inputs, options)
    kv_len = sizes.kv_len // max(sizes.batch_size, 1) if "cu_seqlens_k" in inputs else sizes.kv_len
    q_len = sizes.q_len // max(sizes.batch_size, 1) if "cu_seqlens_q" in inputs else sizes.q_len
    left, right = options.window
    middle_position = q_len // 2 + (0 if options.align == "start" else kv_len - q_len)
    attended_key_count = max(min(middle_position + right + 1, kv_len) - max(middle_position - left, 0), 0)
    return 2 * inputs["q"].numel // sizes.head_dim * attended_key_count * (sizes.head_dim + sizes.v_head_dim)


def estimate_overhead(inputs: Layouts, options: AttentionOptions, values: IndexValues | None = None) -> int:
    """Bound the time that a call takes beyond its FLOP count, on either backend and for any data.

    If q and k are both packed, the time depends on the distribution of lengths. Without their offsets in `values`, this
    assumes equal lengths.
    """
    sizes = check_sizes(inputs, options)
    q_lens, kv_lens = (
        np.diff(values[name])
        if values and name in values
        else total / (max(sizes.batch_size, 1) if name in inputs else 1)
        for name, total in (("cu_seqlens_q", sizes.q_len), ("cu_seqlens_k", sizes.kv_len))
    )
    left, right = options.window
    masked_keys = np.minimum(q_lens, kv_lens) / 2 if right == 0 and "q_offset" not in inputs else 0
    # A block of up to 256 queries covers all of their windows. Reading a key costs as much as two more queries.
    score_count = np.mean((q_lens + 2) * np.minimum(kv_lens - masked_keys, left + right + np.minimum(q_lens, 256)))
    min_score_cost = _MIN_MODIFIED_SCORE_COST if options.softcap or "alibi_slopes" in inputs else _MIN_SCORE_COST
    score_cost = max(2 * (sizes.head_dim + sizes.v_head_dim), min_score_cost)
    head_cost = _HEAD_COST + np.mean(q_lens) * _ROW_COST + score_count * score_cost
    sequence_cost = sizes.head_count * head_cost + (0 if inputs.keys().isdisjoint(INDEX_INPUTS) else _SEQUENCE_COST)
    return max(int(sizes.batch_size and sizes.batch_size * sequence_cost) - _count_flops(inputs, options), 0)


def _estimate_index_overhead(inputs: Layouts, options: AttentionOptions, values: IndexValues) -> int:
    """The worst case for packed offsets is one sequence that has every token."""
    worst_case = {
        name: np.minimum(np.arange(inputs[name].numel), 1) * inputs[name[-1]].shape[0]
        for name in inputs.keys() & {"cu_seqlens_q", "cu_seqlens_k"}
    }
    return max(estimate_overhead(inputs, options, {**worst_case, **values}) - estimate_overhead(inputs, options), 0)


OPERATION = Operation(
    name="attention",
    summary="softmax(scale · q kᵀ) v in one pass, with grouped heads, masks, windows and ragged batches.",
    inputs={
        "q": InputSpec("the queries, [B, Hq, Lq, D]"),
        "k": InputSpec("the keys, [B, Hk, Lk, D]"),
        "v": InputSpec("the values, [B, Hk, Lk, Dv]"),
        "mask": InputSpec("bool (true attends) or float (added), broadcast to [B, Hq, Lq, Lk]", required=False),
        "kv_len": InputSpec("how many keys of each sequence are valid, [B]", required=False, is_index=True),
        "q_offset": InputSpec("the position of each sequence's first query, [B]", required=False, is_index=True),
        "cu_seqlens_q": InputSpec("each sequence's start in a packed q, [B + 1]", required=False, is_index=True),
        "cu_seqlens_k": InputSpec("each sequence's start in packed k and v, [B + 1]", required=False, is_index=True),
        "alibi_slopes": InputSpec("subtracted from a score per token of distance, [Hq]", required=False),
        "sinks": InputSpec("an extra score in each row's softmax, with no value vector, [Hq]", required=False),
    },
    options=AttentionOptions,
    infer_outputs=_infer_outputs,
    count_flops=_count_flops,
    check_indices=_check_indices,
    estimate_overhead=estimate_overhead,
    estimate_index_overhead=_estimate_index_overhead,
)
INDEX_INPUTS = tuple(name for name, spec in OPERATION.inputs.items() if spec.is_index)
