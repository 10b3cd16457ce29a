"""The normalized form of an attention call, and the copy that aligns an operand for the kernels."""

from typing import NamedTuple

from tilewire_kernels.ops.attention.arguments import PageTableArgs, Strides
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.shapes import AttentionSizes, to_heads_first
from tilewire_kernels.ops.attention.variants import FILL_ZEROS, HEAD_DIMS
from tilewire_kernels.ops.copy.plan import plan_copy
from tilewire_kernels.planning.planner import Destination, Planner, ceil_div
from tilewire_kernels.planning.variant import get_vector_length
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts

_MAX_ROW_STRIDE = 1 << 22  # Keeps offsets within a key block in 32 bits, which saves registers.


class Problem(NamedTuple):
    inputs: Layouts  # In their original layouts.
    options: AttentionOptions
    sizes: AttentionSizes
    q: Layout
    k: Layout
    v: Layout  # q, k and v are [B, H, L, head_dim]. With `pages`, k and v have the strides within a page.
    pages: PageTableArgs | None = None
    even: bool = False  # Whether ragged sequences are known to have similar lengths.

    @property
    def block_head_dim(self) -> int:
        """The smallest compiled head dimension that is at least those of q and v."""
        return next(head_dim for head_dim in HEAD_DIMS if head_dim >= max(self.sizes.head_dim, self.sizes.v_head_dim))

    @property
    def mean_q_len(self) -> int:
        return ceil_div(self.sizes.q_len, self.sizes.batch_size if "cu_seqlens_q" in self.inputs else 1)

    @property
    def mean_kv_len(self) -> int:
        return ceil_div(self.sizes.kv_len, self.sizes.batch_size if "cu_seqlens_k" in self.inputs else 1)

    def view_by_sequence(self, tensor: Layout, offsets_name: str) -> Layout:
        """If the input `offsets_name` packs `tensor`, view it as a batch with one sequence starting at each token."""
        _, heads, tokens, head_dim = tensor.get_dims()
        return tensor.with_dims([tokens, heads, tokens, head_dim]) if offsets_name in self.inputs else tensor

    def view_output(self, output: Layout) -> Layout:
        """View an output, which has the layout of the input q, as the kernels address it."""
        return self.view_by_sequence(to_heads_first(output, "q", self.inputs, self.options), "cu_seqlens_q")


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def plan_aligned_operand(planner: Planner, tensor: Layout, dtype: DType) -> Layout:
    """Return `tensor` as `dtype` with rows of whole, aligned vectors, planning a zero-padded copy if necessary."""
    *outer, head_dim = tensor.shape
    padded_head_dim = round_up(head_dim, get_vector_length(dtype))
    if (
        tensor.dtype == dtype
        and head_dim == padded_head_dim
        and tensor.rows_aligned
        and abs(Strides.from_layout(tensor).row) < _MAX_ROW_STRIDE
    ):
        return tensor
    padded = planner.allocate_scratch(dtype, (*outer, padded_head_dim))
    if head_dim != padded_head_dim:
        word_count = padded.nbytes // 4
        words = Layout(DType.INT32, (word_count,), (1,), padded.offset * dtype.itemsize // 4, padded.slot)
        planner.add_launch(FILL_ZEROS, [ceil_div(word_count, FILL_ZEROS["BLOCK"])], words=words, word_count=word_count)
    plan_copy(planner, tensor, Destination(padded.slice(-1, 0, head_dim)))
    return padded
