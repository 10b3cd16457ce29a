"""Attention on the CPU: divides a call into batches without padding, which `cpu_batch` computes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.cpu_batch import (
    AttentionOutputs,
    Batch,
    attend_batch,
    attend_in_float64,
    get_attended_keys,
    select_compute_dtype,
)
from tilewire_kernels.ops.attention.options import MAX_OFFSET, AttentionOptions
from tilewire_kernels.ops.attention.shapes import is_length_first, to_heads_first, view_qkv
from tilewire_kernels.ops.attention.spec import INDEX_INPUTS
from tilewire_kernels.ops.merge.cpu import merge_shards
from tilewire_kernels.runtime.arrays import DTYPES
from tilewire_kernels.specs.operation import Layouts

_MAX_SHARDED_Q_LEN = 16
_LARGE_PAGE_ELEMENTS = 1 << 18  # A page of this many elements gets its own call, which reads it without a copy.
_SHARD_ELEMENTS = 1 << 21  # A copy of this many elements of K and V is still in cache when it is read.
# A float32 `lse` is max + log(sum). Above this magnitude, it is too coarse to weight a shard or a sink.
_MAX_PRECISE_LSE = 64

# A batch split along its keys: a function that loads the keys from `start` to `stop`, and the shard boundaries.
Shards = tuple[Callable[[int, int], Batch], Sequence[int]]


class KVSource(NamedTuple):
    """The K and V of a batch without padding."""

    length: int
    load_keys: Callable[[slice], Sequence[Tensor]]  # Returns a range of K and V, each [B, Hk, L, head_dim].
    copied_elements: int  # The elements per token that are copied before use, to gather or to upcast them.


def compute_outputs(inputs: Mapping[str, Tensor], options: AttentionOptions, outputs: Layouts) -> dict[str, Tensor]:
    q, k, v = view_qkv(inputs, options)
    needs_upcast = k.dtype != select_compute_dtype(q.dtype, q.shape[2] * q.shape[1] // k.shape[1])

    def make_source(k: Tensor, v: Tensor) -> KVSource:
        batch_size, head_count, length, head_dim = k.shape
        return KVSource(
            length,
            partial(_slice_keys, (k, v)),
            needs_upcast * batch_size * head_count * (head_dim + v.shape[3]),
        )

    if inputs.keys().isdisjoint(INDEX_INPUTS):
        return attend_batches(
            [_make_shards(q, make_source(k, v), None, _normalize_mask(inputs), options)], inputs, options, outputs
        )
    sources = map(make_source, *(_split_sequences(tensor, inputs.get("cu_seqlens_k")) for tensor in (k, v)))
    return attend_batches(iter_sequences(inputs, options, sources), inputs, options, outputs)


def attend_batches(
    batches: Iterable[Shards], inputs: Mapping[str, Tensor], options: AttentionOptions, outputs: Layouts
) -> dict[str, Tensor]:
    may_round = outputs["out"].dtype == DTYPES[inputs["q"].dtype] and options.mode == "set"
    may_round = may_round and options.v_scale == 1 and "sinks" not in inputs
    slopes = inputs["alibi_slopes"].float().reshape(1, -1, 1, 1) if "alibi_slopes" in inputs else None
    sinks = inputs["sinks"].float().reshape(-1, 1) if "sinks" in inputs else None
    # A small sink competes only with a small `lse`, so it can be applied afterwards. A large one joins the softmax.
    if sinks is not None and sinks.nan_to_num(0, 0, 0).abs().max() > _MAX_PRECISE_LSE / 2:
        batch_outputs = [
            attend_in_float64(load_keys(bounds[0], bounds[-1]), slopes, sinks, options) for load_keys, bounds in batches
        ]
        sinks = None
    else:
        batch_outputs = [_attend_shards(shards, slopes, options, may_round) for shards in batches]
    axis = 2 if "cu_seqlens_q" in inputs else 0
    out, lse = (
        batch_outputs[0]
        if len(batch_outputs) == 1
        else (torch.cat(parts, axis) for parts in zip(*batch_outputs, strict=True))
    )
    if sinks is not None:
        key_fraction = (lse - sinks).sigmoid_().masked_fill_(lse == -torch.inf, 0)
        out, lse = out.mul_(key_fraction[..., None]), torch.logaddexp(lse, sinks)
    if options.v_scale != 1:
        out.mul_(options.v_scale)
    rank, results = inputs["q"].dim(), dict(zip(outputs, (out, lse), strict=False))
    if is_length_first(rank, "q", inputs, options):
        results = {name: result.transpose(1, 2) for name, result in results.items()}
    return results if rank == 4 else {name: result.reshape(outputs[name].shape) for name, result in results.items()}


def _attend_shards(
    shards: Shards, slopes: Tensor | None, options: AttentionOptions, may_round: bool
) -> AttentionOutputs:
    load_keys, bounds = shards
    if len(bounds) > 2:
        results = (attend_batch(load_keys(*span), slopes, options, may_round) for span in pairwise(bounds))
        # Keeping each result in its own allocation would fragment the heap, so each shard's copy would page-fault.
        parts, lse = (x.expand(len(bounds) - 1, *x.shape).float().contiguous() for x in next(results))
        for index, result in enumerate(results, 1):
            parts[index], lse[index] = result
        if not (lse.amax(0).abs() > _MAX_PRECISE_LSE).any():
            return merge_shards(parts, lse)
    return attend_batch(load_keys(bounds[0], bounds[-1]), slopes, options, may_round)


def iter_sequences(
    inputs: Mapping[str, Tensor], options: AttentionOptions, sources: Iterable[KVSource]
) -> Iterator[Shards]:
    """Yield each sequence of a ragged call. `sources` has their K and V before `kv_len` is applied."""
    q_sequences = _split_sequences(to_heads_first(inputs["q"], "q", inputs, options), inputs.get("cu_seqlens_q"))
    index_values = {name: inputs[name].reshape(-1).tolist() for name in ("kv_len", "q_offset") if name in inputs}
    mask = _normalize_mask(inputs)
    for index, (q, source) in enumerate(zip(q_sequences, sources, strict=True)):
        valid_source = (
            source._replace(length=min(max(index_values["kv_len"][index], 0), source.length))
            if "kv_len" in index_values
            else source
        )
        offset = (
            min(max(index_values["q_offset"][index], -MAX_OFFSET), MAX_OFFSET) if "q_offset" in index_values else None
        )
        mask_slice = mask[index : index + 1] if mask is not None and len(mask) > 1 else mask
        yield _make_shards(q, valid_source, offset, mask_slice, options)


def _normalize_mask(inputs: Mapping[str, Tensor]) -> Tensor | None:
    """Return the mask with rank 4, and size 1 in each broadcast dimension."""
    if (mask := inputs.get("mask")) is None:
        return None
    dims = [(1, 1)] * (4 - mask.dim()) + list(zip(mask.shape, mask.stride(), strict=True))
    return mask.as_strided([size if stride else min(size, 1) for size, stride in dims], [stride for _, stride in dims])


def _make_shards(
    q: Tensor, source: KVSource, offset: int | None, mask: Tensor | None, options: AttentionOptions
) -> Shards:
    """Cover only the keys that some query attends to. With few queries, copy K and V in cache-sized shards."""
    q_len = q.shape[2]
    if offset is None:
        offset = 0 if options.align == "start" else source.length - q_len
    attended, boundaries = get_attended_keys(slice(0, q_len), offset, source.length, options), range(0)
    if source.copied_elements and q_len <= _MAX_SHARDED_Q_LEN:
        page_elements = source.copied_elements * PAGE_TOKENS
        step = PAGE_TOKENS * (1 if page_elements >= _LARGE_PAGE_ELEMENTS else _SHARD_ELEMENTS // page_elements)
        boundaries = range(attended.start - attended.start % step + step, attended.stop, step)

    def load_shard(start: int, stop: int) -> Batch:
        k, v = source.load_keys(slice(start, stop))
        mask_slice = mask if mask is None or mask.shape[3] == 1 else mask[..., start:stop]
        return Batch(q, k, v, mask_slice, offset - start)

    return load_shard, [attended.start, *boundaries, attended.stop]


def _slice_keys(tensors: Sequence[Tensor], key_range: slice) -> Sequence[Tensor]:
    key_count = key_range.stop - key_range.start
    return (
        tensors
        if key_count == tensors[0].shape[2]
        else [tensor.narrow(2, key_range.start, key_count) for tensor in tensors]
    )


def _split_sequences(tensor: Tensor, offsets: Tensor | None) -> Sequence[Tensor]:
    if offsets is None:
        return tensor.unsqueeze(1).unbind()
    # As on a GPU, unvalidated offsets still assign every token to exactly one sequence.
    total = tensor.shape[2]
    bounds = accumulate([0, *(min(offset, total) for offset in offsets.tolist()[1:-1]), total], max)
    return tensor.split_with_sizes([stop - start for start, stop in pairwise(bounds)], 2)
