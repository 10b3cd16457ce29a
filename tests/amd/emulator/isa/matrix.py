"""The matrix unit: D = A B + C, for one or several blocks, with each matrix spread over the wave's lanes."""

import ml_dtypes
import numpy as np

from tests.amd.emulator.isa.registry import DecoderRegistry
from tests.amd.emulator.operands import make_accessor, make_byte_accessor
from tests.amd.emulator.wave import LANE, LANES, TYPES

decoders = DecoderRegistry()

_INPUTS = TYPES | {"bf16": np.dtype(ml_dtypes.bfloat16)}


@decoders(r"v_mfma_(f32|f64|i32)_(\d+)x\2x(\d+)(?:_(\d+)b)?_?(f16|bf16|f32|f64|i8)(?:_1k)?")
def decode_mfma(instruction, kind, size, depth, blocks, input_kind):
    """Runs in every lane, whatever EXEC says. The xf32 forms are not implemented: they lack float32's accuracy."""
    d, a, b, c = instruction.operands
    size, depth, blocks = int(size), int(depth), int(blocks or 1)
    dtype, groups = TYPES[kind], LANES // size

    def make_matrix_reader(operand):
        # A lane holds a run along K of one row of A, or of one column of B. Lanes count rows, then blocks, then runs.
        runs = make_byte_accessor(operand)
        shape = (groups // blocks, blocks, size, -1)
        return lambda wave: (
            runs(wave).view(_INPUTS[input_kind]).astype(np.float64).reshape(shape).transpose(1, 2, 0, 3)
        ).reshape(blocks, size, depth)

    # A lane holds pieces of one column of D, `height` rows each, and the groups of lanes take pieces in turn.
    height, item = 1 if kind == "f64" else 4, np.arange(blocks * size * size // LANES)
    rows = (item // height * groups + LANE[:, None] // size) * height + item % height
    columns = LANE[:, None] % size
    left, right, result = make_matrix_reader(a), make_matrix_reader(b), make_byte_accessor(d)
    addend = make_byte_accessor(c) if c.file else make_accessor(c, kind)

    def run_step(wave):
        product = (left(wave) @ right(wave).transpose(0, 2, 1)).reshape(-1, size)
        result(wave).view(dtype)[:] = product[rows, columns] + addend(wave).view(dtype)

    return run_step
