"""Dequantizes int4 weights: `b [K / 2, N]` and `b_scales` give `[K, N]`.

This operation is internal. It precedes a dense matmul, in either the dense kernel or cuBLAS or hipBLASLt.
"""
