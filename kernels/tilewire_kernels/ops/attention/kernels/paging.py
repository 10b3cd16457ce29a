"""Appends tokens to pages, and gathers pages into a dense tensor."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewire_kernels.device import tiles
from tilewire_kernels.device.casts import decode_values, encode_values, get_storage_type
from tilewire_kernels.ops.attention.arguments import AppendArgs, PageTableArgs
from tilewire_kernels.ops.attention.kernels.block_loads import PAGE_TOKENS, load_page_address
from tilewire_kernels.ops.attention.kernels.tile_scheduler import compute_offset
from tilewire_kernels.planning.arguments import FastDivmod


@triton.jit
def append_tokens(
    runs: tl.tensor,  # [run_count, 4]
    k: AppendArgs,
    v: AppendArgs,
    head_count: FastDivmod,
    new_token_count: FastDivmod,
    SOURCE: tl.constexpr,
    STORED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each run has four words: a page's address, its first slot to fill, the first new token, and the token count."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    run_index, head = tiles.fast_divmod(tl.program_id(0), head_count)
    run = runs + 4 * run_index
    page = tl.load(run).to(tl.pointer_type(get_storage_type(STORED)))
    token = tiles.get_tile_indices(tl.program_id(1), BLOCK_TOKENS)
    slot = head.to(tl.int64) * PAGE_TOKENS + tl.load(run + 1) + token
    batch, row = tiles.fast_divmod(tl.load(run + 2).to(tl.int32), new_token_count)
    in_bounds = token < tl.load(run + 3)
    _write_rows(k, compute_offset(k.strides, batch, head, row + token), page, slot, in_bounds, SOURCE, STORED, BLOCK_D)
    _write_rows(v, compute_offset(v.strides, batch, head, row + token), page, slot, in_bounds, SOURCE, STORED, BLOCK_D)


@triton.jit
def _write_rows(
    source: AppendArgs,
    row_offsets: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    in_bounds: tl.tensor,
    SOURCE: tl.constexpr,
    STORED: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    for start_n in range(0, source.padded_head_dim, BLOCK_D):
        column = start_n + tl.arange(0, BLOCK_D)[None, :]
        values = tl.load(
            source.base + row_offsets[:, None] + column * source.column_stride,
            in_bounds[:, None] & (column < source.head_dim),
            0,
        )
        if SOURCE != STORED:
            values = encode_values(tl.div_rn(decode_values(values, SOURCE), source.scale), STORED)
        offsets = source.page_offset + slot[:, None] * source.padded_head_dim + column
        tl.store(page + offsets, values, in_bounds[:, None] & (column < source.padded_head_dim))


@triton.jit
def gather_pages(
    pages: PageTableArgs,
    lengths: tl.tensor,  # [B]
    out: tl.tensor,  # [B, Hk, page_count * PAGE_TOKENS, row_bytes]
    row_bytes: tl.tensor,
    head_count: tl.tensor,
    page_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy one head of one page, from byte `pages.k_offset` on, to `out`."""
    batch_head, start_n = tl.program_id(0) // page_count, tl.program_id(0) % page_count * PAGE_TOKENS
    sequence, head = batch_head // head_count, batch_head % head_count
    byte_count = tl.minimum(tl.load(lengths + sequence) - start_n, PAGE_TOKENS) * row_bytes
    head_bytes = PAGE_TOKENS * row_bytes.to(tl.int64)
    source = load_page_address(pages, sequence, start_n, out) + pages.k_offset + head * head_bytes
    for start in range(0, byte_count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(
            out + tl.program_id(0) * head_bytes + offsets,
            tl.load(source + offsets, offsets < byte_count),
            offsets < byte_count,
        )
