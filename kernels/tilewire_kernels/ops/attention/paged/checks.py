"""Validation and cost of attention over pages."""

from collections.abc import Sequence

import numpy as np

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.paged.format import PagedOptions, PageFormat, get_paged_options
from tilewire_kernels.ops.attention.shapes import check_sizes, to_heads_first
from tilewire_kernels.ops.attention.spec import OPERATION
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import IndexValues, Layouts, Options


def infer_format(inputs: Layouts, options: Options) -> PageFormat:
    """Return the format of a new cache for the call's k and v."""
    assert isinstance(options, AttentionOptions)
    check_sizes(_add_key_offsets(inputs), options)
    k, v = (to_heads_first(inputs[name], "q", inputs, options) for name in "kv")
    if not k.shape[1]:
        raise SpecError("k", "got no heads; a cache has at least one")
    return PageFormat(k.shape[1], k.shape[3], v.shape[3], k.dtype)


def check_call(
    format: PageFormat, inputs: Layouts, options: Options, out: Layouts | None = None, kv_len: int | None = None
) -> dict[str, Layout]:
    """Validate a call and return each output's layout. Only a mask depends on `kv_len`, the greatest length."""
    paged = get_paged_options(format, options, "q_offset" in inputs)
    if "cu_seqlens_k" in inputs and not inputs.keys() >= {"cu_seqlens_q", "k"}:
        raise SpecError("cu_seqlens_k", "with a cache, it packs new tokens; give it only with cu_seqlens_q, k and v")
    if kv_len is None:
        kv_len = inputs["mask"].shape[-1] if "mask" in inputs and inputs["mask"].rank else 1
    try:
        outputs = OPERATION.check(_get_unpaged_inputs(inputs, paged, kv_len), paged, out)
    except SpecError as error:
        if error.field not in ("k", "v"):
            raise
        raise SpecError("cache", f"does not match q: used as {error.field}, {error.problem}") from None
    if "k" in inputs:
        _check_new_tokens(inputs, paged)
    return outputs


def check_indices(format: PageFormat, inputs: Layouts, options: Options, values: IndexValues, kv_len: int) -> None:
    paged = get_paged_options(format, options, "q_offset" in inputs)
    unpaged = _get_unpaged_inputs(inputs, paged, kv_len)
    OPERATION.check_indices(unpaged, paged, {name: values[name] for name in values if name in unpaged})


def count_sequences(inputs: Layouts) -> int:
    if "cu_seqlens_q" in inputs:
        return inputs["cu_seqlens_q"].numel - 1
    return inputs["q"].shape[0] if inputs["q"].rank == 4 else 1


def count_new_tokens(format: PageFormat, inputs: Layouts, options: Options, values: IndexValues) -> Sequence[int]:
    """Return the number of tokens that the call appends to each sequence, and validate any offsets that give it."""
    assert isinstance(options, AttentionOptions)
    if "cu_seqlens_q" not in inputs:
        k = inputs["k"]
        return [k.shape[-3 if options.layout == "bshd" and k.rank > 2 else -2]] * count_sequences(inputs)
    name = "cu_seqlens_k" if "cu_seqlens_k" in inputs else "cu_seqlens_q"
    if name not in values:
        raise SpecError(name, "is computed by an earlier step; to append with it, send it or store it beforehand")
    paged = get_paged_options(format, options, "q_offset" in inputs)
    with_offsets = _add_key_offsets(inputs)
    try:
        OPERATION.check_indices(with_offsets, paged, {"cu_seqlens_k": values[name]})
    except SpecError as error:
        raise SpecError(name, error.problem) from None
    return np.diff(values[name]).tolist()  # type: ignore[no-any-return]


def estimate_overhead(format: PageFormat, inputs: Layouts, options: Options, kv_len: int) -> int:
    paged = get_paged_options(format, options, "q_offset" in inputs)
    # Like a call with `kv_len`, a paged call runs one sequence at a time on the CPU.
    lengths = {"kv_len": Layout.dense(DType.INT64, [count_sequences(inputs)])}
    return OPERATION.estimate_overhead({**_get_unpaged_inputs(inputs, paged, kv_len), **lengths}, paged)


def _get_unpaged_inputs(inputs: Layouts, options: PagedOptions, kv_len: int) -> Layouts:
    return options.format.as_inputs(inputs, options, max(count_sequences(inputs), 0), kv_len)


def _add_key_offsets(inputs: Layouts) -> Layouts:
    return {"cu_seqlens_k": inputs["cu_seqlens_q"], **inputs} if "cu_seqlens_q" in inputs else inputs


def _check_new_tokens(inputs: Layouts, options: PagedOptions) -> None:
    format = options.format
    dtypes = dict.fromkeys((format.dtype, inputs["q"].dtype))
    if inputs["k"].dtype not in dtypes or inputs["v"].dtype != inputs["k"].dtype:
        received = f"{inputs['k'].dtype}, and v as {inputs['v'].dtype}"
        raise SpecError("k", f"got {received}; this cache takes both as {' or '.join(dtypes)}")
    new_format = infer_format(inputs, options)
    if new_format.kv_heads != format.kv_heads:
        raise SpecError("k", f"got {new_format.kv_heads} heads; the cache has {format.kv_heads}")
    if new_format.v_head_dim != format.v_head_dim:
        raise SpecError("v", f"got head_dim {new_format.v_head_dim}; the cache has v_head_dim {format.v_head_dim}")
