"""Random combinations of all options agree with a float64 reference."""

import random
from functools import partial
from itertools import product

import pytest
import torch

from tests.kernels.attention.random_cases import (
    AttentionCase,
    concatenate_sequences,
    make_random_case,
    move_to_device,
    pack_sequences,
    pad_sequences,
)

SEEDS = range(40)


def _change_strides(tensor, rng):
    """Return the same values, sometimes misaligned or with a strided last dimension."""
    start, step = rng.choice([(0, 1)] * 6 + [(1, 1), (16, 1), (0, 2)])
    if (start, step) == (0, 1):
        return tensor
    wider = tensor.new_empty(*tensor.shape[:-1], start + step * tensor.shape[-1])
    return wider[..., start::step].copy_(tensor)


def _run_and_check(run, case, seed, *, pack_queries=False, pack_keys=False, give_kv_len=False):
    rng, device = random.Random(seed), run.backend.device
    layout = rng.choice(["bhsd", "bshd"])
    arguments = case.get_arguments()
    for name, is_packed in (("q", pack_queries), ("k", pack_keys), ("v", pack_keys)):
        if is_packed:
            tensor, arguments["cu_seqlens_q" if name == "q" else "cu_seqlens_k"] = pack_sequences(getattr(case, name))
        else:
            tensor = pad_sequences(getattr(case, name))
            tensor = tensor.transpose(1, 2).contiguous() if layout == "bshd" else tensor
        arguments[name] = _change_strides(tensor.to(device), rng)
    if give_kv_len:
        lengths = [k.shape[1] for k in case.k]
        arguments["kv_len"] = torch.tensor(lengths, dtype=rng.choice([torch.int16, torch.int32, torch.int64]))
    out_dtype = rng.choice([None] * 6 + ["float32", "float64"])
    results = run("attention", **move_to_device(arguments, device), layout=layout, out_dtype=out_dtype, return_lse=True)
    case.check_outputs(*(concatenate_sequences(result, pack_queries, layout) for result in results), device)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [40, 128])
@pytest.mark.parametrize("kv_len", [33, 77, 257, 400])
def test_short_sequences(run_natively, kv_len, head_dim, causal):
    """A GPU has separate variants for short sequences, and selects among them by tile count."""
    torch.manual_seed(kv_len)
    head_count = [2] if run_natively.backend.name == "cpu" else [2, 420]
    for count, dtype in product(head_count, (torch.float16, torch.bfloat16, torch.float32)):
        make_random = partial(torch.randn, dtype=dtype, device=run_natively.backend.device)
        q, k, v = (list(make_random(2, count, length, head_dim)) for length in (120, kv_len, kv_len))
        _run_and_check(run_natively, AttentionCase(q, k, v, {"causal": causal}), kv_len)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("head_count", "q_len", "kv_len"), [(840, 120, 257), (200, 231, 814), (48, 1100, 2100)])
