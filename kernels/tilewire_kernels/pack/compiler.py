"""Compiles variants with Triton, without a GPU. `Pack.build` runs this module in a subprocess."""

import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from tilewire_kernels.errors import DeviceError
from tilewire_kernels.pack.signature import get_type_name
from tilewire_kernels.pack.store import TRITON_VERSION, KernelInfo, MapFormat, Pack
from tilewire_kernels.planning.target import ARCHITECTURES
from tilewire_kernels.planning.variant import Int, Param, Pointer, TensorMap, Variant, iter_leaves, map_leaves


def compile_variant(variant: Variant, arch: str) -> Any:
    """Return Triton's compiled kernel, whose `asm` holds every stage from its IR to the binary."""
    kernel = getattr(import_module(variant.module), variant.name)
    options = dict(variant.arguments)
    param_names = [
        name for name, argument in variant.arguments if any(isinstance(x, Param) for _, x in iter_leaves(argument))
    ]
    if param_names != [name for name in kernel.arg_names if name in param_names]:
        raise TypeError(f"a variant of {variant.name} must list its parameters in the order of the kernel's signature")
    arguments = tuple(options.pop(name) for name in kernel.arg_names)
    types = map_leaves(lambda leaf: _get_signature_type(leaf, kernel.is_gluon()), arguments)
    constants, hints = {}, {}
    for path, leaf in iter_leaves(arguments):
        if not isinstance(leaf, Param):
            constants[path] = str(leaf) if isinstance(leaf, str) else leaf
        elif isinstance(leaf, Int | Pointer):
            hints[path] = [["tt.divisibility", leaf.multiple_of if isinstance(leaf, Int) else leaf.align]]
    source_type = GluonASTSource if kernel.is_gluon() else ASTSource
    source = source_type(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
    vendor, warp_size, *_ = ARCHITECTURES[arch]
    target = GPUTarget("cuda", int(arch[3:]), warp_size) if vendor == "cuda" else GPUTarget("hip", arch, warp_size)
    return triton.compile(source, target=target, options=options | {"enable_fp_fusion": True})


def _get_signature_type(leaf: Any, is_gluon: bool) -> str:
    if isinstance(leaf, TensorMap) and is_gluon:
        layout = gl.NVMMASharedLayout.get_default_for(list(leaf.block), getattr(gl, leaf.dtype))
        return f"{get_type_name(leaf).removesuffix('>')},{layout!r}>"
    return get_type_name(leaf) if isinstance(leaf, Param) else "constexpr"


def extract_kernel_info(compiled: Any, arch: str) -> KernelInfo:
    metadata, hardware = compiled.metadata, ARCHITECTURES[arch]
    # Triton checks shared memory only when it launches a kernel itself.
    if metadata.shared > hardware.shared_bytes:
        raise DeviceError(f"needs {metadata.shared} bytes of shared memory, but {arch} has {hardware.shared_bytes}")
    if getattr(metadata, "global_scratch_size", 0):
        raise DeviceError("needs Triton's global scratch memory, which the launcher does not supply")
    param_sizes, registers, spill_bytes = (_read_cubin if hardware.vendor == "cuda" else _read_hsaco)(compiled.asm)
    maps = getattr(metadata, "tensordesc_meta", None) or ()
    return KernelInfo(
        entry=metadata.name,
        threads=metadata.num_warps * hardware.warp_size,
        shared_bytes=metadata.shared,
        param_sizes=param_sizes,
        maps=tuple(MapFormat(swizzle=meta["swizzle"], block=meta["block_size"]) for meta in maps),
        overlaps_previous=getattr(metadata, "launch_pdl", False),
        registers=registers,
        spill_bytes=spill_bytes,
    )


def _read_cubin(stages: Any) -> tuple[tuple[int, ...], int, int]:
    declarations = re.findall(
        r"\.param .*?\.[a-z](\d+) .*?(?:\[(\d+)\])?,?$", _find_first_match(r"(?s)\.entry(.*?)\)", stages["ptx"]), re.M
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(stages["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    sizes = tuple(int(bits) // 8 * int(count or 1) for bits, count in declarations)
    return sizes, int(_find_first_match(r"REG:(\d+)", usage)), int(_find_first_match(r"STACK:(\d+)", usage))


def _read_hsaco(stages: Any) -> tuple[tuple[int, ...], int, int]:
    text = stages["amdgcn"]
    sizes = tuple(int(size) for size in re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?:by_value|global_buffer)", text))
    return (
        sizes,
        int(_find_first_match(r"\.vgpr_count: +(\d+)", text)),
        int(_find_first_match(r"\.private_segment_fixed_size: +(\d+)", text)),
    )


def _find_first_match(pattern: str, text: str) -> str:
    return str(re.findall(pattern, text)[0])


def _build_variant(pack: Pack, variant: Variant) -> None:
    try:
        compiled = compile_variant(variant, pack.arch)
        pack.write(variant, compiled.kernel, extract_kernel_info(compiled, pack.arch))
    except Exception:
        print(f"{variant} failed for {pack.arch}:\n{traceback.format_exc(limit=-1)}", file=sys.stderr)


def main() -> None:
    """Read a pack and its missing variants from stdin, and print an empty line for each finished variant."""
    pack, variants = pickle.load(sys.stdin.buffer)
    if triton.__version__ != TRITON_VERSION:
        sys.exit(f"the kernels need Triton {TRITON_VERSION}, but {triton.__version__} is installed")
    process_count = min(len(variants), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("fork")) as pool:
        for future in as_completed([pool.submit(_build_variant, pack, variant) for variant in variants]):
            future.result()
            print(flush=True)


if __name__ == "__main__":
    main()
