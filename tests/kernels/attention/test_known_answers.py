"""Bugs that other libraries have had. With the `attend_ramp` defaults, Q = K = 0 and V = 1, 2, 3..., giving a mean."""

import math

import pytest
import torch

from tests.kernels.attention.random_cases import move_to_device
from tilewire_kernels.errors import SpecError

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def attend_ramp(run):
    def attend(q_len=1, key_count=5, dtype=torch.float32, **arguments):
        q, k, v = torch.zeros(q_len, 1), torch.zeros(key_count, 1), torch.arange(1.0, key_count + 1)[:, None]
        inputs = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), **arguments}
        results = run("attention", **move_to_device(inputs, run.backend.device), return_lse=True)
        return [result.flatten().tolist() for result in results]

    return attend


@pytest.mark.parametrize("masked_value", [torch.zeros(5, dtype=torch.bool), torch.full((5,), -torch.inf)])
def test_a_fully_masked_row_is_zero_even_if_v_is_nan(attend_ramp, masked_value):
    assert attend_ramp(mask=masked_value, v=torch.full((5, 1), torch.nan)) == [[0], [-math.inf]]


def test_queries_before_the_first_key_and_with_no_keys_are_zero(attend_ramp):
    assert attend_ramp(4, 2, causal=True, align="end")[0] == [0, 0, 1, 1.5]
    assert attend_ramp(2, 0) == [[0, 0], [-math.inf] * 2]
    assert attend_ramp(2, 0, sinks=torch.tensor([0.5])) == [[0, 0], [0.5, 0.5]]
    assert attend_ramp(2, 0, sinks=torch.tensor([-math.inf])) == [[0, 0], [-math.inf] * 2]


@pytest.mark.parametrize("key_count", [5, 1001])
@pytest.mark.parametrize("entry", [LOWEST, -1e30, -1e9, -1e4, 1e30])
def test_a_large_additive_mask_shifts_all_scores_equally(attend_ramp, key_count, entry):
    """1001 keys are split unevenly, and a split's log-sum-exp alone would lose its key count."""
    out, lse = attend_ramp(key_count=key_count, mask=torch.full((key_count,), entry))
    assert out == pytest.approx([(key_count + 1) / 2])
    assert lse == pytest.approx([entry + math.log(key_count)])


@pytest.mark.parametrize("q_len", [1, 130])
@pytest.mark.parametrize("scale", [0.3, 1e6])
def test_large_scores_select_the_maximum(attend_ramp, q_len, scale):
    k = torch.tensor([[3e4], [6e4], [-6e4], [6e4], [5e4]]).half()
    out, _ = attend_ramp(dtype=torch.float16, q=torch.full((q_len, 1), 6e4).half(), k=k, scale=scale)
    assert out == [3] * q_len


def test_align_is_required_where_libraries_disagree(attend_ramp):
    assert attend_ramp(2, causal=True, align="start")[0] == [1, 1.5]
    assert attend_ramp(2, causal=True, align="end")[0] == [2.5, 3]
    assert attend_ramp(2, causal=True, q_offset=torch.tensor([1]))[0] == [1.5, 2]
    with pytest.raises(SpecError, match=r"align=start.*align=end"):
        attend_ramp(2, causal=True)


def test_lse_is_a_natural_log(attend_ramp):
    assert attend_ramp(key_count=4)[1] == pytest.approx([1.3863], abs=1e-4)
    assert attend_ramp(key_count=4, sinks=torch.zeros(1)) == [pytest.approx([2]), pytest.approx([math.log(5)])]


@pytest.mark.parametrize("q_len", [1, 130])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nothing_past_kv_len_reaches_the_result(attend_ramp, q_len, dtype):
    nan_inputs = {name: torch.tensor(values, dtype=dtype)[:, None] for name, values in _NAN_INPUTS.items()}
    assert attend_ramp(q_len, dtype=dtype, **nan_inputs, kv_len=torch.tensor([4]))[0] == [2.5] * q_len


_NAN_INPUTS = {"k": [0, 0, 0, 0, math.nan], "v": [1, 2, 3, 4, math.nan]}


