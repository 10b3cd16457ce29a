"""Groups a call's ops into passes over the input. Ops with the same reducer state share a pass."""

from typing import NamedTuple

from tilewire_kernels.ops.reduce.arguments import ElementTransform
from tilewire_kernels.ops.reduce.spec import Op, ReduceOptions, choose_accumulator, get_dtype_limits
from tilewire_kernels.planning.planner import Destination, Destinations
from tilewire_kernels.specs.dtypes import DType


class ReducerSpec(NamedTuple):
    """An op, expressed as result `slot` of a reducer in `kernels/reducers` applied to transformed elements."""

    reducer: str
    slot: int = 0
    transform: ElementTransform = ElementTransform()


_REDUCER_SPECS = {
    Op.SUM: ReducerSpec("sum"),
    Op.MEAN: ReducerSpec("sum", 1),
    Op.L1: ReducerSpec("sum", 0, ElementTransform(absolute=True)),
    Op.SUMSQ: ReducerSpec("sum", 0, ElementTransform(square=True)),
    Op.L2: ReducerSpec("sum", 2, ElementTransform(square=True)),
    Op.PROD: ReducerSpec("product"),
    Op.MAX: ReducerSpec("max"),
    Op.MIN: ReducerSpec("max", 0, ElementTransform(negate=True)),
    Op.ABSMAX: ReducerSpec("max", 0, ElementTransform(absolute=True)),
    Op.ANY: ReducerSpec("max", 0, ElementTransform(nonzero=True)),
    Op.ALL: ReducerSpec("max", 0, ElementTransform(nonzero=True, negate=True)),
    Op.ARGMAX: ReducerSpec("argmax", 1),
    Op.ARGMIN: ReducerSpec("argmax", 1, ElementTransform(negate=True)),
    Op.VAR: ReducerSpec("moments", 1),
    Op.STD: ReducerSpec("moments", 2),
    Op.LOGSUMEXP: ReducerSpec("logsumexp"),
}
_SHARED_PASS_SPECS = {
    Op.MEAN: ReducerSpec("moments"),
    Op.MAX: ReducerSpec("argmax"),
    Op.MIN: ReducerSpec("argmax", 0, ElementTransform(negate=True)),
}
"""Ops that a more expensive pass also computes, used if another op requires that pass."""


class ReducePass(NamedTuple):
    reducer: str
    transform: ElementTransform
    accumulator: DType
    outputs: dict[int, Destination]
    """Destinations by result slot."""
    correction: float = 0

    def get_identity(self, dtype: DType) -> float:
        """Return the reducer's identity, after the transform, for input of `dtype`."""
        if self.reducer not in ("max", "argmax"):
            return {"sum": 0, "product": 1}.get(self.reducer, float("-inf"))
        low, high = get_dtype_limits(DType.BOOL if self.transform.nonzero else dtype)
        if self.transform.negate:
            return -high if dtype.is_float else -high - 1
        return 0 if self.transform.absolute else low


def group_into_passes(x: DType, count: int, options: ReduceOptions, outputs: Destinations) -> list[ReducePass]:
    """`count` is the maximum number of elements reduced into one output."""
    passes: dict[tuple[str, ElementTransform, DType], ReducePass] = {}
    for name, op in sorted(options.named_ops.items(), key=lambda named: named[1] in _SHARED_PASS_SPECS):
        spec, out_dtype = _REDUCER_SPECS[op], outputs[name].layout.dtype
        accumulator = choose_accumulator(op, x, out_dtype, count)
        shared_accumulator = choose_accumulator(Op.VAR, x, out_dtype, count) if op == Op.MEAN else accumulator
        if (shared := _SHARED_PASS_SPECS.get(op)) and (shared.reducer, shared.transform, shared_accumulator) in passes:
            spec, accumulator = shared, shared_accumulator
        key = (spec.reducer, spec.transform, accumulator)
        passes.setdefault(key, ReducePass(*key, {}, options.correction)).outputs[spec.slot] = outputs[name]
    # Of the transforms, only negation changes a 0 or a 1.
    return [
        reduce_pass._replace(transform=ElementTransform(negate=reduce_pass.transform.negate))
        if x == DType.BOOL
        else reduce_pass
        for reduce_pass in passes.values()
    ]
