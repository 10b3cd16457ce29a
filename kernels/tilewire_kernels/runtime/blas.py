"""Runs dense matmuls in cuBLAS or hipBLASLt, through torch. No other GPU call uses a vendor library."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from threading import Lock

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire_kernels.ops.matmul.spec import MAX_DIM_SIZE, MIN_TILE_ROWS
from tilewire_kernels.planning.call import CallSignature
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import get_vector_length
from tilewire_kernels.runtime.arrays import DTYPES
from tilewire_kernels.runtime.backend import CompiledCall
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType
from tilewire_kernels.specs.layout import Layout

_REDUCED_PRECISION_FLAGS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}
"""torch's flags, enabled by default, that let BLAS accumulate partial sums in 16 bits."""
_FLAGS_LOCK = Lock()
"""The flags are global, so one thread could re-enable them during another thread's matmul."""


@dataclass(frozen=True)
class BlasCall:
    run: Callable[..., Tensor]
    """Takes the inputs in the call's order, then optionally the output. It never synchronizes with the host."""


def find_blas_call(call: CallSignature, target: Target) -> BlasCall | None:
    inputs = dict(call.inputs)
    if call.operation != "matmul" or "b_scales" in inputs or call.overwritten:
        return None
    ((_, out),), a, b, bias = call.outputs, inputs["a"], inputs["b"], inputs.get("bias")
    is_uniform = all(x.dtype == out.layout.dtype and min(x.strides, default=0) >= 0 for x in inputs.values())
    if not (is_uniform and out.layout.is_dense and not out.add and _supports_bias(a, b, bias)):
        return None
    config, (k, n) = target.get_config("matmul.library"), b.shape[-2:]
    if not a.numel or not b.numel or (k <= config["small_k"] and out.layout.numel <= config["small_output_elements"]):
        return None
    # BLAS takes int32 row and batch counts, and its batched kernels do not split a long K.
    if prod(out.layout.shape[:-1]) > MAX_DIM_SIZE or k > target.get_config("matmul.split_k")["max_unsplit_k"]:
        return None
    multiply: Callable[..., Tensor] = _multiply
    if a.dtype in HALF_DTYPES and not (_is_aligned(a) and _is_aligned(b) and out.layout.rows_aligned):
        is_even = not any(stride % 2 for x in (a, b, out.layout) for stride in x.strides if stride != 1)
        is_large = min(a.shape[-2], k, n) >= config["min_padded_even_dim" if is_even else "min_padded_dim"]
        is_large &= k * out.layout.numel >= config["min_padded_multiply_adds"]
        multiply = _multiply_padded if is_large and (not bias or bias.shape == (n,)) else _multiply_unfused
    names = (*inputs, "out")
    return BlasCall(
        lambda *tensors: _run_with_float32_accumulation(multiply, **dict(zip(names, tensors, strict=False)))
    )


def find_int4_call(
    call: CallSignature, target: Target, compile_call: Callable[[CallSignature], CompiledCall]
) -> BlasCall | None:
    """Return an int4 matmul for many rows, which dequantizes the weights to memory and then calls BLAS."""
    inputs, names = dict(call.inputs), [*(name for name, _ in call.inputs), "out"]
    if call.operation != "matmul" or "b_scales" not in inputs or "product" in inputs:
        return None
    a, packed, out = inputs["a"], (("b", inputs["b"]), ("b_scales", inputs.pop("b_scales"))), call.outputs[0][1].layout
    inputs["b"] = Layout.dense(a.dtype, (a.shape[-1], inputs["b"].shape[-1]))
    has_positive_strides = all(min(layout.strides) >= 0 for _, layout in packed)
    # The fallback needs an aligned output, so `out.offset` must be 0.
    if a.shape[-2] <= target.get_config("matmul.int4")["max_rows"] or not has_positive_strides or out.offset:
        return None
    if not (dense := find_blas_call(call._replace(inputs=tuple(inputs.items())), target)):
        return None
    dequantize = compile_call(
        CallSignature("matmul.dequantize", packed, call.options, (("out", Destination(inputs["b"])),))
    )
    # A compiled call allocates its outputs, so the fallback takes the product as an input, and gets a dummy output.
    dummy_outputs = (("out", Destination(Layout.dense(a.dtype, ()))),)
    fallback_call = call._replace(inputs=(*call.inputs, ("product", out)), outputs=dummy_outputs)
    fallback = compile_call(fallback_call) if a.dtype == DType.FLOAT16 else lambda tensors: ()

    def run(*tensors: Tensor) -> Tensor:
        arguments = dict(zip(names, tensors, strict=False))
        [arguments["b"]] = dequantize([arguments["b"], arguments.pop("b_scales")])
        product = dense.run(*arguments.values())
        fallback([*tensors[: len(call.inputs)], product])
        return product

    return BlasCall(run)


def _is_aligned(x: Layout) -> bool:
    return x.rows_aligned or x.permute((*range(x.rank - 2), x.rank - 1, x.rank - 2)).rows_aligned


def _supports_bias(a: Layout, b: Layout, bias: Layout | None) -> bool:
    """BLAS adds a bias before rounding only in a product of two 2-D matrices."""
    return bias is None or (b.rank == 2 and (a.rank == 2 or (a.is_dense and bias.rank <= 1)))


def _run_with_float32_accumulation(
    multiply: Callable[..., Tensor], a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Call `multiply` without autocast, and with only the result rounded to 16 bits."""
    tensors = a, b, bias, out
    if torch.is_autocast_enabled("cuda"):  # Entering the context costs as much as a small matmul.
        with torch.autocast("cuda", enabled=False):
            return _run_with_float32_accumulation(multiply, *tensors)
    flags, flag = torch.backends.cuda.matmul, _REDUCED_PRECISION_FLAGS.get(a.dtype, "")
    with _FLAGS_LOCK:
        if was_enabled := flag and getattr(flags, flag):
            setattr(flags, flag, False)
        try:
            return multiply(*tensors)
        finally:
            if was_enabled:
                setattr(flags, flag, True)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if bias is None:  # With a contiguous `a`, torch merges the batch into M instead of rereading `b` for each matrix.
        return torch.matmul(a.contiguous() if a.dim() > b.dim() == 2 and a.shape[-2] < MIN_TILE_ROWS else a, b, out=out)
    rows = torch.addmm(bias, a.flatten(0, -2), b, out=None if out is None else out.flatten(0, -2))
    return rows if a.dim() == 2 else rows.view(*a.shape[:-1], b.shape[1])


def _multiply_unfused(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Avoid cuBLASLt's fused bias, whose unaligned kernels with float32 accumulation are up to 25 times slower.

    Given a 2-D bias, torch initializes the output with a copy of it and calls plain cuBLAS.
    """
    rows = a.shape[:-1].numel()
    return _multiply(a, b, bias if bias is None or rows == 1 else bias.expand(rows, b.shape[1]), out)


def _multiply_padded(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """Pad K and N to multiples of 16 bytes. Unaligned BLAS kernels are about six times slower than aligned ones."""
    k_padding, n_padding = (-size % get_vector_length(DTYPES[a.dtype]) for size in b.shape[-2:])
    padded_a = pad(a, (0, k_padding)) if k_padding else a
    padded_b = pad(b, (0, n_padding, 0, k_padding)) if b.stride(-1) == 1 else pad(b.mT, (0, k_padding, 0, n_padding)).mT
    result = _multiply(padded_a, padded_b, None if bias is None else pad(bias, (0, n_padding)), None)[
        ..., : b.shape[-1]
    ]
    return result.contiguous() if out is None else out.copy_(result)
