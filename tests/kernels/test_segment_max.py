import numpy as np
import pytest
import torch

from tests.kernels.arrays import to_numpy
from tilewire_kernels.ops.matmul import segment_max
from tilewire_kernels.runtime.arrays import StridedView


def run_segment_max(run, a, b, offsets, dtype):
    device = run.backend.device
    inputs = {"a": a, "b": b, "segments": offsets}
    out = torch.full((len(offsets) - 1, b.shape[1]), 7, dtype=dtype, device=device)
    views = {name: StridedView.from_tensor(tensor.to(device)) for name, tensor in inputs.items()}
    run.backend.run(
        segment_max.OPERATION, views, segment_max.OPERATION.options(), {"out": StridedView.from_tensor(out)}
    )
    return to_numpy(out).astype(np.float64)


@pytest.mark.parametrize(
    ("k", "n", "column_major", "offset_dtype", "dtype", "roundoff"),
    [(128, 32, False, torch.int64, torch.float16, 2**-11), (24, 35, True, torch.int32, torch.float32, 0)],
)
def test_segment_max_matches_the_unfused_reference(run, k, n, column_major, offset_dtype, dtype, roundoff):
    torch.manual_seed(0)
    # Every product is negative, so a padding row or a row outside the segments would become the maximum.
    a, b = torch.rand(210, k).half(), -torch.rand(k, n).half()
    a[[0, 1, -1]], a[70, 3] = -1, torch.nan
    boundaries = [2, 3, 3, 67, 72, 202, 209]
    out = run_segment_max(
        run, a, b.T.contiguous().T if column_major else b, torch.tensor(boundaries, dtype=offset_dtype), dtype
    )
    products = (a.double() @ b.double()).numpy()
    expected = [rows.max(0, initial=-np.inf) for rows in np.split(products, boundaries)[1:-1]]
    np.testing.assert_allclose(out, expected, rtol=roundoff + 1e-5)


def test_unvalidated_offsets_are_clamped(run):
    a, b = torch.arange(24.0).view(3, 8).half(), torch.ones(8, 8).half()
    out = run_segment_max(run, a, b, torch.tensor([-(2**40), 1, 2**40]), torch.float32)
    assert out[:, 0].tolist() == [28, 156]
