"""The behavior that all in-process operations share."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import tilewire_kernels
from tilewire_kernels import SpecError
from tilewire_kernels.specs.dtypes import DType


def test_specs_and_plans_import_neither_torch_nor_triton():
    program = """
import sys
from tilewire_kernels.pack.variant_registry import list_variants
from tilewire_kernels.planning.target import Target
assert list_variants(Target.from_arch("sm_90"))
print(*{"torch", "triton"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


@pytest.mark.parametrize("alias", ["float16", "FP16", " half ", "F16", "torch.float16", torch.float16, np.float16])
def test_dtype_aliases(alias):
    assert DType.parse(alias) is DType.FLOAT16


@pytest.mark.parametrize("permute", [[1, 0], (1, 0), "1,0", " [1, 0] ", [-1, -2], np.array([1, 0]), range(1, -1, -1)])
def test_a_list_option_accepts_any_sequence_type(permute):
    assert tilewire_kernels.copy(torch.tensor([[1, 2]]), permute=permute).tolist() == [[1], [2]]


def test_one_numpy_integer_is_a_list_of_one():
    assert tilewire_kernels.reduce(torch.tensor([[1, 2]]), dims=np.int64(1)).tolist() == [3]


def test_a_cached_call_uses_the_current_data_layout_and_alignment(run):
    base = torch.arange(200, dtype=torch.float32, device=run.backend.device)
    for x in base[:64].view(8, 8), base[64:128].view(8, 8), base[1:65].view(8, 8), base[:64].view(8, 8).T:
        assert run("copy", x=x).tolist() == x.tolist()


def test_a_copy_owns_its_memory(run):
    x = torch.ones(4, device=run.backend.device, requires_grad=True)
    assert run("copy", x=x).data_ptr() != x.data_ptr()


ARGUMENT_BUILDERS = {
    "attention": lambda x: {"q": x, "k": x.detach(), "v": x.detach(), "return_lse": True},
    "merge": lambda x: {"parts": x.detach(), "lse": x[..., 0]},
    "reduce": lambda x: {"x": x, "op": ["sum", "argmax", "max"], "dims": -1},
    "copy": lambda x: {"x": x},
    "matmul": lambda x: {"a": x.detach(), "b": x.detach()[0, 0], "bias": x[0, 0, 0]},
}


def list_outputs(result):
    return list(result) if isinstance(result, tuple) else [result]


def test_a_lazily_negated_input_is_read_with_its_sign(run):
    z = torch.tensor([[1 + 2j, 3 - 4j], [5 + 6j, 7 + 8j]], device=run.backend.device)
    # The two views have the same layout and address, so the first caches a call that the second must not use.
    for x, sign in [(z.imag, 1), (z.conj().imag, -1)] * 2:
        assert x.is_neg() == (sign < 0)
        assert run("copy", x=x).tolist() == [[2 * sign, -4 * sign], [6 * sign, 8 * sign]]
        assert run("reduce", x=x, op="max", dims=1).tolist() == ([2, 8] if sign > 0 else [4, -6])
        assert run("matmul", a=z.real, b=x).tolist() == [[20 * sign, 20 * sign], [52 * sign, 36 * sign]]


def test_a_lazily_negated_out_is_rejected(run):
    z, x = torch.zeros(2, dtype=torch.complex64, device=run.backend.device), torch.ones(2, device=run.backend.device)
    run("copy", x=x, out=z.imag)
    with pytest.raises(SpecError, match="out: got a lazily negated view"):
        run("copy", x=x, out=z.conj().imag)
    assert z.tolist() == [1j, 1j]


@pytest.mark.parametrize("operation", ARGUMENT_BUILDERS)
def test_backward_raises_for_every_output(run, operation):
    x = torch.rand(2, 1, 16, 16, device=run.backend.device)
    expected = list_outputs(run(operation, **ARGUMENT_BUILDERS[operation](x)))
    outputs = list_outputs(run(operation, **ARGUMENT_BUILDERS[operation](x.requires_grad_())))
    torch.testing.assert_close(outputs, expected)
    for output in filter(torch.is_floating_point, outputs):
        with pytest.raises(RuntimeError, match=f"tilewire_kernels.{operation} has no derivative"):
            torch.autograd.grad(x.sum() + output.sum(), x)
    for context in torch.no_grad, torch.inference_mode:
        with context():
            outputs = list_outputs(run(operation, **ARGUMENT_BUILDERS[operation](x)))
        assert not any(output.requires_grad for output in outputs)


@pytest.mark.parametrize("operation", ARGUMENT_BUILDERS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_differentiation_raises(run, operation):
    x = torch.rand(2, 1, 16, 16, device=run.backend.device)
    with forward_ad.dual_level():
        run(operation, **ARGUMENT_BUILDERS[operation](x))
        with pytest.raises(RuntimeError, match="has no derivative"):
            run(operation, **ARGUMENT_BUILDERS[operation](forward_ad.make_dual(x, x.clone())))
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda x: run(operation, **ARGUMENT_BUILDERS[operation](x)), (x,), (x,))


@pytest.mark.parametrize("mode", ["set", "add"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:], lambda x: x.chunk(1)[0]], ids=["all", "slice", "chunk"])
@pytest.mark.parametrize("requiring_grad", ["x", "leaf out", "computed out"])
def test_backward_raises_through_out(run, requiring_grad, view, mode):
    x = torch.ones(4, device=run.backend.device, requires_grad=requiring_grad == "x")
    buffer = torch.zeros(4, device=x.device, requires_grad=requiring_grad != "x")
    buffer = buffer + 0 if requiring_grad == "computed out" else buffer
    out = view(buffer)
    assert run("copy", x=x, out=out, mode=mode) is out
    assert buffer.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="copy has no derivative"):
        buffer.sum().backward()


