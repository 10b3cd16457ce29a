"""Appending to pages and attending over them gives what attention over the whole sequences does."""

import random
from array import array

import pytest
import torch

from tests.kernels.attention.random_cases import (
    FLOAT8,
    AttentionCase,
    concatenate_sequences,
    make_random_case,
    move_to_device,
    pack_sequences,
    pad_sequences,
)
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.paged.checks import check_call
from tilewire_kernels.ops.attention.paged.format import PageFormat
from tilewire_kernels.ops.attention.paged.operation import attend_pages
from tilewire_kernels.ops.attention.paged.page_table import SequencePages
from tilewire_kernels.runtime.arrays import DTYPES, StridedView
from tilewire_kernels.specs.dtypes import DType

ATTENTION = OPERATIONS["attention"]


def allocate_pages(format, token_count, device):
    """Return the pages as rows of one tensor. Every byte is 0xFF, which is NaN in every dtype."""
    return torch.full((-(-token_count // PAGE_TOKENS), format.page_bytes), 255, dtype=torch.uint8, device=device)


def make_sequence(pages, position, length):
    return SequencePages(array("q", [page.data_ptr() for page in pages]), position, length)


def run_paged(run, format, sequences, layer=0, **arguments):
    arguments = move_to_device(arguments, run.backend.device)
    inputs = {
        name: StridedView.from_tensor(arguments.pop(name)) for name in list(arguments) if name in ATTENTION.inputs
    }
    options = ATTENTION.parse_options({**arguments, "return_lse": True})
    layouts = check_call(format, {name: view.layout for name, view in inputs.items()}, options)
    outputs = {name: StridedView.empty(layout, run.backend.device) for name, layout in layouts.items()}
    attend_pages(run.backend, format, sequences, inputs, options, outputs, layer)
    return [view.memory for view in outputs.values()]


def fill_pages(run, format, pages, k, v, dtype, layer=0):
    q = torch.zeros(1, format.kv_heads, 0, format.head_dim, dtype=dtype)
    run_paged(run, format, [make_sequence(pages, 0, k.shape[1])], layer, q=q, k=k[None], v=v[None])


@pytest.mark.parametrize("seed", range(30))
def test_random_calls(run, dtypes, max_kv_len, seed):
    rng, is_packed = random.Random(seed), seed % 3 == 0
    case = make_random_case(3000 + seed, dtypes, max(max_kv_len, 400), ragged_queries=is_packed, ragged_keys=True)
    format = PageFormat(len(case.k[0]), case.k[0].shape[2], case.v[0].shape[2], DTYPES[case.k[0].dtype], layers=2)
    layer = seed % 2
    lengths = [k.shape[1] for k in case.k]
    counts = [rng.randint(0, length) for length in lengths] if is_packed else [rng.randint(0, min(lengths))] * 3
    page_lists = [allocate_pages(format, length, run.backend.device) for length in lengths]
    sequences = [
        make_sequence(pages, n - count, n) for pages, n, count in zip(page_lists, lengths, counts, strict=False)
    ]
    for pages, row, k, v in zip(page_lists, sequences, case.k, case.v, strict=True):
        fill_pages(run, format, pages, k[:, : row.position], v[:, : row.position], case.q[0].dtype, layer)
    new = {name: [t[:, row.position :] for t, row in zip(getattr(case, name), sequences, strict=True)] for name in "kv"}
    arguments, layout = case.get_arguments(), rng.choice(["bhsd", "bshd"])
    for name, tensors in {"q": case.q, **new}.items():
        if is_packed:
            arguments[name], arguments["cu_seqlens_q" if name == "q" else "cu_seqlens_k"] = pack_sequences(tensors)
        else:
            arguments[name] = pad_sequences(tensors).transpose(1, 2) if layout == "bshd" else pad_sequences(tensors)
    results = run_paged(run, format, sequences, layer, **arguments, layout=layout)
    assert all((pages.view(-1, 2, format.page_bytes // 2)[:, 1 - layer] == 255).all() for pages in page_lists)
    case.check_outputs(*(concatenate_sequences(result, is_packed, layout) for result in results), run.backend.device)


@pytest.mark.parametrize("stored", FLOAT8)
def test_a_float8_cache_scales_and_rounds_what_it_is_given(run, stored):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, length, 24).half() for length in (1, 300, 300))
    format, scales = PageFormat(2, 24, 24, DTYPES[stored]), {"k_scale": 0.3, "v_scale": 0.011}
    pages = allocate_pages(format, 300, run.backend.device)
    sequences = [make_sequence(pages, 0, 300)]
    out, lse = run_paged(run, format, sequences, q=q, k=k, v=v, **scales)
    rounded = [[(tensor[0].float() / scale).to(stored)] for tensor, scale in zip((k, v), scales.values(), strict=True)]
    AttentionCase([q[0]], *rounded, scales).check_outputs(out[0], lse[0], run.backend.device)


def test_a_read_stops_at_the_length_and_at_kv_len(run):
    format = PageFormat(1, 1, 1, DType.FLOAT32)
    pages = allocate_pages(format, 600, run.backend.device)
    fill_pages(run, format, pages, torch.zeros(1, 600, 1), torch.arange(1.0, 601).view(1, 600, 1), torch.float32)
    sequences = [make_sequence(pages, length, length) for length in (5, 5, 300, 0)]
    out, _ = run_paged(run, format, sequences, q=torch.zeros(4, 1, 1, 1), kv_len=torch.tensor([3, 200, 299, 7]))
    assert out.flatten().tolist() == pytest.approx([2, 3, 150, 0])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"q": (1, 3, 1, 8)}, "cache: .* must divide q's 3"),
        ({"q": (1, 2, 1, 8), "k": (1, 1, 1, 8), "v": (1, 1, 1, 8)}, "k: got 1 heads; the cache has 2"),
        ({"q": (1, 2, 1, 8), "k": (1, 2, 1, 8), "v": (1, 2, 1, 4)}, "v: got head_dim 4"),
        ({"q": (1, 2, 1, 8), "mask": (6,)}, r"mask: .* \[1, 2, 1, 5\]"),
    ],
)
def test_a_call_that_does_not_match_the_cache_is_rejected(shapes, message):
    inputs = {name: StridedView.from_tensor(torch.empty(shape)).layout for name, shape in shapes.items()}
    with pytest.raises(SpecError, match=message):
        check_call(PageFormat(2, 8, 8, DType.FLOAT32), inputs, ATTENTION.options(), kv_len=5)


def test_no_public_operation_takes_addresses():
    assert "attention.paged" not in OPERATIONS
    assert ATTENTION.inputs.keys().isdisjoint({"table", "runs", "lengths"})
