"""Selects the kernel and tile size for an attention call."""

from tilewire_kernels.ops.attention import launches, variants
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.problem import Problem, plan_aligned_operand, round_up
from tilewire_kernels.ops.attention.shapes import check_sizes, view_qkv
from tilewire_kernels.ops.attention.tiling import Tiling
from tilewire_kernels.ops.attention.variants import KVLengthClass, ScoreMod, TileClass, VariantKey, list_variants
from tilewire_kernels.planning.planner import Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import Layouts

__all__ = ["list_variants", "plan_launches", "plan_problem", "select_in_place_variant"]

_DECODE_ROWS = 16
_GENERAL_ROWS = 64
_MAX_ROWS_WITHOUT_COPY = 256  # Above this, copying K and V for the largest tiles saves more than it costs.
_MIN_HOPPER_Q_LEN = 48
_MAX_PADDING_RATIO = 1.3
_SMALL_WAVE_COUNT = 3
_MEDIUM_KV_LEN = 576
_LONG_KV_LEN = 1024
_MIN_SOFTMAX_SCALE = 1e-12


def plan_launches(planner: Planner, inputs: Layouts, options: AttentionOptions, outputs: Destinations) -> None:
    q, k, v = view_qkv(inputs, options)
    plan_problem(planner, Problem(inputs, options, check_sizes(inputs, options), q, k, v), outputs)


def plan_problem(planner: Planner, problem: Problem, outputs: Destinations) -> None:
    key = select_in_place_variant(problem)
    problem = problem._replace(q=plan_aligned_operand(planner, problem.q, problem.q.dtype))
    if not problem.pages:
        dtype = key.kv_dtype if key else problem.q.dtype
        problem = problem._replace(
            k=plan_aligned_operand(planner, problem.k, dtype), v=plan_aligned_operand(planner, problem.v, dtype)
        )
    if not key and (variant := _select_hopper_variant(planner.target, problem, outputs)):
        launches.plan_hopper_launch(planner, problem, variant, outputs)
    else:
        launches.plan_portable_launch(
            planner, problem, key or _select_prefill_variant(planner.target, problem), outputs
        )


def select_in_place_variant(problem: Problem) -> VariantKey | None:
    """Return a variant that reads K and V without a copy, if the call has few queries and so is memory-bound."""
    rows = problem.mean_q_len * problem.sizes.group_size
    is_dense_kv = not problem.pages and problem.k.dtype == problem.v.dtype == problem.q.dtype
    if rows > (_GENERAL_ROWS if is_dense_kv else _MAX_ROWS_WITHOUT_COPY) or problem.k.dtype != problem.v.dtype:
        return None
    tile_classes: list[TileClass] = ["general", "decode"]
    if "mask" in problem.inputs:
        tile_classes = ["general"]
    elif rows <= 2 * _DECODE_ROWS:
        tile_classes.insert(0, "decode" if rows <= _DECODE_ROWS else "tall_decode")
    return next(
        (key for tile_class in tile_classes if (key := _make_key(problem, tile_class, problem.k.dtype)).is_compiled),
        None,
    )


def _select_score_mod(problem: Problem) -> ScoreMod:
    """Return the cheapest score modification that supports `problem`."""
    has_softcap, has_alibi = bool(problem.options.softcap), "alibi_slopes" in problem.inputs
    is_tiny = problem.options.get_score_scale(problem.sizes.head_dim) < _MIN_SOFTMAX_SCALE
    if mask := problem.inputs.get("mask"):
        score_mods: dict[DType, ScoreMod] = {DType.BOOL: "bool_mask", problem.q.dtype: "additive_mask"}
        varies_by_key = mask.rank and mask.shape[-1] > 1 and mask.strides[-1] and mask.numel
        return (
            score_mods.get(mask.dtype, "any") if varies_by_key and not (has_softcap or has_alibi or is_tiny) else "any"
        )
    if has_softcap:
        return "any" if has_alibi else "softcap"
    return "any" if is_tiny else "alibi" if has_alibi else "plain"


def _make_key(problem: Problem, tile_class: TileClass, kv_dtype: DType) -> VariantKey:
    return VariantKey(tile_class, problem.q.dtype, kv_dtype, problem.block_head_dim, problem.pages is not None)


