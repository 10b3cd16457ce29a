"""Very large inputs, unvalidated index tensors, and memory use."""

import subprocess
import sys

import pytest
import torch

from tests.kernels.attention.random_cases import AttentionCase
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.planning.call import CallSignature, plan_call
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

ATTENTION = OPERATIONS["attention"]


@pytest.mark.parametrize("q_len", [1, 130])
def test_rows_more_than_two_billion_elements_apart(run, q_len):
    """Only the memory pages that hold the two sequences are touched."""
    torch.manual_seed(0)
    memory = torch.empty((1 << 31) + (1 << 16), dtype=torch.float16, device=run.backend.device)
    q, k, v = (
        memory.as_strided((2, 1, length, 64), ((1 << 31) + 64, 0, 64, 1), start << 14).normal_()
        for start, length in enumerate((q_len, 150, 150))
    )
    out, lse = run("attention", q=q, k=k, v=v, return_lse=True)
    AttentionCase([q[1]], [k[1]], [v[1]]).check_outputs(out[1], lse[1], run.backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 4096), (4096, 64)])
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_the_last_rows_of_over_two_billion_elements(run_on_gpu, q_len, kv_len, scale):
    """A negative scale selects the portable kernel for prefill."""
    q, k = (torch.randn(1025, 4, length, 128, dtype=torch.bfloat16, device="cuda") for length in (q_len, kv_len))
    assert max(q.numel(), k.numel()) > 1 << 31
    out, lse = run_on_gpu("attention", q=q, k=k, v=k, scale=scale, return_lse=True)
    AttentionCase([q[-1]], [k[-1]], [k[-1]], {"scale": scale}).check_outputs(out[-1], lse[-1], "cuda")
    del q, k, out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("offsets", [[9, 200, 100, 3], [0, -5, 1 << 40, 300], [1 << 31, 1 << 31, -1, -1]])
def test_unchecked_index_values_are_clamped_and_every_row_is_written(run, offsets):
    device = run.backend.device
    q, out = torch.zeros(300, 1, 8, device=device).half(), torch.full((300, 1, 8), torch.nan, device=device).half()
    guarded = torch.full((500, 1, 8), torch.nan, device=device).half()
    k = guarded[100:400].fill_(1)
    invalid_indices = torch.tensor(offsets, device=device)
    inputs = {
        "q": q,
        "k": k,
        "v": k,
        "cu_seqlens_q": invalid_indices,
        "cu_seqlens_k": invalid_indices,
        "kv_len": invalid_indices[1:],
        "q_offset": invalid_indices[:3],
    }
    arrays = {name: StridedView.from_tensor(tensor) for name, tensor in inputs.items()}
    run.backend.run(ATTENTION, arrays, ATTENTION.options(causal=True), {"out": StridedView.from_tensor(out)})
    assert set(out.flatten().tolist()) <= {0, 1}


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("q_len", [1, 300, 1 << 17])
@pytest.mark.parametrize("mask", [None, "keys", "queries"])
def test_scratch_memory_at_128k_keys_is_a_small_part_of_the_inputs(arch, q_len, mask):
    q, k = (Layout.dense(DType.BFLOAT16, (1, 8, length, 128)) for length in (q_len, 1 << 17))
    masks = {"keys": (1 << 17,), "queries": (q_len, 1)}
    inputs = {"q": q, "k": k, "v": k} | ({"mask": Layout.dense(DType.BOOL, masks[mask])} if mask else {})
    options = ATTENTION.options(causal=True, align="end")
    plan = plan_call(
        CallSignature("attention", tuple(inputs.items()), options, (("out", Destination(q)),)), Target.from_arch(arch)
    )
    assert plan.scratch_bytes < k.nbytes / 2


_PEAK_ON_CPU = """
import resource, torch, tilewire_kernels
q, k = torch.randn(1024, 8), torch.randn(1 << 17, 8)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for options in ({}, {"softcap": 5.0, "causal": True, "align": "end"}):
    tilewire_kernels.attention(q, k, k, **options)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10)
"""


def test_the_cpu_never_holds_all_scores_at_128k_keys():
    all_scores = 1024 * (1 << 17) * 4
    assert int(subprocess.check_output([sys.executable, "-c", _PEAK_ON_CPU])) < all_scores / 3
