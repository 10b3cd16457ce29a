"""Large scores and values do not spoil an output that fits its dtype, and a masked key reaches no row."""

import math
from itertools import product

import pytest
import torch

from tests.kernels.attention.random_cases import (
    AttentionCase,
    concatenate_sequences,
    move_to_device,
    pack_sequences,
    pad_sequences,
)
from tests.kernels.attention.test_paged import allocate_pages, fill_pages, make_sequence, run_paged
from tilewire_kernels import attention
from tilewire_kernels.ops.attention.paged.format import PageFormat
from tilewire_kernels.runtime.arrays import DTYPES

NON_FINITE = [math.nan, math.inf, -math.inf]


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["half", "bfloat16", "float32"])
def dtype(request, dtypes):
    if request.param not in dtypes:
        pytest.skip("the interpreter does not support bfloat16")
    return request.param


def _attend_sequence(run, storage, q, k, v, **arguments):
    """Return `out` and `lse` of one sequence, whose q, k and v are [H, L, D], with its K and V in `storage`."""
    if storage == "paged":
        format, kv_len = PageFormat(len(k), k.shape[2], v.shape[2], DTYPES[k.dtype]), k.shape[1]
        pages = allocate_pages(format, kv_len, run.backend.device)
        fill_pages(run, format, pages, k, v, q.dtype)
        results = run_paged(run, format, [make_sequence(pages, kv_len, kv_len)], q=q[None], **arguments)
    else:
        if storage == "packed":
            # The sequence lies between two others that hold only NaN.
            for name, tensor in zip("qkv", (q, k, v), strict=True):
                neighbor = torch.full((len(tensor), 3, tensor.shape[2]), math.nan)
                offsets_name = "cu_seqlens_q" if name == "q" else "cu_seqlens_k"
                arguments[name], arguments[offsets_name] = pack_sequences([neighbor.to(tensor.dtype), tensor, neighbor])
        else:
            arguments |= {"q": pad_sequences([q]), "k": pad_sequences([k]), "v": pad_sequences([v])}
        results = run("attention", **move_to_device(arguments, run.backend.device), return_lse=True)
    results = [concatenate_sequences(result, storage == "packed", "bhsd").cpu() for result in results]
    return [result[:, 3:-3] for result in results] if storage == "packed" else results


@pytest.mark.parametrize("storage", ["dense", "packed", "paged"])
@pytest.mark.parametrize("magnitude", [30, 3000])
def test_equal_large_scores_give_the_mean_of_the_values(run, dtype, storage, magnitude):
    """A float32 log-sum-exp this large does not hold the number of keys in a split."""
    if run.backend.name != "cpu" and run.backend.device.type == "cpu":
        magnitude = 1 << magnitude.bit_length()  # NumPy rounds equal dot products differently unless they are exact.
    head_count = 4 if run.backend.name == "cpu" else 1  # The CPU backend splits only pages this large.
    q, k = (torch.full((head_count, length, 128), magnitude, dtype=dtype) for length in (1, 700))
    v = torch.arange(700.0)[:, None].expand_as(k).to(dtype)
    out, _ = _attend_sequence(run, storage, q, k, v, out_dtype="float32")
    # 16-bit probabilities are rounded, all by the same factor.
    tolerance = 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    torch.testing.assert_close(out.double(), v.double().mean(1, keepdim=True), rtol=tolerance, atol=0)


@pytest.mark.parametrize("kv_len", [0, 3, 700])
@pytest.mark.parametrize("score", [-1e30, 1e4, 1e9, 1e30])
def test_a_large_sink_counts_as_one_key_of_equal_score(run, kv_len, score):
    q, k, v = torch.zeros(1, 1, 8), torch.zeros(1, kv_len, 8), torch.ones(1, kv_len, 8)
    out, _ = _attend_sequence(run, "dense", q, k, v, mask=torch.full((kv_len,), score), sinks=torch.tensor([score]))
    assert out.flatten().tolist() == pytest.approx([kv_len / (kv_len + 1)] * 8, rel=2e-6)


@pytest.mark.parametrize("storage", ["dense", "paged"])
@pytest.mark.parametrize("q_len", [1, 70])
def test_values_at_the_limit_of_the_dtype_do_not_overflow(run, dtype, storage, q_len):
    torch.manual_seed(0)
    q, k = torch.randn(1, q_len, 64).to(dtype), torch.randn(1, 300, 64).to(dtype)
    # Earlier keys have higher scores, which the Hopper kernel exponentiates against a stale, lower maximum.
    q[..., 0], k[0, :100, 0] = 8, 9
    v = torch.rand(1, 300, 64).to(dtype)
    v[..., 0], v[..., 1] = 1, -1
    largest = torch.finfo(dtype).max
    v = (v.double() * largest).to(dtype)
    out, lse = _attend_sequence(run, storage, q, k, v)
    # The reference is computed at a smaller scale, where plain PyTorch does not overflow either.
    scale = 2.0 ** -math.floor(math.log2(largest))
    AttentionCase([q], [k], [(v.double() * scale).to(dtype)]).check_outputs(out.double() * scale, lse, "cpu")


def test_causal_rows_before_a_nan_value_are_finite(run, dtype):
    q, v = torch.zeros(1, 1, 40, 8, dtype=dtype), torch.arange(40.0)[:, None].repeat(1, 1, 1, 8).to(dtype)
    v[..., 20, :] = math.nan
    for arguments in ({"causal": True}, {"mask": torch.ones(1, 1, 40, 40, dtype=torch.bool).tril()}):
        out = run("attention", **move_to_device({"q": q, "k": q, "v": v, **arguments}, run.backend.device))
        expected = [row / 2 for row in range(20)] + [math.nan] * 20
        assert out[0, 0, :, 0].tolist() == pytest.approx(expected, nan_ok=True, rel=2e-6)


