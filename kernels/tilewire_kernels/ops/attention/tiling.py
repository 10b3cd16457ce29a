"""Divides the query rows of a call into tiles, and its keys into splits."""

from typing import NamedTuple

from tilewire_kernels.ops.attention import variants
from tilewire_kernels.ops.attention.arguments import RECORD_WORDS, IndexVector, TileSchedulerArgs
from tilewire_kernels.ops.attention.problem import Problem, round_up
from tilewire_kernels.ops.copy.plan import plan_dense_copy
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

_MAX_SPLITS = 256
_UNSPLIT_KEY_COUNT = 1 << 29


class Tiling(NamedTuple):
    problem: Problem
    block_m: int
    block_n: int  # A block of scores is [block_m, block_n].
    packed_head_count: int  # The query heads that share a tile.

    @property
    def ragged_inputs(self) -> list[str]:
        return [name for name in variants.RAGGED_INPUTS if name in self.problem.inputs]

    @property
    def head_count(self) -> int:
        return self.problem.sizes.head_count // self.packed_head_count

    @property
    def tiles_per_head(self) -> int:
        """The total over all sequences. For packed queries, whose lengths are on the device, an upper bound."""
        sizes = self.problem.sizes
        if "cu_seqlens_q" in self.problem.inputs:
            return (sizes.q_len * self.packed_head_count + sizes.batch_size * (self.block_m - 1)) // self.block_m
        return sizes.batch_size * ceil_div(sizes.q_len * self.packed_head_count, self.block_m)

    @property
    def tile_count(self) -> int:
        return self.head_count * self.tiles_per_head

    @property
    def max_key_span(self) -> int:
        """The maximum number of keys that the blocks of one tile cover."""
        return max(min(self.problem.sizes.kv_len, sum(self.problem.options.window) + self.block_m + self.block_n), 1)

    def count_splits(self, max_concurrent_programs: int) -> int:
        """Return the split count with the lowest estimated duration."""
        # Starting a program and merging its output take about as long as this many keys.
        overhead = 96 + 2 * self.block_m
        # If the sequences have unequal lengths, the longest may start last.
        is_uneven = self.ragged_inputs and self.problem.sizes.batch_size > 1 and not self.problem.even
        tail_waves, max_waves = (0.5, 16) if is_uneven else (0.0, 4)
        tile_count, block_count = self.tile_count, ceil_div(self.max_key_span, self.block_n)

        def estimate_duration(split_count: int) -> float:
            waves = ceil_div(tile_count * split_count, max_concurrent_programs) + tail_waves
            return waves * (ceil_div(block_count, split_count) * self.block_n + overhead) + (
                overhead if split_count > 1 else 0
            )

        return min(
            range(1, min(block_count, _MAX_SPLITS, ceil_div(max_waves * max_concurrent_programs, tile_count)) + 1),
            key=estimate_duration,
        )

    def plan_scheduler_args(self, planner: Planner, split_count: int = 1) -> TileSchedulerArgs:
        """Return the tile scheduler's arguments. For packed sequences or `q_offset`, plan a launch to list tiles."""
        sizes, options = self.problem.sizes, self.problem.options
        has_records = self.ragged_inputs not in ([], ["lengths"], ["kv_len"])
        batch_head_count = self.head_count * (1 if has_records else sizes.batch_size)
        return TileSchedulerArgs(
            batch_head_count=batch_head_count,
            head_count=FastDivmod.from_divisor(self.head_count),
            packed_head_count=FastDivmod.from_divisor(self.packed_head_count),
            section_size=self._compute_section_size(planner.target, batch_head_count),
            tile_count=self.tile_count // batch_head_count,
            q_len=sizes.q_len,
            kv_len=sizes.kv_len,
            lengths=_plan_index_vector(planner, self.problem, "" if has_records else "".join(self.ragged_inputs)),
            align_start=options.align == "start",
            window_left=options.window[0],
            window_right=options.window[1],
            keys_per_split=round_up(ceil_div(self.max_key_span, split_count), self.block_n)
            if split_count > 1
            else _UNSPLIT_KEY_COUNT,
            has_records=has_records,
            records=self._plan_tile_records(planner) if has_records else make_dummy_pointer(self.problem, DType.INT32),
        )

    def _compute_section_size(self, target: Target, batch_head_count: int) -> int:
        """Divide the (sequence, head) pairs into equal sections whose K and V fit in L2, and return their size."""
        config, problem = target.get_config("attention.schedule"), self.problem
        sizes = problem.sizes
        head_bytes = max(problem.mean_kv_len, 1) * (sizes.head_dim + sizes.v_head_dim) * problem.k.dtype.itemsize
        heads_per_kv_head = sizes.group_size // self.packed_head_count
        section_count = ceil_div(batch_head_count, max(config["cache_bytes"] // head_bytes, 1) * heads_per_kv_head)
        # Programs are assigned to `cache_domains` caches round-robin. A multiple of that keeps each head in one cache.
        return min(
            round_up(round_up(ceil_div(batch_head_count, section_count), heads_per_kv_head), config["cache_domains"]),
            batch_head_count,
        )

    def _plan_tile_records(self, planner: Planner) -> Layout:
        problem = self.problem
        records = planner.allocate_scratch(DType.INT32, (self.tiles_per_head + 1, RECORD_WORDS))
        planner.add_launch(
            variants.get_list_tiles_variant(planner.target),
            [1],
            records=records,
            **{name: _plan_index_vector(planner, problem, name) for name in variants.RAGGED_INPUTS},
            sequence_count=problem.sizes.batch_size,
            max_q_len=problem.sizes.q_len,
            max_kv_len=problem.sizes.kv_len,
            align_start=problem.options.align == "start",
            packed_head_count=self.packed_head_count,
            block_m=self.block_m,
        )
        return records


def _plan_index_vector(planner: Planner, problem: Problem, name: str) -> IndexVector:
    if not (vector := problem.inputs.get(name)):
        return IndexVector(problem.q, 0, 0)
    if vector.dtype not in (DType.INT32, DType.INT64):
        vector = plan_dense_copy(planner, vector, DType.INT32)
    return IndexVector(vector, vector.dtype.itemsize, vector.strides[0] if vector.rank else 0)


def make_dummy_pointer(problem: Problem, dtype: DType) -> Layout:
    """Return a valid address for a pointer parameter that the kernel does not dereference."""
    return Layout(dtype, (0,), (1,), 0, problem.q.slot)
