import math

import pytest
import torch

from tests.kernels.conftest import get_dispatcher
from tests.kernels.test_norm import make_tensors
from tilewire_kernels import SpecError


def _sample_tokens(run, logits, **parameters):
    tensors = {name: torch.as_tensor(value, device=run.backend.device) for name, value in parameters.items()}
    return run("sample", logits=torch.as_tensor(logits, device=run.backend.device), **tensors)


def _compute_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    values, order = logits.cpu().double().sort(descending=True, stable=True)
    probabilities = (values[: top_k or None] / temperature).softmax(0)
    probabilities *= probabilities.cumsum(0) - probabilities < top_p
    return torch.zeros_like(values).scatter_(0, order[: len(probabilities)], probabilities / probabilities.sum())


def _generate_uniform(seed):
    state = (seed + 0x9E3779B97F4A7C15) % 2**64
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        state = (state ^ state >> shift) * multiplier % 2**64
    return state / 2**64


def _compute_reference(logits, seed, temperature, top_k, top_p):
    """The tokens are in index order, except that after a filter the smallest kept logits come last."""
    probabilities = _compute_probabilities(logits, temperature, top_k, top_p)
    is_last = (probabilities == probabilities[probabilities > 0].min()) & (0 < top_k < len(logits) or top_p < 1)
    order = is_last.argsort(stable=True)
    return int(order[(probabilities[order].cumsum(0) <= _generate_uniform(seed)).sum()])


@pytest.mark.parametrize(
    "parameters",
    [{}, {"temperature": 2.5}, {"top_k": 4}, {"top_p": 0.8}, {"temperature": 0.7, "top_k": 7, "top_p": 0.9}],
)
def test_consecutive_seeds_pass_a_chi_squared_test(run_natively, parameters):
    logits, draw_count = torch.tensor([0.5, 2, -1, 1, -math.inf, 1, 0, 1, 2.5, 0, -2], dtype=torch.bfloat16), 40_000
    tokens = _sample_tokens(run_natively, logits.expand(draw_count, -1), seed=torch.arange(draw_count), **parameters)
    counts, expected = tokens.cpu().bincount(minlength=len(logits)), _compute_probabilities(logits, **parameters)
    is_kept, expected = expected > 0, expected * draw_count
    assert not counts[~is_kept].any()
    statistic = ((counts - expected) ** 2 / expected)[is_kept].sum()
    assert torch.special.gammaincc((is_kept.sum() - 1) / 2, statistic / 2) > 1e-3


@pytest.mark.parametrize(
    ("dtype", "row_length"), [(torch.float16, 4200), (torch.float16, 37), (torch.float32, 40), (torch.float64, 9)]
)
def test_per_row_parameters_agree_with_float64(run, dtype, row_length):
    parameters = {
        "seed": [0, -1, 2**63 - 1, 7, 8],
        "temperature": [1, 3, 0.5, 2, 9],
        "top_k": [0, 2**40, 5, 0, 6],
        "top_p": [1, 1, 1, 0.7, 0.6],
    }
    logits = make_tensors(run, dtype, (5, row_length))[0] - 2
    logits[4] = logits[4].round()
    expected = list(map(_compute_reference, logits, *parameters.values()))
    assert _sample_tokens(run, logits, **parameters).tolist() == expected


def test_top_k_in_every_row_beside_greedy_and_masked_rows(run_natively):
    logits = make_tensors(run_natively, torch.bfloat16, (40, 9000))[0].round(decimals=1)
    logits[1], logits[2, 3:] = -math.inf, -math.inf
    parameters = {"seed": range(40), "temperature": [0] + [2] * 39, "top_k": range(5, 45), "top_p": [1, 0.77] * 20}
    expected = list(map(_compute_reference, logits[2:], *(values[2:] for values in parameters.values())))
    assert _sample_tokens(run_natively, logits, **parameters).tolist() == [logits[0].argmax(), 0, *expected]
    assert _sample_tokens(run_natively, logits[3:], top_k=[8] * 37, top_p=0.77, seed=3, temperature=2)[0] == expected[1]