def _check_masked_keys(run, storage, q, k, v, options, mask=None):
    """Write NaN and infinities into K and V. Only outputs that attend to them may change, as IEEE 754 says."""
    q_len, kv_len = q.shape[1], k.shape[1]
    distance = torch.arange(kv_len) - torch.arange(kv_len - q_len, kv_len)[:, None]
    attends = (distance >= -options.get("window_left", kv_len)) & (distance <= (0 if "causal" in options else kv_len))
    if mask is not None:
        attends &= mask if mask.dtype == torch.bool else mask > -math.inf
    dirty_k, dirty_v = k.float().clone(), v.float().clone()
    added = torch.zeros(q_len, v.shape[2])
    key_indices = sorted({0, max(kv_len - q_len - 21, 1), kv_len - 1 - q_len // 2, kv_len - 2})
    for index, (key, value) in enumerate(
        product(key_indices, NON_FINITE if k.dtype != torch.float8_e4m3fn else [math.nan])
    ):
        column = -1 - index % 5
        dirty_v[0, key, column] = value
        added[attends[:, key], column] += value
    dirty_k[0, -1, 0] = math.nan
    added[attends[:, -1]] = math.nan

    arguments = {**options, "align": "end"} | ({} if mask is None else {"mask": mask})
    out, lse = _attend_sequence(run, storage, q, dirty_k.to(k.dtype), dirty_v.to(v.dtype), **arguments)
    # Only the query heads of KV head 0 read the non-finite elements.
    added = added.expand(len(q) // len(k), -1, -1)
    added = torch.cat([added, torch.zeros(len(q) - len(added), *added.shape[1:])])
    is_affected = added != 0
    torch.testing.assert_close(out.float()[is_affected], added[is_affected], equal_nan=True)
    case = AttentionCase([q], [k], [v], options, mask=mask)
    expected_out, expected_lse = case.compute_reference(torch.float64, run.backend.device)
    lse = torch.where(is_affected.all(2), expected_lse, lse)
    case.check_outputs(torch.where(is_affected, expected_out, out), lse, run.backend.device)


@pytest.mark.parametrize("storage", ["dense", "packed", "paged"])
@pytest.mark.parametrize("q_len", [3, 70])
@pytest.mark.parametrize("options", [{"causal": True}, {"causal": True, "window_left": 20}], ids=["causal", "window"])
def test_keys_outside_the_window_reach_no_row(run, dtype, storage, q_len, options):
    torch.manual_seed(0)
    q, k, v = (torch.randn(head_count, length, 40).to(dtype) for head_count, length in ((2, q_len), (1, 150), (1, 150)))
    _check_masked_keys(run, storage, q, k, v, options)


@pytest.mark.parametrize("storage", ["dense", "paged"])
@pytest.mark.parametrize("kind", ["bool", "added", "rows"])
def test_keys_under_a_mask_reach_no_row(run, dtype, storage, kind):
    torch.manual_seed(0)
    q, k, v = (torch.randn(head_count, length, 72).to(dtype) for head_count, length in ((2, 70), (2, 100), (2, 100)))
    mask = torch.rand(70, 1 if kind == "rows" else 100) < 0.5
    mask[5] = False
    if kind == "added":
        mask = torch.randn(mask.shape).to(dtype).masked_fill(~mask, -math.inf)
    _check_masked_keys(run, storage, q, k, v, {}, mask)


@pytest.mark.parametrize("storage", ["dense", "paged"])
@pytest.mark.parametrize(("head_dim", "kv_dtype"), [(576, None), (64, torch.float8_e4m3fn), (128, torch.float8_e5m2)])
def test_masked_keys_with_every_score_option(run, dtypes, storage, head_dim, kv_dtype):
    torch.manual_seed(0)
    q = torch.randn(2, 5, head_dim).to(dtypes[-1])
    k, v = torch.randn(2, 1, 60, head_dim).to(kv_dtype or q.dtype)
    options = {"causal": True, "softcap": 3.0, "v_scale": 2.5, "alibi_slopes": torch.rand(2), "sinks": torch.randn(2)}
    _check_masked_keys(run, storage, q, k, v, options)


@pytest.mark.gpu
@pytest.mark.parametrize("run", ["gpu", "gpu-few-sms"], indirect=True)
@pytest.mark.parametrize("storage", ["dense", "packed"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("length", [300, 2100])
@pytest.mark.parametrize(
    "option", [{}, {"softcap": 5.0}, {"alibi_slopes": torch.full((24,), 0.01)}], ids=["plain", "softcap", "alibi"]
)
def test_masked_keys_in_long_prefill(run, dtype, storage, head_dim, length, option):
    """Each Hopper program has several tiles, only some of which need recomputing."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(head_count, length, head_dim).to(dtype) for head_count in (24, 3, 3))
    _check_masked_keys(run, storage, q, k, v, {"causal": True, **option})


def test_scores_beyond_float32_on_the_cpu():
    q, k = torch.full((1, 4), 1e20), torch.tensor([[1e20], [2e20], [2e20]]).repeat(1, 4)
    assert attention(q, k, torch.arange(3.0)[:, None].repeat(1, 4)).tolist() == [[1.5] * 4]
