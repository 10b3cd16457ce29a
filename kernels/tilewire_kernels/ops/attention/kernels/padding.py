"""Zero-fills the scratch memory for rows that are padded to whole vectors."""

import triton
import triton.language as tl


@triton.jit
def fill_zeros(words: tl.tensor, word_count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + offsets, 0, offsets < word_count)
