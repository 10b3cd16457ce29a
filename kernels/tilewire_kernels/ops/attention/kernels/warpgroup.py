"""Helpers for a Hopper warpgroup (four warps): register layouts, packing, a vote, and the TMA store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mma_v2, tma

from tilewire_kernels.ops.attention import arguments

WARPGROUP_ROWS = gl.constexpr(arguments.WARPGROUP_ROWS)


@gluon.constexpr_function
def make_accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def make_vector_load_layout(columns: int, element_bytes: int) -> gl.BlockedLayout:
    """Return a layout with 16 contiguous bytes per thread, in which each warp has its rows of an accumulator."""
    vector_length = 16 // element_bytes
    threads_per_row = columns // vector_length
    return gl.BlockedLayout(
        [16 * threads_per_row // 32, vector_length], [32 // threads_per_row, threads_per_row], [4, 1], [1, 0]
    )


@gluon.jit
def convert_row_layout(values: gl.tensor, block: gl.tensor) -> gl.tensor:
    """Convert one value per row to the layout of the rows of `block`. No data moves."""
    return gl.convert_layout(values, gl.SliceLayout(1, block.type.layout), assert_trivial=True)


@gluon.jit
def pack_operand(block: gl.tensor, DTYPE: gl.constexpr, LABEL: gl.constexpr = "") -> gl.tensor:
    """Round a block to 16 bits, two columns per word. Unpacked loop-carried values would be repacked each iteration.

    The compiler cannot merge two calls with different values of LABEL.
    """
    ROUNDING_ASM: gl.constexpr = _make_rounding_asm(DTYPE, LABEL)
    even, odd = gl.split(block.reshape(WARPGROUP_ROWS, block.shape[1] // 2, 2))
    return gl.inline_asm_elementwise(ROUNDING_ASM, "=r,r,r", [even, odd], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _make_rounding_asm(dtype: gl.dtype, label: str) -> str:
    return f"cvt.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2.f32 $0, $2, $1; // {label}"


@gluon.jit
def unpack_operand(words: gl.tensor, DTYPE: gl.constexpr, ACC_LAYOUT: gl.constexpr) -> gl.tensor:
    """View packed words as the A operand of a WGMMA. No data moves."""
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(WARPGROUP_ROWS, 2 * words.shape[1])
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), gl.DotOperandLayout(0, ACC_LAYOUT, 2), assert_trivial=True)


@gluon.jit
def multiply_sync(a: gl.tensor, b: gl.tensor, acc: gl.tensor, PRECISION: gl.constexpr) -> gl.tensor:
    """`tl.dot` for 16-bit operands in registers. It uses mma.sync, so it cannot make ptxas serialize the WGMMAs."""
    a_operand = gl.convert_layout(a, gl.DotOperandLayout(0, acc.type.layout, 2))
    return mma_v2(a_operand, gl.convert_layout(b, gl.DotOperandLayout(1, acc.type.layout, 2)), acc)


@gluon.jit
def vote_any_row(flags: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tensor:
    """Return whether any row's flag is set, with one barrier reduction. `gl.max` takes two barriers and shuffles.

    Inline assembly cannot take a tensor and return a scalar, so two fragments share the scope of a predicate register.
    """
    gl.inline_asm_elementwise(
        _make_vote_asm(WARPGROUP), "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, is_pure=False, pack=2
    )
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, vote; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.constexpr_function
def _make_vote_asm(warpgroup: int) -> str:
    barrier = 8 + warpgroup  # Triton uses barriers from 0 up: one per partition, and two more.
    return (
        "{ .reg .pred vote; or.b32 $0, $2, $3; setp.ne.b32 vote, $0, 0;"
        f"barrier.cta.red.or.aligned.pred vote, {barrier}, 128, vote;"
        "vote.sync.any.pred vote, vote, -1;"  # A no-op that proves to ptxas that the warp does not diverge.
    )


@gluon.jit
def store_block(
    out_desc: tma.tensor_descriptor, coordinates: gl.tuple, buffer: gl.shared_memory_descriptor, block: gl.tensor
) -> None:
    """Store a block by TMA through `buffer`, in two halves if it has twice the buffer's columns."""
    HEAD_DIM: gl.constexpr = out_desc.block_shape[4]
    pieces = (
        (block,)
        if block.shape[1] == HEAD_DIM
        else gl.split(block.reshape(WARPGROUP_ROWS, 2, HEAD_DIM).permute(0, 2, 1))
    )
    for index in gl.static_range(len(pieces)):
        tma.store_wait(0)
        buffer.reshape([WARPGROUP_ROWS, HEAD_DIM]).store(pieces[index])
        fence_async_shared()
        tma.async_store(
            out_desc, (coordinates[0], coordinates[1], coordinates[2], coordinates[3], index * HEAD_DIM), buffer
        )
