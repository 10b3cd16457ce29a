"""The reducers: the state that each kind of reduction keeps, and the functions that update it.

A state is a tuple of [outputs, threads] tensors. A reducer is a module with these functions:

init_state(identity)             the state of zero elements
accumulate(state, tile)          the state after the elements of `tile`
merge(state, other)              the state of the union of two sets of elements; commutative
finalize(state, count, divisor)  the results, by slot; `divisor` is the denominator of the variance
"""
