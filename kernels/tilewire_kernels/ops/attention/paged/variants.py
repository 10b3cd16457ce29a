"""The compiled variants of the kernels that write and read pages."""

from collections.abc import Iterator

from tilewire_kernels.ops.attention.arguments import AppendArgs, PageTableArgs
from tilewire_kernels.ops.attention.spec import QUERY_DTYPES
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, Int, Pointer, Variant
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, INTEGER_BY_ITEMSIZE, DType
from tilewire_kernels.specs.layout import ALIGNMENT


def list_variants(target: Target) -> Iterator[Variant]:
    yield from (get_append_variant(target, INTEGER_BY_ITEMSIZE[size], INTEGER_BY_ITEMSIZE[size]) for size in (1, 2, 4))
    yield from (get_append_variant(target, source, stored) for source in QUERY_DTYPES for stored in FLOAT8_DTYPES)
    yield GATHER


def get_append_variant(target: Target, source: DType, stored: DType) -> Variant:
    operand = AppendArgs(Pointer(source))
    return Variant.from_arguments(
        "attention.kernels.paging:append_tokens",
        runs=Pointer(DType.INT64),
        k=operand,
        v=operand,
        head_count=FastDivmod(),
        new_token_count=FastDivmod(),
        SOURCE=source,
        STORED=stored,
        BLOCK_TOKENS=8,
        BLOCK_D=128,
        **get_pdl_options(target),
        num_warps=4,
    )


GATHER = Variant.from_arguments(
    "attention.kernels.paging:gather_pages",
    pages=PageTableArgs(),
    lengths=Pointer(DType.INT64),
    out=Pointer(DType.UINT8, ALIGNMENT),
    row_bytes=Int(32, ALIGNMENT),
    head_count=I32,
    page_count=I32,
    BLOCK=8192,
    num_warps=4,
)
