"""A GPU backend whose launches run in Triton's interpreter, on CPU memory.

The interpreter's bfloat16 arithmetic is wrong, and its cast to bfloat16 truncates: check that dtype on a GPU.
"""

from dataclasses import replace
from functools import cache
from importlib import import_module

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from tilewire_kernels.ops import import_op_module
from tilewire_kernels.pack.signature import get_type_name
from tilewire_kernels.planning.variant import Float, Int, Param, Pointer, map_leaves
from tilewire_kernels.runtime.gpu import GpuBackend
from tilewire_kernels.specs.layout import ALIGNMENT

# The interpreter spends half its time on overflow checks whose result it discards, and on patching Triton's language
# for every device function call. A launch already patches `tl`, so only the standard library needs patching, once.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
interpreter._patch_lang(tl.cdiv.fn)
interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
# The interpreter gives a scalar comparison its operands' dtype, and would broadcast it to a block of integers.
_splat = interpreter.interpreter_builder.create_splat
interpreter.interpreter_builder.create_splat = lambda block, x: _splat(block, TensorHandle(x.data, block.scalar))


def _emulate_libdevice_function(name):
    """The interpreter has no math library, so PyTorch's function of the same name stands in."""

    def call_function(*arguments):
        result = getattr(torch, name)(*(torch.tensor(x.handle.data) for x in arguments))
        return tl.tensor(TensorHandle(result.numpy(), arguments[0].dtype), arguments[0].type)

    return call_function


for _name in "cos", "erfc", "exp", "log", "pow", "rsqrt", "sin", "tanh":
    setattr(libdevice, _name, _emulate_libdevice_function(_name))


def make_interpreter_backend(target):
    return GpuBackend(target, torch.device("cpu"), lambda plan: _link_plan(plan, target), lambda: 0)


@cache
def _get_variant_set(operation, target):
    return frozenset(import_op_module(operation, "plan").list_variants(target))


def _link_plan(plan, target):
    for launch in plan.launches:
        operation = launch.variant.kernel.partition(".")[0]
        assert launch.variant in _get_variant_set(operation, target), f"list_variants lacks {launch.variant}"

    def run_launches(stream, *addresses):
        for launch in plan.launches:
            kernel = getattr(import_module(launch.variant.module), launch.variant.name)
            arguments = [
                _bind_argument(launch.variant[name], launch.values[name], addresses) for name in kernel.arg_names
            ]
            with np.errstate(all="ignore"):
                kernel[launch.grid](*arguments)

    return run_launches


def _bind_argument(argument, pairs, addresses):
    pairs = iter(pairs)

    def bind_leaf(leaf):
        if isinstance(leaf, Param):
            return _make_runtime_value(*next(pairs), addresses)
        # Inside a tuple, the interpreter would turn a bare integer into a run-time value.
        return tl.constexpr(leaf) if isinstance(leaf, int) and isinstance(argument, tuple) else leaf

    return map_leaves(bind_leaf, argument)


def _make_runtime_value(param, value, addresses):
    if isinstance(param, Int):
        return _make_scalar(value, f"int{param.bits}", param)
    if isinstance(param, Float):
        return _make_scalar(value, np.float32, param)
    address = addresses[value.slot] // ALIGNMENT * ALIGNMENT + value.offset * value.dtype.itemsize
    pointer = _make_scalar(address, np.uint64, Pointer(param.dtype))
    if isinstance(param, Pointer):
        return pointer
    shape = [_make_runtime_value(Int(32), size, addresses) for size in value.shape]
    strides = [
        _make_runtime_value(Int(64), stride if size > 1 else 0, addresses) for size, stride in value.get_dims()[:-1]
    ]
    block = [tl.constexpr(size) for size in param.block]
    return interpreter_semantic.make_tensor_descriptor(pointer, shape, [*strides, tl.constexpr(1)], block)


def _make_scalar(value, numpy_type, param):
    kind = tl.str_to_ty(get_type_name(param), None)
    return tl.tensor(TensorHandle(np.array([value], numpy_type), kind), kind)
