"""Runs every elementwise op with AMD's own math library, which the interpreter replaces with PyTorch's."""

import pytest
import torch

from tests.kernels.test_elementwise import check_every_op


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 24), (torch.float32, 17)], ids=str)
def test_every_op_agrees_with_float64(emulated, dtype, size):
    check_every_op(emulated, dtype, size)
