"""Assigns offsets to buffers. Intermediates whose lifetimes do not overlap share memory."""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from tilewire_kernels.program.typed import Call

BUFFER_ALIGNMENT = 256
"""What torch's GPU allocator guarantees, and cuBLAS's fastest kernels require."""


def pack_buffers(sizes: Iterable[int]) -> list[int]:
    """Return the offsets of buffers that are stored consecutively, followed by their total size."""
    return list(accumulate(map(_align_size, sizes), initial=0))


def plan_workspace(calls: Sequence[Call], external_slots: Collection[int]) -> tuple[dict[int, int], int]:
    """Return the offset of every other buffer that `calls` write, and the size of the workspace, by first fit."""
    last_uses = {layout.slot: index for index, call in enumerate(calls) for layout in call.inputs.values()}
    offsets: dict[int, int] = {}
    live_ranges: list[tuple[int, int, int]] = []  # start, end, slot
    workspace_bytes = 0
    for index, call in enumerate(calls):
        live_ranges = [live for live in live_ranges if last_uses.get(live[2], -1) >= index]
        for layout in call.outputs.values():
            if layout.slot in external_slots:
                continue
            offset, nbytes = 0, _align_size(layout.nbytes)
            for start, end, _ in sorted(live_ranges):
                if offset + nbytes <= start:
                    break
                offset = max(offset, end)
            offsets[layout.slot] = offset
            live_ranges.append((offset, offset + nbytes, layout.slot))
            workspace_bytes = max(workspace_bytes, offset + nbytes)
    return offsets, workspace_bytes


def _align_size(nbytes: int) -> int:
    return nbytes + -nbytes % BUFFER_ALIGNMENT