def test_a_token_does_not_depend_on_the_batch(run):
    (logits,) = make_tensors(run, torch.float32, (4, 300))
    tokens = _sample_tokens(run, logits, seed=[5, 6, 7, 8], temperature=[1, 0, 2, 1], top_k=[0, 0, 0, 3])
    assert _sample_tokens(run, logits[2:3], seed=7, temperature=2) == tokens[2]
    assert _sample_tokens(run, logits[[0, 0]], seed=5).tolist() == [tokens[0]] * 2


@pytest.mark.parametrize(
    "parameters",
    [{}, {"temperature": 0, "seed": 1}, {"temperature": -1.0}, {"top_k": 1, "seed": 1}, {"top_p": 0, "seed": 1}],
)
def test_greedy_settings_select_the_first_maximum(run, parameters):
    logits = make_tensors(run, torch.float16, (1, 4200))[0]
    logits[0, [4000, 4097, 4199]] = 5
    assert _sample_tokens(run, logits, **parameters).tolist() == [4000]


def test_an_omitted_seed_is_zero(run):
    logits = torch.zeros(1, 1000)
    assert _sample_tokens(run, logits, temperature=1).tolist() == [int(1000 * _generate_uniform(0))]


@pytest.mark.parametrize("parameters", [{"temperature": 0}, {"temperature": 1e-44}, {"temperature": math.inf}])
def test_non_finite_logits(run, parameters):
    inf, nan = math.inf, math.nan
    logits = [[-inf, -inf, -inf], [nan, nan, nan], [nan, -3e38, -inf], [3e38, -inf, inf]]
    assert _sample_tokens(run, logits, **parameters).tolist() == [0, 0, 1, 2]


def test_filters_keep_no_token_of_zero_probability(run):
    logits = torch.tensor([[-math.inf, 1, -math.inf, -math.inf], [0, math.inf, 9, math.inf]]).half()
    assert _sample_tokens(run, logits, top_k=3, top_p=[1, 0.99], seed=0).tolist() == [1, 3]


def test_a_difference_of_logits_may_exceed_float32(run):
    logits, seeds = torch.tensor([3e38, -3e38]), range(60)
    seed = max(seeds, key=_generate_uniform)
    assert _compute_reference(logits, seed, 3e38, 0, 1) == 1
    assert _sample_tokens(run, logits[None], temperature=3e38, seed=seed).tolist() == [1]


def test_views_and_the_epilogue(run):
    logits = make_tensors(run, torch.float32, (9, 3))[0].T
    seeds = torch.arange(6, device=run.backend.device)[::2]
    expected = [_compute_reference(row, seed, 1, 0, 1) for row, seed in zip(logits, seeds.tolist(), strict=True)]
    out = torch.ones(3, 2, dtype=torch.int64, device=run.backend.device)
    run("sample", logits=logits, seed=seeds, out=out[:, 0])
    run("sample", logits=logits, seed=seeds.int(), out=out[:, 1], mode="add")
    assert out.tolist() == [[token, token + 1] for token in expected]
    assert run("sample", logits=logits, out_dtype="int32").dtype == torch.int32
    assert run("sample", logits=logits[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.zeros(3)}, r"logits: got shape \[3\]; give \[B, V\]"),
        ({"logits": torch.zeros(3, 0)}, r"logits: got shape \[3, 0\]"),
        ({"top_p": torch.zeros(3)}, r"top_p: got shape \[3\]; give one number, or one per row: \[2\]"),
        ({"top_k": -1}, "top_k: got -1"),
        ({"seed": 0.5}, "seed: got float32"),
    ],
)
def test_invalid_calls_raise_spec_error(arguments, message):
    with pytest.raises(SpecError, match=message):
        get_dispatcher("cpu")("sample", **{"logits": torch.zeros(2, 3)} | arguments)
