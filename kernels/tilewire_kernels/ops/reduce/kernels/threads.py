"""Assigns threads to outputs, and merges states within a thread and across lanes."""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.arguments import Lanes


@triton.jit
def wait_for_previous_launch(USE_PDL: tl.constexpr) -> None:
    """With programmatic dependent launch, let the next kernel start, and wait for the previous kernel's writes."""
    if USE_PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def assign_lanes(lanes: Lanes, THREADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each thread's lane index and the flat index of its first output."""
    thread = tl.arange(0, THREADS)
    lane = (thread >> lanes.shift) & (compute_pow2(lanes.bits) - 1)
    lane_group = (thread & (compute_pow2(lanes.shift) - 1)) | (thread >> (lanes.shift + lanes.bits) << lanes.shift)
    return lane, tl.program_id(0) * (tl.full((), THREADS, tl.int32) >> lanes.bits) + lane_group


@triton.jit
def tree_reduce(states: tl.tuple, merge: tl.constexpr) -> Any:
    """Merge [outputs, depth, threads] states along the depth axis, in registers: adjacent pairs first, in order."""
    OUTPUTS: tl.constexpr = states[0].shape[0]
    THREADS: tl.constexpr = states[0].shape[2]
    for _ in tl.static_range(compute_log2(states[0].shape[1])):
        halves = [
            field.reshape(OUTPUTS, field.shape[1] // 2, 2, THREADS).permute(0, 1, 3, 2).split() for field in states
        ]
        states = merge([pair[0] for pair in halves], [pair[1] for pair in halves])
    return [field.reshape(OUTPUTS, THREADS) for field in states]


@triton.jit
def merge_lanes(state: tl.tuple, merge: tl.constexpr, lanes: Lanes) -> Any:
    """Merge the states of all lanes of each output, by a butterfly exchange.

    `tl.reduce` would fix the lane count at compile time, and so need a variant for every block shape.
    """
    OUTPUTS: tl.constexpr = state[0].shape[0]
    THREADS: tl.constexpr = state[0].shape[1]
    distance = compute_pow2(lanes.shift)
    while distance < compute_pow2(lanes.shift + lanes.bits):
        partner = tl.arange(0, OUTPUTS * THREADS) ^ distance
        state = merge(state, [tl.gather(field.ravel(), partner, 0).reshape(OUTPUTS, THREADS) for field in state])
        distance *= 2
    return state


@triton.jit
def compute_pow2(exponent: tl.tensor) -> tl.tensor:
    """Return 2**exponent as a tensor, even if `exponent` is a compile-time constant."""
    return tl.full((), 1, tl.int32) << exponent


@triton.constexpr_function
def compute_log2(size: int) -> int:
    return size.bit_length() - 1