def test_many_waves_of_tiles_are_deterministic(run_on_gpu, head_count, q_len, kv_len, head_dim, masked):
    """A shared-memory race typically corrupts a row or two in one call out of dozens."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, head_count, head_dim, device="cuda").bfloat16() for n in (q_len, kv_len, kv_len))
    mask = torch.rand(q_len, kv_len, device="cuda") < 0.9 if masked else None
    call = partial(run_on_gpu, "attention", q=q, k=k, v=v, mask=mask, layout="bshd")
    first = call()
    assert all(torch.equal(call(), first) for _ in range(200))


@pytest.mark.parametrize("seed", SEEDS)
def test_batches_of_one_length(run, dtypes, max_kv_len, seed):
    _run_and_check(run, make_random_case(seed, dtypes, max_kv_len), seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_padded_keys(run, dtypes, max_kv_len, seed):
    _run_and_check(run, make_random_case(1000 + seed, dtypes, max_kv_len, ragged_keys=True), seed, give_kv_len=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_packed_sequences(run, dtypes, max_kv_len, seed):
    case = make_random_case(2000 + seed, dtypes, max_kv_len, ragged_queries=True, ragged_keys=True)
    pack_keys = seed % 4 > 0
    _run_and_check(run, case, seed, pack_queries=True, pack_keys=pack_keys, give_kv_len=seed % 4 < 2)


@pytest.mark.parametrize("strides", [(1, 24, 1), (100, 1, 1), (100, 0, 1), (0, 1, 1), (0, 30, 1)], ids=str)
@pytest.mark.parametrize("q_len", [1, 40])
def test_operands_that_overlap_themselves(run, strides, q_len):
    torch.manual_seed(0)
    memory = torch.randn(3, 2000).to(run.backend.device)
    q, k, v = (row.as_strided((2, length, 24), strides) for row, length in zip(memory, (q_len, 50, 50), strict=True))
    AttentionCase([q], [k], [v]).check_outputs(*run("attention", q=q, k=k, v=v, return_lse=True), run.backend.device)


@pytest.mark.parametrize("seed", range(12))
def test_several_blocks_of_queries(run_natively, seed):
    case = make_random_case(3000 + seed, [torch.float32, torch.bfloat16], 600)
    case.q = [torch.randn(len(q), 300, q.shape[2]).to(q.dtype) for q in case.q]
    case.mask = torch.rand(len(case.q), 1, 300, case.k[0].shape[1]) < 0.7 if seed % 2 else None
    _run_and_check(run_natively, case, seed)


@pytest.mark.parametrize("score_step", [-120, -24, -12, -5, 5, 12, 24, 120])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_scores_that_exceed_the_row_max_of_earlier_blocks(run, dtypes, score_step, head_dim):
    """Some rows' scores increase by `score_step`, twice. They are integers, so the PyTorch baseline is strict."""
    torch.manual_seed(0)
    q_len, kv_len = (130, 400) if run.backend.device.type == "cpu" else (1100, 1300)
    q, k = torch.zeros(1, q_len, head_dim), torch.zeros(1, kv_len, head_dim)
    q[0, :, 1], q[0, 70:73, 0] = 1, 1
    k[0, :, 1], k[0, :, 0] = torch.randint(-3, 4, (kv_len,)), torch.arange(kv_len) * 8 // (3 * kv_len) * score_step
    for dtype in set(dtypes) - {torch.float32}:
        case = AttentionCase([q.to(dtype)], [k.to(dtype)], [torch.randn(1, kv_len, head_dim).to(dtype)], {"scale": 1.0})
        _run_and_check(run, case, seed=0)


@pytest.mark.parametrize("masked_value", [False, -torch.inf, -1e4, "lowest"])
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True)])
def test_prefill_under_a_mask(run, dtypes, masked_value, head_dim, causal):
    """Whole blocks are masked at both ends, as padding is, and so is a third of the rest."""
    torch.manual_seed(0)
    dtype, attends = dtypes[-1], torch.rand(2, 1, 70, 413) < 0.7
    attends[0, ..., :150], attends[1, ..., 190:] = False, False
    masked_value = torch.finfo(dtype).min if masked_value == "lowest" else masked_value
    mask = (
        attends if masked_value is False else torch.randn(attends.shape).to(dtype).masked_fill(~attends, masked_value)
    )
    q, k, v = (
        list(torch.randn(2, head_count, length, head_dim).to(dtype))
        for head_count, length in ((2, 70), (1, 413), (1, 413))
    )
    _run_and_check(run, AttentionCase(q, k, v, {"causal": causal}, mask=mask), seed=0)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_left": 1100, "window_right": 70}])
@pytest.mark.parametrize("head_dim", [40, 64, 128, 256])
def test_long_ragged_prefill(run_on_gpu, options, head_dim):
    torch.manual_seed(0)
    q, k, v = (
        [torch.randn(head_count, n, head_dim).bfloat16() for n in (3001, 0, 1, 5000, 2500)] for head_count in (4, 2, 2)
    )
    _run_and_check(run_on_gpu, AttentionCase(q, k, v, options), seed=0, pack_queries=True, pack_keys=True)


def test_the_tolerance_rejects_an_output_that_omits_one_key():
    torch.manual_seed(0)
    case = AttentionCase(*([torch.randn(2, length, 64).bfloat16()] for length in (9, 200, 200)))
    out, lse = case.compute_reference(torch.float64, "cpu")
    case.k, case.v = [case.k[0][:, 1:]], [case.v[0][:, 1:]]
    with pytest.raises(AssertionError):
        case.check_outputs(out, lse, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("q_len", "causal"), [(1, False), (7, False), (23, True)])
@pytest.mark.parametrize("length_first", [False, True])
def test_plain_calls_with_no_lse(run_natively, dtype, q_len, causal, length_first):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, length, head_count, 40).to(dtype) for length, head_count in ((q_len, 4), (23, 2), (23, 2))
    )
    q, k, v = (x.transpose(1, 2) if length_first else x.transpose(1, 2).contiguous() for x in (q, k, v))
    case, device = AttentionCase(list(q), list(k), list(v), {"causal": causal}), run_natively.backend.device
    out = run_natively("attention", **move_to_device({"q": q, "k": k, "v": v}, device), causal=causal)
    case.check_outputs(
        concatenate_sequences(out, False, "bhsd"), case.compute_reference(torch.float64, "cpu")[1], device
    )