@pytest.mark.parametrize("q_len", [1, 130])
def test_nothing_of_one_packed_sequence_reaches_another(run, q_len):
    q, k = torch.zeros(3 * q_len, 1, 8).half(), torch.zeros(9, 1, 8).half()
    v = torch.tensor([math.nan] * 2 + [1, 2, 3, 4, 5] + [math.nan] * 2).half()[:, None, None].repeat(1, 1, 8)
    offsets = {"cu_seqlens_q": torch.arange(4) * q_len, "cu_seqlens_k": torch.tensor([0, 2, 7, 9])}
    out = run("attention", **move_to_device({"q": q, "k": k, "v": v, **offsets}, run.backend.device))
    assert (out[q_len : 2 * q_len] == 3).all()


@pytest.mark.parametrize("key_count", [5, 1001])
def test_a_nan_query_gives_nan(attend_ramp, key_count):
    out, lse = attend_ramp(key_count=key_count, q=torch.tensor([[math.nan], [0]]))
    assert out == pytest.approx([math.nan, (key_count + 1) / 2], nan_ok=True)
    assert math.isnan(lse[0])


def test_shards_merge_into_the_unsharded_answer_when_one_has_no_keys(run):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, 16).to(run.backend.device) for length in (3, 40, 40))
    cuts = [slice(0, 25), slice(25, 25), slice(25, 40)]
    shards = [run("attention", q=q, k=k[:, cut], v=v[:, cut], return_lse=True) for cut in cuts]
    parts, lse = (torch.stack(results) for results in zip(*shards, strict=True))
    scores = q.double() @ k.double().mT / 4
    expected = [(scores.softmax(2) @ v.double()).float(), scores.logsumexp(2).float()]
    torch.testing.assert_close(list(run("merge", parts=parts, lse=lse)), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("q_len", [1, 130])
def test_the_epilogue_adds_from_the_accumulator_into_any_view(run, q_len):
    device = run.backend.device
    q, k = torch.zeros(q_len, 8, device=device).half(), torch.zeros(3, 8, device=device).half()
    out = {"out": torch.ones(8, q_len, device=device).T, "lse": torch.ones(q_len, device=device).double()}
    v = torch.tensor([1.0, 1, 2], device=device).half()[:, None].repeat(1, 8)
    run("attention", q=q, k=k, v=v, out=out, mode="add", return_lse=True)
    assert out["out"].flatten().tolist() == pytest.approx([1 + 4 / 3] * 8 * q_len)
    assert out["lse"].tolist() == pytest.approx([1 + math.log(3)] * q_len)


@pytest.mark.parametrize("key_count", [5, 50, 520])
@pytest.mark.parametrize("masked_value", [False, -math.inf])
def test_a_masked_nan_key_is_ignored(attend_ramp, key_count, masked_value):
    k, mask = torch.zeros(key_count, 1), torch.full((key_count,), 0.0 if masked_value else True)
    k[-1], mask[-1] = math.nan, masked_value
    assert attend_ramp(key_count=key_count, k=k, mask=mask) == [
        pytest.approx([key_count / 2]),
        pytest.approx([math.log(key_count - 1)]),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("last_key", [0, math.nan])
def test_a_mask_as_the_only_option_excludes_rows_and_nan_keys(run, dtype, added, last_key):
    q, k, v = torch.zeros(1, 2, 3, 1), torch.zeros(1, 1, 20, 1), torch.arange(1.0, 21).view(1, 1, 20, 1)
    k[0, 0, -1] = last_key
    visible = (torch.arange(20) < torch.tensor([[0], [4], [19]]))[None, None]
    mask = visible.to(dtype).log() if added else visible
    inputs = move_to_device({"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "mask": mask}, run.backend.device)
    out = run("attention", **inputs)
    assert out.dtype == dtype
    assert out.flatten().tolist() == pytest.approx([0, 2.5, 10] * 2)


@pytest.mark.parametrize("key_count", [1, 5, 50, 515])
@pytest.mark.parametrize("masked", [False, True])
def test_an_unmasked_nan_key_gives_nan(attend_ramp, key_count, masked):
    k = torch.zeros(key_count, 1)
    k[-1] = math.nan
    out, lse = attend_ramp(key_count=key_count, k=k, mask=torch.arange(key_count) == key_count - 1 if masked else None)
    assert math.isnan(out[0])
    assert math.isnan(lse[0])


@pytest.mark.parametrize("key_count", [5, 50])
def test_scores_that_are_all_minus_infinity_are_no_keys(attend_ramp, key_count):
    assert attend_ramp(key_count=key_count, q=torch.ones(1, 1), k=torch.full((key_count, 1), -math.inf))[1] == [
        -math.inf
    ]
