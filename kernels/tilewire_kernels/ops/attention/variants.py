"""The compiled variants of the attention kernels."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Literal, NamedTuple, get_args

from tilewire_kernels.ops.attention.arguments import (
    WARPGROUP_ROWS,
    EpilogueArgs,
    IndexVector,
    MaskArgs,
    Operand,
    PageTableArgs,
    ScoreModArgs,
    TensorArgs,
    TileSchedulerArgs,
)
from tilewire_kernels.ops.attention.paged import variants as paged_variants
from tilewire_kernels.ops.attention.spec import QUERY_DTYPES
from tilewire_kernels.planning.arguments import FastDivmod, OutputArgs
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Pointer, TensorMap, Variant
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, HALF_DTYPES, DType
from tilewire_kernels.specs.layout import ALIGNMENT

HEAD_DIMS = (64, 128, 256, 576)
MAX_V_BLOCK_DIM = 512
# `lengths` is the paged cache's key count for each sequence.
RAGGED_INPUTS = ("cu_seqlens_q", "cu_seqlens_k", "lengths", "kv_len", "q_offset")

# decode and tall_decode have 16 and 32 rows, and support everything but a mask. general has larger tiles and supports
# every option. prefill has the largest tiles, and supports only plain scores.
TileClass = Literal["decode", "tall_decode", "general", "prefill"]
# What modifies the scores. An additive mask has the dtype of q, and "any" supports every combination.
ScoreMod = Literal["plain", "softcap", "alibi", "bool_mask", "additive_mask", "any"]
_SCORE_MOD_PARAMS: dict[ScoreMod, ScoreModArgs] = {
    "plain": ScoreModArgs(has_softcap=False, has_multiplier=False, has_alibi=False),
    "softcap": ScoreModArgs(has_softcap=True, has_multiplier=False, has_alibi=False),
    "alibi": ScoreModArgs(has_softcap=False, has_multiplier=False, has_alibi=True),
    "bool_mask": ScoreModArgs(has_softcap=False, has_multiplier=False, has_alibi=False),
    "additive_mask": ScoreModArgs(has_softcap=False, has_multiplier=True, has_alibi=False),
    "any": ScoreModArgs(),
}
HOPPER_SPECIALIZATIONS: list[tuple[int, ScoreMod]] = [
    *((head_dim, score_mod) for head_dim in (64, 128) for score_mod in _SCORE_MOD_PARAMS if score_mod != "any"),
    *((256, score_mod) for score_mod in _SCORE_MOD_PARAMS if score_mod in ("plain", "softcap", "alibi")),
]
KVLengthClass = Literal["", "short_", "long_"]
# These also have variants for short and for long K and V.
KV_LENGTH_SPECIALIZATIONS: list[tuple[int, ScoreMod]] = [(64, "plain"), (128, "plain")]


class VariantKey(NamedTuple):
    """Identifies a variant of the portable kernel."""

    tile_class: TileClass
    dtype: DType
    kv_dtype: DType
    head_dim: int
    is_paged: bool
    is_short: bool = False  # For few keys: small blocks have less padding, and let an SM run more programs.

    @property
    def is_compiled(self) -> bool:
        """Whether this variant is compiled. The others are rare, or lose little by copying K and V first."""
        is_fast_path = self.dtype in HALF_DTYPES and self.head_dim <= 256
        if self.is_short:
            is_largest_class = self.tile_class == ("prefill" if self.dtype in HALF_DTYPES else "general")
            return is_largest_class and self.kv_dtype == self.dtype and self.head_dim <= 128 and not self.is_paged
        if self.kv_dtype != self.dtype:
            return self.tile_class == "decode" and is_fast_path
        if self.tile_class == "tall_decode":
            return is_fast_path and self.head_dim == 128
        if self.tile_class == "prefill":
            return is_fast_path and not self.is_paged
        return not self.is_paged or is_fast_path or self.tile_class == "decode"

    @property
    def tuning_entry(self) -> str:
        dtype_suffix = "_float8" if self.kv_dtype.is_float8 else "_float32" if self.dtype == DType.FLOAT32 else ""
        return f"attention.{'short_' * self.is_short}{self.tile_class}{dtype_suffix}_{self.head_dim}"


def list_variants(target: Target) -> Iterator[Variant]:
    for tile_class, dtype, head_dim, is_paged in product(get_args(TileClass), QUERY_DTYPES, HEAD_DIMS, (False, True)):
        keys = [VariantKey(tile_class, dtype, kv_dtype, head_dim, is_paged) for kv_dtype in (dtype, *FLOAT8_DTYPES)]
        if target.get_config("attention.schedule")["short_keys"]:
            keys.append(keys[0]._replace(is_short=True))
        yield from (get_portable_variant(target, key) for key in keys if key.is_compiled)
    if target.arch == "sm_90":
        for dtype, kv_length_class in product(HALF_DTYPES, get_args(KVLengthClass)):
            yield from (
                get_hopper_variant(target, dtype, *specialization, kv_length_class)
                for specialization in (KV_LENGTH_SPECIALIZATIONS if kv_length_class else HOPPER_SPECIALIZATIONS)
            )
    yield get_list_tiles_variant(target)
    yield FILL_ZEROS
    yield from paged_variants.list_variants(target)


@cache
def get_portable_variant(target: Target, key: VariantKey) -> Variant:
    config = dict(target.get_config(key.tuning_entry))
    on_nvidia, is_plain = target.hardware.vendor == "cuda", key.tile_class == "prefill"
    head_dim = min(key.head_dim, MAX_V_BLOCK_DIM)
    use_tma = config.pop("USE_TMA", False)
    del config["PROGRAMS_PER_SM"]
    kv_desc = TensorMap(key.dtype, (1, 1, config["BLOCK_N"], head_dim)) if use_tma else None
    float8 = key.kv_dtype if key.kv_dtype.is_float8 else ""
    if key.is_paged and on_nvidia and config["num_stages"] > 1:
        # Triton's pipeliner divides the stages between the loads of a page's address and of its contents.
        config["num_stages"] = 2 * config["num_stages"] - 1
    return Variant.from_arguments(
        "attention.kernels.portable:attend_portable",
        k_desc=kv_desc,
        v_desc=kv_desc,
        tensors=TensorArgs(
            q=Operand.declare_param(key.dtype),
            k=Operand.declare_param(key.kv_dtype),
            v=Operand.declare_param(key.kv_dtype),
            pages=PageTableArgs() if key.is_paged else None,
            mask=MaskArgs() if key.tile_class == "general" else None,
            out=OutputArgs.declare_param(list(dict.fromkeys([key.dtype, DType.FLOAT32])), align=ALIGNMENT),
        ),
        scheduler=TileSchedulerArgs(),
        score_args=_SCORE_MOD_PARAMS["plain" if is_plain else "any"]._replace(
            approximate_tanh=on_nvidia and key.dtype in HALF_DTYPES
        ),
        epilogue_args=EpilogueArgs(),
        HEAD_DIM=head_dim,
        TAIL_DIM=key.head_dim - head_dim,
        USE_TMA=use_tma,
        FLOAT8_DTYPE="fp8e4nv" if float8 == DType.FLOAT8_E4M3 and target.arch == "sm_90" else float8,
        # NVIDIA's tensor cores have no float32. Six products of a three-way bfloat16 split are as accurate.
        PRECISION="bf16x6" if on_nvidia and key.dtype == DType.FLOAT32 else "ieee",
        **get_pdl_options(target),
        **config,
    )


@cache
def get_hopper_variant(
    target: Target, dtype: DType, head_dim: int, score_mod: ScoreMod, kv_length_class: KVLengthClass = ""
) -> Variant:
    mask_dtype = {"bool_mask": DType.BOOL, "additive_mask": dtype}.get(score_mod)
    config = dict(target.get_config(f"attention.hopper_{'masked_' if mask_dtype else kv_length_class}{head_dim}"))
    kv_desc = TensorMap(dtype, (1, 1, config.pop("BLOCK_N"), head_dim))
    return Variant.from_arguments(
        "attention.kernels.hopper:attend_hopper",
        q_desc=TensorMap(dtype, (1, 1, WARPGROUP_ROWS, head_dim)),
        k_desc=kv_desc,
        v_desc=kv_desc,
        out_desc=TensorMap(dtype, (1, 1, 1, WARPGROUP_ROWS, min(head_dim, 128))),
        tensors=TensorArgs(
            q=Operand.declare_param(dtype),
            k=Operand.declare_param(dtype),
            v=Operand.declare_param(dtype),
            pages=None,
            mask=mask_dtype and MaskArgs(Pointer(mask_dtype, ALIGNMENT), mask_dtype.itemsize, key_stride=True),
            out=OutputArgs.declare_param([dtype], align=ALIGNMENT),
        ),
        scheduler=TileSchedulerArgs(),
        score_args=_SCORE_MOD_PARAMS[score_mod]._replace(approximate_tanh=True),
        epilogue_args=EpilogueArgs(),
        group_size=FastDivmod(),
        **config,
        num_warps=4,
        maxnreg=65536 // (128 * (config["NUM_WARPGROUPS"] + 1)) // 8 * 8,
        launch_pdl=True,
    )


def get_list_tiles_variant(target: Target) -> Variant:
    return Variant.from_arguments(
        "attention.kernels.ragged:list_tiles",
        records=Pointer(DType.INT32, ALIGNMENT),
        **dict.fromkeys(RAGGED_INPUTS, IndexVector()),
        **dict.fromkeys(
            ("sequence_count", "max_q_len", "max_kv_len", "align_start", "packed_head_count", "block_m"), I32
        ),
        BLOCK=128,
        **get_pdl_options(target),
        num_warps=2,
    )


FILL_ZEROS = Variant.from_arguments(
    "attention.kernels.padding:fill_zeros", words=Pointer(DType.INT32, ALIGNMENT), word_count=I64, BLOCK=2048
)
