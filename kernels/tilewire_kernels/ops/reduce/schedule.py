"""Chooses the tiling, the lane count (threads per output) and the split count (blocks per output)."""

from collections.abc import Mapping
from typing import NamedTuple

from tilewire_kernels.ops.reduce.arguments import Lanes
from tilewire_kernels.ops.reduce.problem import ReduceProblem
from tilewire_kernels.planning.planner import ceil_div, next_power_of_2
from tilewire_kernels.planning.target import Config, Target
from tilewire_kernels.planning.variant import Variant, get_vector_length
from tilewire_kernels.specs.layout import merge_dims

_MIN_FETCH_BYTES = 64


class Schedule(NamedTuple):
    variant: Variant
    lanes: Lanes
    splits: int

    def count_blocks(self, group_count: int) -> int:
        """A group is the set of lanes that reduce the same outputs."""
        return ceil_div(group_count, self.variant["THREADS"] >> self.lanes.bits)

    def get_max_outputs(self, target: Target) -> int:
        """Return the maximum output count of one launch."""
        return target.get_config("reduce.grid")["max_launch_elements"] >> int(self.lanes.bits)


def count_row_tiles(problem: ReduceProblem, length: int, variant: Variant) -> int:
    """Return the number of tiles that cover a row of `length` elements, at any alignment that `problem` allows."""
    reduced_vec = variant["REDUCED_VEC"]
    return ceil_div(
        length if problem.are_rows_aligned else length + reduced_vec - 1, reduced_vec * variant["LOADS_PER_TILE"]
    )


def choose_schedule(target: Target, problem: ReduceProblem, tilings: Mapping[str, Variant]) -> Schedule:
    tiling = _choose_tiling(target, problem, tilings)
    schedule = _assign_threads(target, problem, tiling, tilings[tiling])
    row = [1, *(size for size in problem.kept.shape if size > 1)][-1]
    if problem.kept.numel > schedule.get_max_outputs(target) and row % schedule.variant["OUTPUT_VEC"]:
        # Each launch takes whole rows of outputs, which here would split a vector between launches.
        return choose_schedule(target, problem, {name: variant for name, variant in tilings.items() if name != tiling})
    return schedule


