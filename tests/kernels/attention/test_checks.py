"""An invalid call raises an error that names the field, its value and a remedy. Valid shorthands are accepted."""

import pytest
import torch

from tilewire_kernels import SpecError, attention

Z = torch.zeros
PACKED = {"q": Z(5, 4, 8), "k": Z(5, 2, 8), "v": Z(5, 2, 8), "cu_seqlens_q": [0, 2, 5], "cu_seqlens_k": [0, 2, 5]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Z(2, 4, 3, 8).double()}, "q: got float64; use float16, bfloat16, float32"),
        ({"k": Z(2, 2, 5, 8).half()}, "k: got float16; use float32, float8_e4m3fn"),
        ({"q": Z(8)}, r"q: got shape \[8\]; give \[batch, heads"),
        ({"q": Z(3, 4, 3, 8)}, "k: got a batch of 2; the queries are a batch of 3"),
        ({"q": Z(2, 3, 3, 8)}, "k: .* 2 heads of 5 keys; the heads must divide q's 3"),
        ({"k": Z(2, 2, 5, 7)}, "k: got head_dim 7; .* 8"),
        ({"v": Z(2, 2, 4, 8)}, "v: .* only its head_dim may differ"),
        ({"v": Z(2, 2, 5, 577)}, "v: got head_dim 577; .* 1 to 576"),
        ({"mask": Z(3, 5, dtype=torch.int64)}, "mask: got int64; use bool"),
        ({"mask": Z(2, 5)}, r"mask: .* here \[2, 4, 3, 5\]"),
        ({"sinks": Z(2)}, r"sinks: got shape \[2\]; give \[4\]"),
        ({"kv_len": [5, 6]}, "kv_len: got 6 for sequence 1; it must be from 0 to 5"),
        ({"kv_len": Z(2)}, "kv_len: got float32; use an integer"),
        ({"window_left": -1}, "window_left: got -1; .* omit it"),
        ({"softcap": -2}, "softcap: got -2"),
        ({"scale": float("nan")}, "scale: got nan"),
        ({"window_left": 2}, "align: is required, .* 3 queries and 5 keys"),
        ({"alibi_slopes": Z(4)}, "align: is required"),
        ({"q": Z(2, 4, 5, 8), "causal": True, "kv_len": [5, 5]}, "align: is required, .* kv_len"),
        ({"align": "end", "q_offset": [0, 0]}, "align: got end as well as q_offset"),
        ({**PACKED, "cu_seqlens_k": None}, "cu_seqlens_k: is required"),
        ({**PACKED, "cu_seqlens_q": [0, 2, 4]}, "cu_seqlens_q: runs from 0 to 4; .* total, 5"),
        ({**PACKED, "cu_seqlens_k": [0, 6, 5]}, "cu_seqlens_k: got 5 after 6"),
        ({**PACKED, "cu_seqlens_k": [0, 5]}, "cu_seqlens_k: got a batch of 1"),
        ({**PACKED, "cu_seqlens_k": [0, 3, 5], "causal": True}, "align: is required, .* unequal"),
        ({**PACKED, "kv_len": [3, 3]}, "kv_len: got 3 for sequence 0; it must be from 0 to 2"),
        ({**PACKED, "mask": Z(5, 5)}, "mask: is not supported with packed sequences"),
    ],
)
def test_invalid_calls_raise_spec_error(change, message):
    with pytest.raises(SpecError, match=message):
        attention(**{"q": Z(2, 4, 3, 8), "k": Z(2, 2, 5, 8), "v": Z(2, 2, 5, 8), **change})


@pytest.mark.parametrize("layout", ["bhsd", " BSHD "])
@pytest.mark.parametrize("rank", [2, 3])
def test_leading_dimensions_are_optional(run, layout, rank):
    torch.manual_seed(0)
    head_count = 1 if rank == 2 else 2
    q, k, v = (torch.randn(head_count, length, head_dim) for length, head_dim in ((3, 8), (5, 8), (5, 4)))
    scores = q.double() @ k.double().mT / 8**0.5

    def convert_layout(tensor):
        return tensor[0] if rank == 2 else tensor if layout == "bhsd" else tensor.transpose(0, 1)

    inputs = {
        name: convert_layout(tensor).to(run.backend.device) for name, tensor in zip("qkv", (q, k, v), strict=True)
    }
    results = run("attention", **inputs, layout=layout, return_lse=True)
    expected = [convert_layout(scores.softmax(2) @ v.double()), convert_layout(scores.logsumexp(2))]
    torch.testing.assert_close([result.double().cpu() for result in results], expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (1, 0, 3, 8), (1, 2, 0, 8)])
def test_no_queries_give_an_empty_result(run, shape):
    q, k = Z(shape, device=run.backend.device), Z(shape[0], 2, 5, 8, device=run.backend.device)
    assert run("attention", q=q, k=k, v=k).shape == shape
