"""Loads blocks of Q, K and V through pointers, TMA descriptors or a page table."""

import triton
import triton.language as tl

from tilewire_kernels.device.casts import decode_values
from tilewire_kernels.ops.attention import arguments
from tilewire_kernels.ops.attention.arguments import Operand, PageTableArgs
from tilewire_kernels.ops.attention.kernels.tile_scheduler import Rows, Tile, compute_offset

PAGE_TOKENS = tl.constexpr(arguments.PAGE_TOKENS)
# Deinterleaves four float8 values and upcasts two in three instructions. The compiler's own code takes eight.
_UPCAST_EVEN, _UPCAST_ODD = (
    tl.constexpr(
        "{ .reg .b32 all; .reg .b16 even, odd; prmt.b32 all, $1, 0, 0x3120; mov.b32 {even, odd}, all;"
        f"cvt.rn.f16x2.e4m3x2 $0, {half}; }}"
    )
    for half in ("even", "odd")
)


@triton.jit
def load_q(q: Operand, tile: Tile, rows: Rows, offs_d: tl.tensor) -> tl.tensor:
    offsets = compute_offset(q.strides, tile.q_batch, rows.head, rows.query)[:, None] + offs_d[None, :]
    return tl.load(q.base + offsets, rows.in_bounds[:, None] & (offs_d < q.head_dim)[None, :], 0.0)


@triton.jit
def load_page_address(pages: PageTableArgs, sequence: tl.tensor, key_index: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Return the address of the page that holds token `key_index`, with the pointer type of `like`."""
    address = tl.load(pages.table + sequence * pages.stride + key_index // PAGE_TOKENS.value)
    return tl.multiple_of(address.to(like.dtype), 16)


@triton.jit
def get_kv_addresses(
    k: Operand, v: Operand, pages: PageTableArgs, tile: Tile, kv_head: tl.tensor, start_n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses of row `start_n` of K and of V."""
    if pages is None:
        k_start = k.base + compute_offset(k.strides, tile.k_batch, kv_head, start_n)
        v_start = v.base + compute_offset(v.strides, tile.k_batch, kv_head, start_n)
    else:
        page, slot = load_page_address(pages, tile.sequence, start_n, k.base), start_n % PAGE_TOKENS.value
        # The parentheses let the compiler hoist every term that does not depend on `start_n` out of the loop.
        k_start = page + (pages.k_offset + kv_head * k.strides.head + slot * k.strides.row)
        v_start = page + (pages.v_offset + kv_head * v.strides.head + slot * v.strides.row)
    return k_start, v_start


@triton.jit
def load_block(
    base: tl.tensor,
    source: Operand,
    offs_n: tl.tensor,
    is_valid_key: tl.tensor,
    offs_d: tl.tensor,
    FLOAT8_DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load a block of K or V, with zeros for invalid keys and for columns past `head_dim`."""
    in_bounds = is_valid_key[:, None] & (offs_d < source.head_dim)[None, :]
    block = tl.load(base + (offs_n[:, None] * source.strides.row.to(tl.int32) + offs_d[None, :]), in_bounds, 0)
    if FLOAT8_DTYPE != "":
        block = _upcast_float8(block, FLOAT8_DTYPE)
    return block


@triton.jit
def load_column_pairs(
    base: tl.tensor,
    source: Operand,
    valid_key_count: tl.tensor,
    BLOCK_N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FLOAT8_DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the even and the odd columns of a float8 V. ldmatrix can transpose 16-bit elements, but not bytes."""
    offs_n, offs_d = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, HEAD_DIM // 2)[None, :]
    stride, pair_count = (
        tl.multiple_of(source.strides.row.to(tl.int32) // 2, 8),
        tl.multiple_of(source.head_dim // 2, 8),
    )
    pairs = tl.load(
        base.to(tl.pointer_type(tl.uint16)) + (offs_n * stride + offs_d),
        (offs_n < valid_key_count) & (offs_d < pair_count),
        0,
    )
    if FLOAT8_DTYPE == "fp8e4nv":
        even = tl.inline_asm_elementwise(_UPCAST_EVEN, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
        odd = tl.inline_asm_elementwise(_UPCAST_ODD, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        even, odd = (
            _upcast_float8(pairs.to(tl.uint8), FLOAT8_DTYPE),
            _upcast_float8((pairs >> 8).to(tl.uint8), FLOAT8_DTYPE),
        )
    return even, odd


@triton.jit
def load_block_tma(desc: tl.tensor_descriptor, tile: Tile, start_n: tl.tensor) -> tl.tensor:
    return desc.load([tile.k_batch, tile.head, start_n, 0]).reshape(desc.block_shape[2], desc.block_shape[3])


@triton.jit
def _upcast_float8(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert float8 to float16, which represents every value exactly."""
    if DTYPE == "fp8e4nv":
        upcast = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        upcast = decode_values(stored, DTYPE).to(tl.float16)
    return upcast


@triton.jit
def scale_to_float16(q_block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Convert bfloat16 rows to float16. Also return the power of two by which each row was divided to fit."""
    upcast = q_block.to(tl.float32)
    exponent = tl.maximum(tl.max(tl.abs(upcast), 1).to(tl.int32, bitcast=True) >> 23, 15) - 14
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (upcast * inverse[:, None]).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)
