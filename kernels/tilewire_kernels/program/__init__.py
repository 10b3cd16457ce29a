"""Compiles a sequence of operations for concrete sizes, and runs it.

ir.py               `Program`: the steps, without shapes or data.
shape_inference.py  `Program` + `Signature` -> `TypedProgram`: validated calls over numbered buffers.
batching.py         How several calls of one program are stacked into one.
fusion.py           Replaces adjacent calls by one kernel.
memory_plan.py      Assigns each intermediate buffer an offset in the workspace, by liveness.
executable.py       `Executable`: binds the calls to addresses and runs them.
graph.py            Captures bound calls as a CUDA or HIP graph.

Only the last two import torch.
"""
