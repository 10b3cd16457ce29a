"""The layout of a page, and the unpaged call that a paged one is equivalent to."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.problem import round_up
from tilewire_kernels.ops.attention.shapes import Viewable, to_heads_first
from tilewire_kernels.planning.variant import get_vector_length
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts, Options

_APPEND_INPUTS = ("k", "v", "cu_seqlens_k")


class PageFormat(NamedTuple):
    """A page holds `PAGE_TOKENS` tokens of one sequence: for each layer in turn, its K and then its V."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: DType
    layers: int = 1

    @property
    @lru_cache(256)  # noqa: B019
    def page_bytes(self) -> int:
        return self.layers * sum(layout.nbytes for layout in self.get_kv_layouts(0))

    def get_kv_layouts(self, layer: int) -> tuple[Layout, Layout]:
        """Return K and V within a page, each [kv_heads, PAGE_TOKENS, head_dim padded with zeros to whole vectors]."""
        padded_dims = (round_up(dim, get_vector_length(self.dtype)) for dim in (self.head_dim, self.v_head_dim))
        k, v = (Layout.dense(self.dtype, (self.kv_heads, PAGE_TOKENS, dim)) for dim in padded_dims)
        offset = layer * (k.numel + v.numel)
        return k._replace(offset=offset), v._replace(offset=offset + k.numel)

    def as_inputs(
        self, inputs: Layouts, options: AttentionOptions, sequence_count: int, kv_len: int
    ) -> dict[str, Layout]:
        """Return the inputs of the unpaged call that attends over the same keys, padded to `kv_len`."""
        middle = (kv_len, self.kv_heads) if options.layout == "bshd" else (self.kv_heads, kv_len)
        head_dims = {"k": self.head_dim, "v": self.v_head_dim}
        kv = {name: Layout.dense(self.dtype, (sequence_count, *middle, dim)) for name, dim in head_dims.items()}
        return {name: layout for name, layout in inputs.items() if name not in _APPEND_INPUTS} | kv


class KVScales(NamedTuple):
    """A float8 cache stores k / k_scale and v / v_scale."""

    k_scale: float = 1.0
    v_scale: float = 1.0


class PagedOptions(AttentionOptions):
    format: PageFormat
    layer: int
    even: bool
    """Whether the sequences have about the same length."""


def get_paged_options(
    format: PageFormat,
    options: Options,
    has_q_offset: bool,
    layer: int = 0,
    scales: KVScales = KVScales(),  # noqa: B008
    even: bool = False,
) -> PagedOptions:
    """By default the queries are the last tokens of their sequence. The cache's `scales` replace those of `options`."""
    fields = dict(options) | scales._asdict()
    fields["align"] = fields["align"] or (None if has_q_offset else "end")
    return PagedOptions.model_construct(**fields, format=format, layer=layer, even=even)


def new_tokens[ViewT: Viewable](inputs: Mapping[str, ViewT], options: AttentionOptions) -> list[ViewT]:
    """Return the k and v to append, each [B, Hk, L, head_dim]. They are packed if the queries are."""
    return [to_heads_first(inputs[name], "q", inputs, options) for name in "kv"]
