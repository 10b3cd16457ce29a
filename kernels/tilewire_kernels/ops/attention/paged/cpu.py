"""Paged attention on the CPU: write the new tokens into their pages, then attend to the pages of each sequence."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tilewire_kernels.ops.attention import cpu
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.paged.format import PagedOptions, PageFormat, new_tokens
from tilewire_kernels.runtime.arrays import TORCH_DTYPES, StridedView, wrap_address
from tilewire_kernels.runtime.cpu_epilogue import store_output
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts

_CPU = torch.device("cpu")


def compute_outputs(inputs: Mapping[str, Tensor], options: PagedOptions, outputs: Layouts) -> dict[str, Tensor]:
    format = options.format
    results = {name: torch.empty(layout.shape) for name, layout in outputs.items() if not layout.numel}
    if "runs" in inputs:
        _append_tokens(inputs, options)
        results["runs"] = inputs["runs"]
    if outputs["out"].numel:
        token_elements = format.kv_heads * (format.head_dim + format.v_head_dim)
        keys = (
            cpu.KVSource(length, partial(_gather_tokens, addresses, options), token_elements)
            for length, addresses in zip(inputs["lengths"].tolist(), inputs["table"].tolist(), strict=True)
        )
        layouts = {name: layout for name, layout in outputs.items() if name != "runs"}
        results |= cpu.attend_batches(cpu.iter_sequences(inputs, options, keys), inputs, options, layouts)
    return results


@lru_cache(8192)
def _get_page_views(address: int, format: PageFormat, layer: int) -> list[Tensor]:
    """Return K and V of one layer of a page, each [1, Hk, PAGE_TOKENS, head_dim]. They do not own the memory."""
    page = wrap_address(address, format.page_bytes, format.dtype, _CPU)
    views = [page.as_strided(layout.shape, layout.strides, layout.offset) for layout in format.get_kv_layouts(layer)]
    return [views[0][None, ..., : format.head_dim], views[1][None, ..., : format.v_head_dim]]


def _append_tokens(inputs: Mapping[str, Tensor], options: PagedOptions) -> None:
    runs = [run for run in inputs["runs"].tolist() if run[3]]
    for index, (tokens, scale) in enumerate(
        zip(new_tokens(inputs, options), (options.k_scale, options.v_scale), strict=True)
    ):
        if tokens.dtype != TORCH_DTYPES[options.format.dtype]:
            tokens = tokens.float() / scale
        for address, slot, token_index, count in runs:
            row, start = divmod(token_index, tokens.shape[2])
            page = _get_page_views(address, options.format, options.layer)[index]
            store_output(page[:, :, slot : slot + count], tokens[row : row + 1, :, start : start + count])


def _gather_tokens(addresses: Sequence[int], options: PagedOptions, tokens: slice) -> list[Tensor]:
    """Return K and V for a range of one sequence's tokens. A range within one page is not copied."""
    format, start, stop = options.format, tokens.start, max(tokens.stop, tokens.start)
    parts = [
        [
            view[:, :, max(start - first, 0) : stop - first]
            for view in _get_page_views(addresses[first // PAGE_TOKENS], format, options.layer)
        ]
        for first in range(start - start % PAGE_TOKENS, stop if stop > start else 0, PAGE_TOKENS)
    ]
    if len(parts) == 1:
        return parts[0]
    shapes = [(1, format.kv_heads, stop - start, dim) for dim in (format.head_dim, format.v_head_dim)]
    gathered = [StridedView.empty(Layout.dense(format.dtype, shape), _CPU).memory for shape in shapes]
    for views, out in zip(zip(*parts, strict=True), gathered, strict=False):
        torch.cat(views, 2, out=out)
    return gathered
