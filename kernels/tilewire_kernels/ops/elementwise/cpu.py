"""Elementwise on the CPU."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from tilewire_kernels.ops.elementwise.spec import ElementwiseOptions, Problem, build_problem
from tilewire_kernels.runtime.arrays import DTYPES, HALF_DTYPES, TORCH_DTYPES
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts

_NATIVE_HALF_OPS = ("add", "sub", "mul", "div", "neg", "abs", "relu", "minimum", "maximum")
"""For operands of one half dtype, PyTorch computes these in float32 and rounds once."""


def _multiply_by_sigmoid(factor: Tensor | float, x: Tensor) -> Tensor:
    result = x.sigmoid().mul_(factor)
    if x.amin() > -80:
        return result
    # The sigmoid underflows before the product does. Below -40, it equals exp(x).
    root = (x / 2).exp_()
    return torch.where(x < -40, factor * root * root, result)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": lambda x: _multiply_by_sigmoid(1.0, x),
    "silu": lambda x: _multiply_by_sigmoid(x, x),
    # For negative x, 1 + erf and 1 + tanh would lose every digit to cancellation.
    "gelu": lambda x: (x * -math.sqrt(0.5)).erfc_().mul_(0.5).mul_(x),
    "gelu_tanh": lambda x: _multiply_by_sigmoid(x, (x * x).mul_(0.044715).add_(1).mul_(x).mul_(math.sqrt(8 / math.pi))),
    "where": lambda x, y, condition: torch.where(condition, x, y),
}
"""The ops that are not the PyTorch function of the same name."""


@lru_cache(1024)
def _get_problem(options: ElementwiseOptions, *inputs: tuple[str, torch.dtype, torch.Size]) -> Problem:
    return build_problem({name: Layout.dense(DTYPES[dtype], shape) for name, dtype, shape in inputs}, options)


def compute_outputs(inputs: Mapping[str, Tensor], options: ElementwiseOptions, outputs: Layouts) -> dict[str, Tensor]:
    problem = _get_problem(options, *[(name, tensor.dtype, tensor.shape) for name, tensor in inputs.items()])
    dtype, out_dtype = TORCH_DTYPES[problem.compute_dtype], TORCH_DTYPES[outputs["out"].dtype]
    if (
        out_dtype in HALF_DTYPES
        and problem.op in _NATIVE_HALF_OPS
        and options.mode == "set"
        and all(name in inputs and inputs[name].dtype == out_dtype for name, _ in problem.operands)
    ):
        dtype = out_dtype
    arguments = []
    for name, operand in problem.operands:
        operand_dtype = torch.bool if (problem.op, name) == ("where", "a") else dtype
        if name not in inputs:
            arguments.append(torch.tensor(operand, dtype=operand_dtype, device="cpu"))
        elif problem.rounding_dtype:
            arguments.append(inputs[name].to(TORCH_DTYPES[problem.rounding_dtype]).to(dtype))
        else:
            arguments.append(inputs[name].to(operand_dtype))
    return {"out": (_FUNCTIONS.get(problem.op) or getattr(torch, problem.op))(*arguments)}
