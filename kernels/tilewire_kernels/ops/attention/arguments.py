"""The argument groups that the attention kernels share. Each field's default declares its kernel parameter."""

from typing import Any, NamedTuple

from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.variant import F32, I32, I64, Int, Pointer, get_vector_length
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout

PAGE_TOKENS = 256
WARPGROUP_ROWS = 64  # The M dimension of one WGMMA instruction.
OUT_VECTOR = 8
MASK_VECTOR = 16
MAX_RECOMPUTE_BLOCK = 64
RECORD_WORDS = 8  # The int32 words in one record of `TileSchedulerArgs.records`.


class Strides(NamedTuple):
    """The strides of a tensor [B, H, L, ...]. In a packed tensor, a sequence's batch index is its first token."""

    batch: Any = I64
    head: Any = I64
    row: Any = I64

    @classmethod
    def declare_param(cls, elements: int) -> "Strides":
        return cls(*[Int(64, elements)] * 3)

    @classmethod
    def from_layout(cls, tensor: Layout) -> "Strides":
        return cls(*(stride if size > 1 else 0 for size, stride in tensor.get_dims()[:3]))


class Operand(NamedTuple):
    """A tensor [B, H, L, head_dim] whose rows consist of whole, aligned vectors."""

    base: Any
    strides: Any
    head_dim: Any

    @classmethod
    def declare_param(cls, dtype: DType) -> "Operand":
        vector = get_vector_length(dtype)
        return cls(Pointer(dtype, ALIGNMENT), Strides.declare_param(vector), Int(32, vector))

    @classmethod
    def from_layout(cls, tensor: Layout) -> "Operand":
        return cls(tensor, Strides.from_layout(tensor), tensor.shape[3])


class OutputRows(NamedTuple):
    """The layout of `out`, whose rows consist of whole, aligned vectors."""

    strides: Any = Strides.declare_param(OUT_VECTOR)
    head_dim: Any = Int(32, OUT_VECTOR)
    split_stride: Any = Int(64, OUT_VECTOR)


class PageTableArgs(NamedTuple):
    """The location of paged K and V. Within a page, each is [Hk, PAGE_TOKENS, head_dim]."""

    table: Any = Pointer(DType.INT64)  # [B, page_count], the address of each page
    stride: Any = I64
    k_offset: Any = Int(64, ALIGNMENT)
    v_offset: Any = Int(64, ALIGNMENT)  # Both offsets count elements from the start of a page.


class AppendArgs(NamedTuple):
    """The K or V to append to pages: [B, Hk, L, head_dim], with any strides."""

    base: Any
    strides: Any = Strides()
    column_stride: Any = I64
    head_dim: Any = I32
    padded_head_dim: Any = I32
    page_offset: Any = I64  # In elements, from the start of a page.
    scale: Any = F32  # Values are divided by this before they are rounded to float8.


class IndexVector(NamedTuple):
    """An optional vector of integers."""

    base: Any = Pointer(None)
    element_bytes: Any = I32  # 4 or 8, or 0 if the vector is absent.
    stride: Any = I64


class TileSchedulerArgs(NamedTuple):
    """How the query rows of a call are divided into tiles, and which keys each row attends to."""

    batch_head_count: Any = I32  # The (sequence, head) pairs that have their own tiles.
    head_count: Any = FastDivmod()  # The heads per sequence that have their own tiles.
    packed_head_count: Any = FastDivmod()  # The query heads interleaved in a tile's rows, which share its K and V.
    section_size: Any = I32  # The (sequence, head) pairs that are scheduled together, so that their K and V stay in L2.
    tile_count: Any = I32  # Per (sequence, head) pair.
    q_len: Any = I32
    kv_len: Any = I32
    lengths: Any = IndexVector()  # [B], the valid keys of each sequence
    align_start: Any = I32
    window_left: Any = I32
    window_right: Any = I32
    keys_per_split: Any = I32
    # Whether sequences differ in more than `lengths`. If so, `records` lists their tiles as those of one sequence.
    has_records: Any = I32
    records: Any = Pointer(DType.INT32, ALIGNMENT)


class ScoreModArgs(NamedTuple):
    """How a product q · k becomes a score. A flag may be a compile-time constant, which costs nothing at run time."""

    has_softcap: Any = I32
    softcap_scale: Any = F32
    has_multiplier: Any = True
    multiplier: Any = F32
    has_alibi: Any = I32
    slopes: Any = Pointer(DType.FLOAT32)  # [Hq]
    # The true score is this times the kernel's. It is positive, so it can be folded into the exponential.
    softmax_scale: Any = F32
    approximate_tanh: Any = False


class MaskArgs(NamedTuple):
    """A mask whose rows consist of whole, aligned vectors of MASK_VECTOR keys."""

    base: Any = Pointer(None, ALIGNMENT)
    element_bytes: Any = I32  # 1 for bool, 2 for the dtype of q, 4 for float32, and 0 for no mask.
    strides: Any = Strides.declare_param(MASK_VECTOR)
    row_length: Any = Int(32, MASK_VECTOR)
    # 0 for a mask that is broadcast along the keys, whose rows are then one block long. Otherwise 1.
    key_stride: Any = I32


class TensorArgs(NamedTuple):
    """The tensors that a kernel accesses through pointers. `pages` and `mask` may be None."""

    q: Any  # Operand [B, Hq, Lq, head_dim]
    k: Any  # Operand [B, Hk, Lk, head_dim]
    v: Any  # Operand [B, Hk, Lk, v_head_dim]
    pages: Any  # PageTableArgs
    mask: Any  # MaskArgs [B, Hq, Lq, Lk]
    out: Any  # OutputArgs [splits, B, Hq, Lq, v_head_dim]
    out_rows: Any = OutputRows()


class EpilogueArgs(NamedTuple):
    """The arguments that are used after a tile's last key block."""

    v_scale: Any = F32
    has_sinks: Any = I32
    sinks: Any = Pointer(DType.FLOAT32)  # [Hq]
    has_lse: Any = I32
    lse: Any = Pointer(DType.FLOAT32)  # [splits, B, Hq, Lq]
    lse_strides: Any = Strides()
    split_rows: Any = I64  # The rows in one split's output, or 0 if the keys are not split.
    # A split stores its row maxima in `lse` and its row sums here, because max + log(sum) can round log(sum) away.
    row_sums: Any = Pointer(DType.FLOAT32)
