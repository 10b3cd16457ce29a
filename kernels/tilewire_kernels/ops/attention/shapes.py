"""Views every accepted rank and layout as [batch, heads, length, head_dim], and validates the shapes."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.options import MAX_LENGTH, AttentionOptions
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts

MAX_HEAD_DIM = 576
_MAX_ROWS = 1 << 30
_OFFSETS_NAMES = {"q": "cu_seqlens_q", "k": "cu_seqlens_k", "v": "cu_seqlens_k"}


class Viewable(Protocol):
    """A layout or a torch tensor."""

    @property
    def shape(self) -> Sequence[int]: ...
    def unsqueeze(self, axis: int, /) -> Self: ...
    def permute(self, order: tuple[int, ...], /) -> Self: ...


class AttentionSizes(NamedTuple):
    batch_size: int
    head_count: int
    kv_head_count: int
    q_len: int  # Like `kv_len`, per sequence, or the total if the sequences are packed.
    kv_len: int
    head_dim: int
    v_head_dim: int

    @property
    def group_size(self) -> int:
        """The number of query heads that share one KV head."""
        return self.head_count // self.kv_head_count


def is_length_first(rank: int, like: str, input_names: Collection[str], options: AttentionOptions) -> bool:
    """Return whether length comes before heads in a tensor that is laid out like the input named `like`."""
    return rank > 2 and (options.layout == "bshd" or _OFFSETS_NAMES[like] in input_names)


def to_heads_first[ViewT: Viewable](
    tensor: ViewT, like: str, input_names: Collection[str], options: AttentionOptions
) -> ViewT:
    """View a tensor that is laid out like the input named `like` as [B, H, L, D]. If it is packed, B is 1."""
    rank = len(tensor.shape)
    for _ in range(4 - rank):
        tensor = tensor.unsqueeze(0)
    return tensor.permute((0, 2, 1, 3)) if is_length_first(rank, like, input_names, options) else tensor


def view_qkv[ViewT: Viewable](inputs: Mapping[str, ViewT], options: AttentionOptions) -> list[ViewT]:
    """Return q, k and v, each viewed as [B, H, L, D]."""
    return [to_heads_first(inputs[name], name, inputs, options) for name in "qkv"]


def check_sizes(inputs: Layouts, options: AttentionOptions) -> AttentionSizes:
    for name in "qkv":
        _check_rank(name, inputs)
    q, k, v = view_qkv(inputs, options)
    sequence_count = _count_sequences("q", q, inputs)
    sizes = AttentionSizes(sequence_count, q.shape[1], k.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3])
    k_description = f"shape {list(inputs['k'].shape)}, which is {sizes.kv_head_count} heads of {sizes.kv_len} keys"
    if (kv_sequence_count := _count_sequences("k", k, inputs)) != sequence_count:
        field = "cu_seqlens_k" if "cu_seqlens_k" in inputs else "k"
        raise SpecError(field, f"got a batch of {kv_sequence_count}; the queries are a batch of {sequence_count}")
    if sizes.head_count and (not sizes.kv_head_count or sizes.head_count % sizes.kv_head_count):
        raise SpecError("k", f"got {k_description}; the heads must divide q's {sizes.head_count} (is `layout` right?)")
    if k.shape[3] != sizes.head_dim:
        raise SpecError("k", f"got head_dim {k.shape[3]}; it must equal the head_dim of q, {sizes.head_dim}")
    if v.shape[:3] != k.shape[:3]:
        raise SpecError(
            "v", f"got shape {list(inputs['v'].shape)}; only its head_dim may differ from k's {k_description}"
        )
    _check_limits("q", q)
    _check_limits("v", v)
    return sizes


def _check_rank(name: str, inputs: Layouts) -> None:
    shape = list(inputs[name].shape)
    if _OFFSETS_NAMES[name] in inputs and len(shape) != 3:
        raise SpecError(name, f"got shape {shape}; with {_OFFSETS_NAMES[name]} it must be [total, heads, head_dim]")
    if not 2 <= len(shape) <= 4:
        raise SpecError(name, f"got shape {shape}; give [batch, heads, length, head_dim], or its last 2 or 3")
    if name == "k" and "cu_seqlens_q" in inputs and "cu_seqlens_k" not in inputs and len(shape) != 4:
        raise SpecError("cu_seqlens_k", f"is required, since k has shape {shape}; or give a padded k of rank 4")


def _count_sequences(name: str, tensor: Layout, inputs: Layouts) -> int:
    offsets = inputs.get(_OFFSETS_NAMES[name])
    if offsets is None:
        return tensor.shape[0]
    if offsets.rank != 1 or offsets.numel < (2 if tensor.shape[2] else 1):
        raise SpecError(
            _OFFSETS_NAMES[name],
            f"got shape {list(offsets.shape)}; list each sequence's start, then the total",
        )
    return offsets.numel - 1


def _check_limits(name: str, tensor: Layout) -> None:
    *rows, length, head_dim = tensor.shape
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise SpecError(name, f"got head_dim {head_dim}; it must be from 1 to {MAX_HEAD_DIM}")
    if length > MAX_LENGTH:
        raise SpecError(name, f"got length {length}; the maximum is {MAX_LENGTH}")
    if name == "q" and rows[0] * rows[1] * length > _MAX_ROWS:
        raise SpecError(name, f"got {rows[0] * rows[1] * length} query rows; the maximum is {_MAX_ROWS} per call")