def _select_prefill_variant(target: Target, problem: Problem) -> VariantKey:
    key = _make_length_specific_key(target, problem, "prefill")
    if key.is_compiled and _select_score_mod(problem) == "plain":
        variant = variants.get_portable_variant(target, key)
        if not variant["USE_TMA"] or variant.accepts(launches.get_kv_descriptors(problem)):
            return key
    return _make_length_specific_key(target, problem, "general")


def _make_length_specific_key(target: Target, problem: Problem, tile_class: TileClass) -> VariantKey:
    key = _make_key(problem, tile_class, problem.q.dtype)
    return key._replace(is_short=_has_short_kv(target, problem) and key._replace(is_short=True).is_compiled)


def _select_hopper_variant(target: Target, problem: Problem, outputs: Destinations) -> Variant | None:
    score_mod = _select_score_mod(problem)
    if (
        not target.get_config("attention.schedule")["gluon"]
        or (problem.block_head_dim, score_mod) not in variants.HOPPER_SPECIALIZATIONS
    ):
        return None
    if problem.q.dtype == DType.FLOAT32 or not launches.accepts_query_dtype(problem, outputs["out"]):
        return None
    # Key blocks that are aligned to the mask can extend into the padding after a sequence's keys.
    if "mask" in problem.inputs and not problem.inputs.keys().isdisjoint(("kv_len", "lengths")):
        return None
    variant = variants.get_hopper_variant(
        target, problem.q.dtype, problem.block_head_dim, score_mod, _classify_kv_length(target, problem, score_mod)
    )
    default_variant = variants.get_hopper_variant(target, problem.q.dtype, problem.block_head_dim, score_mod, "")
    if _count_rows_per_sm(target, problem, variant) > _MAX_PADDING_RATIO * _count_rows_per_sm(
        target, problem, default_variant
    ):
        variant = default_variant
    # This kernel neither packs heads nor splits keys, and starts more slowly, so it needs many full tiles.
    tiling = launches.get_hopper_tiling(problem, variant)
    if problem.mean_q_len < _MIN_HOPPER_Q_LEN or 2 * tiling.tile_count <= target.sm_count:
        return None
    if score_mod == "plain" and _prefers_portable_kernel(target, tiling):
        return None
    return variant if variant.accepts({"q_desc": problem.q, **launches.get_kv_descriptors(problem)}) else None


def _count_rows_per_sm(target: Target, problem: Problem, variant: Variant) -> int:
    """Return the rows on the busiest SM. Large tiles are faster, but their last wave can leave most SMs idle."""
    tiling = launches.get_hopper_tiling(problem, variant)
    return ceil_div(tiling.tile_count, target.sm_count) * tiling.block_m


def _classify_kv_length(target: Target, problem: Problem, score_mod: ScoreMod) -> KVLengthClass:
    if (problem.block_head_dim, score_mod) not in variants.KV_LENGTH_SPECIALIZATIONS:
        return ""
    if _has_short_kv(target, problem):
        return "short_"
    left, right = problem.options.window
    return (
        "long_"
        if min(problem.mean_kv_len // (1 if right else 2), left + right, problem.mean_q_len) >= _LONG_KV_LEN
        else ""
    )


def _has_short_kv(target: Target, problem: Problem) -> bool:
    return problem.mean_kv_len < target.get_config("attention.schedule")["short_keys"]


def _prefers_portable_kernel(target: Target, tiling: Tiling) -> bool:
    """The Hopper kernel gains little in a few waves of short tiles, and at head_dim 64 less than padding can cost."""
    problem, wave_count = tiling.problem, tiling.tile_count / target.sm_count
    if problem.block_head_dim <= 128 and problem.mean_kv_len < _MEDIUM_KV_LEN and wave_count <= _SMALL_WAVE_COUNT:
        return True
    if problem.block_head_dim > 64:
        return False
    rows = round_up(problem.mean_q_len, tiling.block_m) * problem.sizes.group_size
    portable_rows = round_up(problem.mean_q_len * problem.sizes.group_size, _GENERAL_ROWS)
    return rows > _MAX_PADDING_RATIO * portable_rows or (
        _has_short_kv(target, problem) and wave_count <= 2 * _SMALL_WAVE_COUNT
    )