def _assign_threads(target: Target, problem: ReduceProblem, tiling: str, variant: Variant) -> Schedule:
    config = target.get_config("reduce.grid")
    reduced_vec, output_vec, thread_count = variant["REDUCED_VEC"], variant["OUTPUT_VEC"], variant["THREADS"]
    row_count = problem.reduced.numel // max(problem.reduced.shape[-1], 1)
    tile_count = row_count * count_row_tiles(problem, problem.mean_row_length, variant)
    group_count = ceil_div(problem.kept.numel // output_vec, variant["OUTPUTS_PER_THREAD"])
    if variant["lanes"] == Lanes(0, 0):
        return Schedule(variant, Lanes(0, 0), 1)

    load_bytes = reduced_vec * output_vec * problem.kept.dtype.itemsize
    adjacent_threads = _count_adjacent_threads(problem, output_vec, group_count, load_bytes)
    line_bytes = 0 if _is_short_row(config, problem) else config["line_bytes"]
    lane_count = max(
        line_bytes // (adjacent_threads * load_bytes),  # Loads use full cache lines.
        ceil_div(tile_count, _get_tiles_per_thread(config, problem, tiling, variant)),  # Bounds the loop.
        target.sm_count * config["min_threads_per_sm"] // group_count,  # Every SM has work.
    )
    outputs_per_block = min(config["row_bytes"] // load_bytes, config["max_row_vectors"])
    if tiling == "merge":  # Merging is latency-bound, so it prefers more blocks to full cache lines.
        outputs_per_block = min(config["merge_row"], group_count // 32)
    max_lanes = thread_count // min(adjacent_threads, next_power_of_2(outputs_per_block), thread_count)
    # One segment can hold nearly all elements, however short the mean segment is.
    min_lanes = problem.reduced.numel // config["max_thread_elements"]
    lane_count = min(next_power_of_2(max(min(lane_count, tile_count), min_lanes)), max_lanes)
    schedule = Schedule(
        variant, Lanes(_compute_log2(min(adjacent_threads, thread_count // lane_count)), _compute_log2(lane_count)), 1
    )

    block_count, tile_count = schedule.count_blocks(group_count), ceil_div(tile_count, lane_count)
    if (
        block_count * thread_count >= target.sm_count * config["busy_threads"]
        or tile_count <= config["max_unsplit_tiles"]
    ):
        return schedule
    resident_threads = (
        config.get(f"split_{tiling}_{variant['REDUCER']}") or config.get(f"split_{tiling}") or config["split_threads"]
    )
    return schedule._replace(
        splits=max(min(target.sm_count * resident_threads // (block_count * thread_count), tile_count // 2), 1)
    )


def _is_short_row(config: Config, problem: ReduceProblem) -> bool:
    """Whether one thread should read a whole row. That is slow if the row stride is a multiple of 128 bytes."""
    row_bytes = problem.reduced.numel * problem.kept.dtype.itemsize
    max_bytes = config["single_thread_bytes" if problem.kept.dtype.itemsize < 4 else "single_thread_wide_bytes"]
    return problem.reduced.rank == 1 and problem.are_rows_aligned and row_bytes <= max_bytes and row_bytes % 128 > 0


def _get_tiles_per_thread(config: Config, problem: ReduceProblem, tiling: str, variant: Variant) -> int:
    """More tiles per thread amortize the lane merge, which is cheapest for a single row and a one-field state."""
    if tiling == "merge":
        return 1
    is_merge_cheap = tiling == "along" and variant["REDUCER"] in ("sum", "max") and problem.reduced.rank == 1
    return config["cheap_merge_tiles" if is_merge_cheap else "tiles_per_thread"]


def _count_adjacent_threads(problem: ReduceProblem, output_vec: int, group_count: int, load_bytes: int) -> int:
    """Return how many adjacent threads take adjacent outputs: 1 unless the outputs have the smaller stride."""
    size, stride = [(1, 0), *merge_dims(problem.kept)[0].get_dims()][-1]
    adjacent_threads = next_power_of_2(size // output_vec) if 0 < abs(stride) < abs(problem.reduced.strides[-1]) else 1
    # With few outputs, rounding up leaves many threads idle.
    while -group_count % adjacent_threads * 8 > group_count and adjacent_threads * load_bytes > _MIN_FETCH_BYTES:
        adjacent_threads //= 2
    return adjacent_threads


def _choose_tiling(target: Target, problem: ReduceProblem, tilings: Mapping[str, Variant]) -> str:
    """Return the first applicable tiling. The last one, `deep`, applies to any layout."""
    config, vector_length = target.get_config("reduce.grid"), get_vector_length(problem.kept.dtype)
    count, length = problem.reduced.numel, problem.mean_row_length
    contiguous = problem.reduced.strides[-1] == 1
    has_many_outputs = (
        not problem.segments and max(merge_dims(problem.kept)[0].shape, default=1) >= config["min_output_dim"]
    )
    is_single_row = has_many_outputs and contiguous and problem.reduced.rank == 1
    is_busy = problem.kept.numel >= target.sm_count * config["busy_outputs"]
    is_thin = count <= max(config["thin_count"], vector_length // 2)
    is_applicable = {
        "across": problem.can_vectorize_outputs and not (has_many_outputs and is_thin and "shallow" in tilings),
        "narrow": is_single_row
        and problem.are_rows_aligned
        and vector_length <= count <= config["narrow_vectors"] * vector_length,
        "short": is_single_row
        and count <= config["short_count"]
        and not (count >= vector_length and problem.are_rows_aligned),
        "along": contiguous and length >= vector_length,
        "shallow": has_many_outputs and count <= config["shallow_count_busy" if is_busy else "shallow_count"],
    }
    return next(name for name in (*is_applicable, *tilings) if name in tilings and is_applicable.get(name, True))


def _compute_log2(power: int) -> int:
    return power.bit_length() - 1