def test_backward_raises_if_out_overwrote_a_saved_tensor(run):
    weight, saved = torch.ones(4, device=run.backend.device, requires_grad=True), torch.ones(4).to(run.backend.device)
    loss = (weight * saved).sum()
    run("copy", x=saved * 2, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_written_under_no_grad_stays_trainable(run):
    weight = torch.nn.Parameter(torch.zeros(2, device=run.backend.device))
    with torch.no_grad():
        run("copy", x=torch.ones_like(weight), out=weight)
    weight.square().sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_cached_call_with_out_detects_a_new_overlap(run):
    x, out = (torch.arange(9.0, device=run.backend.device).view(3, 3) for _ in range(2))
    for source in x, out:
        expected = (out.double() + source.double().T).tolist()
        assert run("copy", out={"out": out}, x=source.T, mode="add") is out
        assert out.tolist() == expected


@pytest.mark.parametrize("container", [list, torch.tensor, np.array])
def test_a_cached_call_validates_and_uses_the_current_indices(run, container):
    x = torch.arange(5.0, device=run.backend.device)
    assert run("reduce", segments=container([0, 2, 5]), x=x).tolist() == [1, 9]
    assert run("reduce", segments=container([1, 4, 5]), x=x).tolist() == [6, 4]
    with pytest.raises(SpecError, match="segments: got 6 at position 2"):
        run("reduce", segments=container([0, 2, 6]), x=x)


@pytest.mark.parametrize("segments", ["0,2", [[0], [1, 2]], [0, 1 << 70], [0, None]], ids=str)
def test_errors_name_invalid_indices(segments):
    with pytest.raises(SpecError, match=r"segments: got .*; give a tensor or a list"):
        tilewire_kernels.reduce(torch.zeros(2), segments=segments)


@pytest.fixture(params=["autocast", "default dtype"])
def bfloat16_torch_settings(request):
    if request.param == "default dtype":
        torch.set_default_dtype(torch.bfloat16)
    with torch.autocast("cpu", enabled=request.param == "autocast"):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("bfloat16_torch_settings")
def test_global_torch_settings_do_not_reduce_accuracy():
    x = torch.randn(3, 20, 20, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    exact = x.double()
    for result, expected in (
        (tilewire_kernels.matmul(x, x), exact @ exact),
        (tilewire_kernels.attention(x, x, x, scale=1, softcap=1), (exact @ exact.mT).tanh().softmax(2) @ exact),
        (tilewire_kernels.merge(x, x[..., 0]).out, (exact[..., :1].softmax(0) * exact).sum(0)),
    ):
        torch.testing.assert_close(result, expected.float())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [1.0]}, "x: got list; give a torch tensor"),
        ({"x": torch.zeros(2, dtype=torch.complex64)}, "x: got torch.complex64; the dtypes are float64"),
        ({"x": torch.zeros([1] * 9)}, "x: got rank 9"),
        ({"dims": [0]}, "dims: copy has no such option; it takes x, out_dtype, mode, permute"),
        ({"out_dtype": "float7"}, "out_dtype: got 'float7'; the dtypes are"),
        ({"permute": [0, "a"]}, "permute.1: got 'a'; input should be a valid integer"),
        ({"permute": torch.tensor([1, 0])}, "permute: got a tensor"),
        ({"mode": "add"}, "mode: got add with nothing to add to"),
        ({"out": torch.zeros(3, 2)}, r"out: got shape \[3, 2\]; the result has shape \[2, 3\]"),
        ({"out": torch.zeros(3).expand(2, 3)}, "overlaps itself"),
        ({"out": torch.zeros(2, 3), "out_dtype": "int8"}, "out_dtype: got int8, but out is float32"),
        ({"out": {"lse": torch.zeros(2, 3)}}, "this call gives out"),
        ({"out": torch.zeros(2, 3, device="meta")}, "out: is on meta; move it to cpu"),
    ],
)
def test_errors_name_the_invalid_argument(arguments, message):
    with pytest.raises(SpecError, match=message):
        tilewire_kernels.copy(**{"x": torch.zeros(2, 3)} | arguments)


def test_outputs_may_interleave_but_not_overlap():
    x, buffer = torch.tensor([[1.0, 5.0], [4.0, 2.0]]), torch.zeros(4)
    tilewire_kernels.reduce(x, ["min", "max"], 1, out={"min": buffer[::2], "max": buffer[1::2]})
    assert buffer.tolist() == [1, 5, 2, 4]
    for out in {"min": buffer[:2], "max": buffer[1:3]}, {"min": buffer[1:3], "argmax": buffer.view(torch.int64)}:
        with pytest.raises(SpecError, match="overlapping memory"):
            tilewire_kernels.reduce(x, list(out), 1, out=out)
    assert buffer.tolist() == [1, 5, 2, 4]


@pytest.mark.gpu
def test_a_call_runs_on_the_current_stream_and_can_be_captured_in_a_graph():
    x = torch.zeros(128, 96, device="cuda")
    tilewire_kernels.copy(x.T)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tilewire_kernels.copy(x.T)
    x.normal_()
    graph.replay()
    assert torch.equal(result, x.T)


def test_the_functions_of_norm_softmax_and_sample():
    x = torch.tensor([[3.0, 4.0], [12.0, 5.0]])
    torch.testing.assert_close(tilewire_kernels.norm(x, "l2"), x / torch.tensor([[5], [13]]))
    torch.testing.assert_close(tilewire_kernels.softmax(x, 0, log=True), x.log_softmax(0))
    assert tilewire_kernels.sample(x, temperature=[0, 2], top_k=1, top_p=0.5, seed=7).tolist() == [1, 0]
