"""The page table of a batch: one int64 buffer that holds three inputs of paged attention.

lengths [B]     The length of each sequence, after appending.
table [B, W]    The addresses of each sequence's pages, padded with zeros.
runs [R, 4]     The new tokens that go to one page: its address, the first slot, the first token's index, and the count.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

_RUN_WORDS = 4
_ZERO = array("q", [0])


class SequencePages(NamedTuple):
    """One sequence of a batch."""

    addresses: "array[int]"
    """Of the pages that cover `length`, with type code "q". No other sequence shares those from `position` on."""
    position: int
    """Where the new tokens start. It equals `length` if there are none."""
    length: int


class PageTableShape(NamedTuple):
    sequence_count: int
    width: int
    """The capacity for each sequence, in pages."""
    run_count: int
    even: bool
    """Whether the sequences have about the same length."""

    @property
    def nbytes(self) -> int:
        return 8 * (self.sequence_count * (self.width + 1) + self.run_count * _RUN_WORDS)

    def get_layouts(self, slot: int = 0) -> dict[str, Layout]:
        count, width = self.sequence_count, self.width
        layouts = {
            "lengths": Layout(DType.INT64, (count,), (1,), 0, slot),
            "table": Layout(DType.INT64, (count, width), (width, 1), count, slot),
            "runs": Layout(DType.INT64, (self.run_count, _RUN_WORDS), (_RUN_WORDS, 1), count * (width + 1), slot),
        }
        return {name: layout for name, layout in layouts.items() if layout.numel}


def build_page_table(sequences: Sequence[SequencePages], padded_count: int) -> tuple[PageTableShape, "array[int]"]:
    """Empty sequences pad the batch to `padded_count`. The other sizes are bucketed, so that one shape serves many."""
    lengths = [sequence.length for sequence in sequences]
    max_length, padding_count = max(lengths), padded_count - len(sequences)
    words, token_index = array("q", lengths + [0] * padding_count), 0
    runs: list[int] = []
    width = get_table_width(max_length)
    for addresses, position, length in sequences:
        words += addresses[:width]
        words += _ZERO * (width - len(addresses))
        while position < length:
            page_index, slot = divmod(position, PAGE_TOKENS)
            count = min(length - position, PAGE_TOKENS - slot)
            runs += addresses[page_index], slot, token_index, count
            position, token_index = position + count, token_index + count
    words += _ZERO * (width * padding_count)
    run_count = round_to_bucket(len(runs) // _RUN_WORDS)
    words.fromlist(runs + [0] * (run_count * _RUN_WORDS - len(runs)))
    return PageTableShape(padded_count, width, run_count, 4 * min(lengths) >= 3 * max_length), words


def get_table_width(max_length: int) -> int:
    return round_to_bucket(-(-max_length // PAGE_TOKENS) or 1)


def round_to_bucket(size: int) -> int:
    """Round up to one of eight sizes between consecutive powers of two, which pads by at most an eighth."""
    return size + -size % (1 << max(size.bit_length() - 4, 0))
