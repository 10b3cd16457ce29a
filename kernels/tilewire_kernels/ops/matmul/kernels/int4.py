"""The fused int4 matmul. With few rows it is bound by reading the weights, so they are unpacked in registers."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.device.casts import get_storage_type
from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.ops.matmul.kernels.common import add_bias, compute_offsets
from tilewire_kernels.planning.arguments import FastDivmod, OutputArgs


@triton.jit
def matmul_int4(
    a: MatrixArgs,
    b: MatrixArgs,
    scales: MatrixArgs,
    partials: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    step_count: tl.tensor,
    steps_per_split: tl.tensor,
    steps_per_group: FastDivmod,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write one K split's partial sum for one output tile to `partials`, which is [split_count, M, N].

    Each 16 bits of `b` hold two rows of two columns. Extracting one nibble from each gives a tile with the same
    register layout, so the matmul becomes four dots (even and odd K, for even and odd columns) and no data moves
    between threads. The dots are transposed, because an MMA's right operand can be as narrow as 8 and its left cannot.
    """
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    row, col = tiles.get_tile_indices(tl.program_id(1), BLOCK_M), tiles.get_tile_indices(tl.program_id(0), BLOCK_N)
    col_pair, k_index, split = (
        tiles.get_tile_indices(tl.program_id(0), BLOCK_N // 2),
        tl.arange(0, BLOCK_K // 2),
        tl.program_id(2),
    )
    a_pairs = a.base.to(tl.pointer_type(tl.int32)) + row[:, None] * (a.row_stride // 2) + k_index[None, :]
    b_pairs = b.base.to(tl.pointer_type(tl.int16)) + col_pair[:, None] + k_index[None, :] * (b.row_stride // 2)

    even_acc = tl.zeros((BLOCK_N // 2, BLOCK_M), tl.float32)
    odd_acc = tl.zeros((BLOCK_N // 2, BLOCK_M), tl.float32)
    first_step = split * steps_per_split
    for step in tl.range(first_step, tl.minimum(first_step + steps_per_split, step_count), num_stages=NUM_STAGES):
        packed = tl.load(b_pairs + step * (BLOCK_K // 2) * (b.row_stride // 2), (col_pair < n // 2)[:, None])
        a_packed = tl.load(a_pairs + step * (BLOCK_K // 2), (row < m)[:, None], 0)
        group = tiles.fast_divmod(tl.cast(step, tl.int32), steps_per_group)[0]
        group_scales = scales.base + group * scales.row_stride
        even_scale, odd_scale = tl.split(tl.load(group_scales + col, col < n).reshape(BLOCK_N // 2, 2))
        a_even = a_packed.to(tl.int16).to(get_storage_type(DTYPE), bitcast=True).T
        a_odd = (a_packed >> 16).to(tl.int16).to(get_storage_type(DTYPE), bitcast=True).T
        even_dot = tl.dot(
            _unpack_nibble(packed, 1, DTYPE, USE_PTX), a_odd, tl.dot(_unpack_nibble(packed, 0, DTYPE, USE_PTX), a_even)
        )
        odd_dot = tl.dot(
            _unpack_nibble(packed, 3, DTYPE, USE_PTX), a_odd, tl.dot(_unpack_nibble(packed, 2, DTYPE, USE_PTX), a_even)
        )
        # Scaling the dot products instead of the weights takes fewer operations and avoids rounding the weights.
        even_acc += even_dot * even_scale.to(tl.float32)[:, None]
        odd_acc += odd_dot * odd_scale.to(tl.float32)[:, None]

    element_offsets = (split * m + row).to(tl.int64)[:, None] * n + col[None, :]
    tl.store(partials + element_offsets, tl.interleave(even_acc.T, odd_acc.T), (row < m)[:, None] & (col < n)[None, :])


@triton.jit
def _unpack_nibble(packed: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr, USE_PTX: tl.constexpr) -> tl.tensor:
    """Return nibble NIBBLE of each element, minus 8, without the slow integer-to-float conversion instruction.

    BASE has a ULP of 1, so ORing a nibble into its low mantissa bits adds the nibble's value to it.
    """
    FLOAT: tl.constexpr = get_storage_type(DTYPE)
    BASE_BITS: tl.constexpr = 0x4300 if DTYPE == "bfloat16" else 0x6400
    BASE: tl.constexpr = 128.0 if DTYPE == "bfloat16" else 1024.0
    if USE_PTX:
        CODE: tl.constexpr = _format_unpack_ptx(NIBBLE, BASE_BITS, DTYPE)
        weights = tl.inline_asm_elementwise(CODE, "=r,r", [packed], FLOAT.value, is_pure=True, pack=2)
    else:
        weights = (((packed >> 4 * NIBBLE) & 0xF) | BASE_BITS).to(FLOAT, bitcast=True) - (BASE + 8)
    return weights


@triton.constexpr_function
def _format_unpack_ptx(nibble: int, base_bits: int, dtype: str) -> str:
    """Return PTX that unpacks both halves of a register at once, which the compiler does not generate itself."""
    ptx_type, one = ("bf16x2", 0x3F80) if dtype == "bfloat16" else ("f16x2", 0x3C00)
    both_halves = 0x10001
    return f"""{{
        .reg .b32 bits, one, offset;
        mov.b32 one, {one * both_halves};
        mov.b32 offset, {(0x8000 | base_bits | 8) * both_halves};
        shr.b32 bits, $1, {4 * nibble};
        lop3.b32 bits, bits, {0xF * both_halves}, {base_bits * both_halves}, 0xEA;
        fma.rn.{ptx_type} $0, bits, one, offset;
    }}"""


@triton.jit
def matmul_reduce_splits(
    partials: tl.tensor,
    bias: MatrixArgs,
    bias_kind: tl.tensor,
    output: OutputArgs,
    out: MatrixArgs,
    split_count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sum the K splits of BLOCK_N columns of one row in a fixed order, and apply the epilogue."""
    row, col, split = (
        tiles.get_tile_indices(tl.program_id(1), 1),
        tiles.get_tile_indices(tl.program_id(0), BLOCK_N),
        tl.arange(0, MAX_SPLITS),
    )
    batch = 0, 0
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    element_offsets = (split * m + row).to(tl.int64)[:, None] * n + col[None, :]
    acc = tl.sum(
        tl.load(partials + element_offsets, (split < split_count)[:, None] & (col < n)[None, :], 0.0), 0, keep_dims=True
    )
    acc = add_bias(acc, bias.base, compute_offsets(bias, batch, row, col), (col < n)[None, :], bias_kind, DTYPE)
    epilogue.store_output(output, compute_offsets(out, batch, row, col), acc, (col < n)[None, :])
