import pytest
import torch

from tilewire_kernels import SpecError, concat


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_matches_torch_cat(run, dim):
    a = torch.arange(3.0 * 4 * 8, device=run.backend.device).view(3, 4, 8)
    for b in -a.narrow(dim, 1, 2), a.narrow(dim, 0, 0), a[0, 0].expand_as(a).half(), a.int():
        for parts in (a, b), (b, a.half()):
            torch.testing.assert_close(run("concat", a=parts[0], b=parts[1], dim=dim), torch.cat(parts, dim))


def test_the_epilogue(run):
    a, b = torch.tensor([2049, 70000], device=run.backend.device), torch.tensor([0.5], device=run.backend.device).half()
    assert run("concat", a=a, b=b, out_dtype="float32").tolist() == [2049, 70000, 0.5]
    out = torch.ones(6, device=a.device)
    run("concat", a=a, b=b, out=out[::2], mode="add")
    assert out.tolist() == [2050, 1, 70001, 1, 1.5, 1]
    assert run("concat", a=out[4:], b=out[:4], out=out).tolist() == [1.5, 1, 2050, 1, 70001, 1]


@pytest.mark.parametrize(
    ("shape", "dim", "message"),
    [((2, 4), 0, r"b: got shape \[2, 4\]; it must equal a's \[2, 3\]"), ((2,), 1, "b: got"), ((2, 3), 2, "dim: got")],
)
def test_invalid_calls_raise_spec_error(shape, dim, message):
    with pytest.raises(SpecError, match=message):
        concat(torch.zeros(2, 3), torch.zeros(shape), dim)
