"""Tests the kernel build without a GPU: the variant count is bounded, and binaries fit and use the hardware."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.amd.conftest import EMULATED_ARCHS, require_installed
from tests.amd.emulator.binary import OBJDUMP, disassemble
from tilewire_kernels import DeviceError
from tilewire_kernels.ops import OPERATIONS, import_op_module
from tilewire_kernels.ops.attention.variants import get_hopper_variant
from tilewire_kernels.pack import store
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.pack.tuned import list_candidates
from tilewire_kernels.pack.variant_registry import list_variants
from tilewire_kernels.planning.target import ARCHITECTURES, Target
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.runtime.dispatch import Dispatcher
from tilewire_kernels.runtime.gpu import GpuBackend
from tilewire_kernels.specs.dtypes import DType

VARIANT_BUDGETS = {
    "attention": 144,
    "concat": 0,
    "copy": 60,
    "elementwise": 14,
    "gather": 5,
    "matmul": 56,
    "merge": 10,
    "norm": 15,
    "reduce": 176,
    "rope": 7,
    "sample": 5,
    "softmax": 15,
}
"""The maximum variant count of each operation on any architecture. Every variant adds to the pack's build time."""
MAX_THREADS_PER_BLOCK = 1024
AMD_ARCHS = [name for name, architecture in ARCHITECTURES.items() if architecture.vendor == "rocm"]


def make_meta_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


KV, SQUARE = make_meta_tensor(4, 8, 4096, 128), make_meta_tensor(8192, 8192)
HOT_CALLS = {
    "prefill": ("attention", {"q": make_meta_tensor(4, 32, 4096, 128), "k": KV, "v": KV, "causal": True}),
    "decode": ("attention", {"q": make_meta_tensor(4, 32, 1, 128), "k": KV, "v": KV}),
    "row sum": ("reduce", {"x": SQUARE, "dims": 1}),
    "column sum": ("reduce", {"x": SQUARE, "dims": 0}),
    "transpose": ("copy", {"x": SQUARE.T}),
    "matmul": ("matmul", {"a": SQUARE, "b": SQUARE, "bias": make_meta_tensor(8192)}),
    "int4": (
        "matmul",
        {"a": SQUARE[:8], "b": make_meta_tensor(4096, 8192, dtype=torch.uint8), "b_scales": SQUARE[:64]},
    ),
}
SAMPLE_CALLS = ["prefill", "row sum", "transpose"]


def get_first_variant(target, call):
    """Return the variant of the first launch of `HOT_CALLS[call]`, which is the one that reads the inputs."""
    plans = []
    backend = GpuBackend(target, torch.device("meta"), lambda plan: plans.append(plan) or (lambda *_: None), lambda: 0)
    Dispatcher(backend).call(*HOT_CALLS[call])
    return plans[0].launches[0].variant


def build_first_variant(arch, call):
    pack, variant = Pack(arch), get_first_variant(Target.from_arch(arch), call)
    pack.build([variant])
    return pack.read_info(variant), pack.get_binary_path(variant)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_variant_count_is_within_budget(operation, arch):
    variants = set(import_op_module(operation, "plan").list_variants(Target.from_arch(arch)))
    assert len(variants) <= VARIANT_BUDGETS[operation]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_variants_do_not_depend_on_sm_count(arch):
    assert list_variants(Target.from_arch(arch)) == list_variants(Target.from_arch(arch, sm_count=7))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_every_candidate_stays_within_the_thread_limit(arch):
    default_target = Target.from_arch(arch)
    for entry, configs in list_candidates().items():
        for config in configs:
            warp_count = max(
                dict(variant.arguments).get("num_warps", 4)
                for variant in list_variants(default_target.with_tuning({entry: config}))
            )
            assert warp_count * default_target.hardware.warp_size <= MAX_THREADS_PER_BLOCK, (entry, config)


@pytest.mark.parametrize(
    ("arch", "call"), sorted({*product(EMULATED_ARCHS, HOT_CALLS), *product(AMD_ARCHS, SAMPLE_CALLS)})
)
def test_hot_amd_kernels_load_16_bytes_use_the_matrix_units_and_do_not_spill_on_gfx9(arch, call):
    require_installed(shutil.which(OBJDUMP), "LLVM 22")
    info, path = build_first_variant(arch, call)
    assembly = disassemble(path.read_bytes())
    assert info.spill_bytes == 0 or not arch.startswith("gfx9")
    assert re.search("(global|buffer)_load_(dwordx4|b128)", assembly)
    assert bool(re.search("v_(mfma|wmma)_f32", assembly)) == (HOT_CALLS[call][0] in ("attention", "matmul"))


def test_one_variant_of_every_kernel_builds_for_a_radeon():
    """Triton's support for its WMMA layout is the least complete, and one failed kernel fails the whole pack."""
    pack, variants = (
        Pack("gfx1100"),
        {variant.name: variant for variant in list_variants(Target.from_arch("gfx1100"))[::-1]},
    )
    pack.build(variants.values())
    assert all(pack.read_info(variant).entry == name for name, variant in variants.items())


@pytest.mark.parametrize(("head_dim", "kv_length_class"), [*product((64, 128), ("", "short_", "long_")), (256, "")])
def test_hopper_attention_runs_its_matrix_instructions_in_batches(head_dim, kv_length_class):
    """When registers run out, ptxas puts a fence before each WGMMA instruction, and reports it only in its log."""
    pack, variant = (
        Pack("sm_90"),
        get_hopper_variant(Target.from_arch("sm_90"), DType.BFLOAT16, head_dim, "plain", kv_length_class),
    )
    pack.build([variant])
    nvdisasm = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin" / "nvdisasm"
    assembly = subprocess.check_output([nvdisasm, pack.get_binary_path(variant)], text=True)
    assert assembly.count("HGMMA") > 2 * assembly.count("WARPGROUP.ARRIVE") > 0


@pytest.mark.parametrize("call", SAMPLE_CALLS)
def test_a_sample_of_sm_80_builds(call):
    info, path = build_first_variant("sm_80", call)
    assert info.entry.encode() in path.read_bytes()


def test_a_kernel_over_the_lds_limit_is_rejected(tmp_path, capfd):
    target = Target.from_arch("gfx942").with_tuning({"matmul.large": {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 512}})
    pack, variant = Pack("gfx942", tmp_path), get_first_variant(target, "matmul")
    with pytest.raises(DeviceError, match="did not compile for gfx942"):
        pack.build([variant])
    assert re.search(r"needs \d+ bytes of shared memory, but gfx942 has 65536", capfd.readouterr().err)
    assert not list(tmp_path.rglob("*.hsaco"))


def test_a_change_to_any_module_that_a_kernel_imports_renames_its_binary(tmp_path, monkeypatch):
    sources = {
        "pack/compiler": "",
        "ops/kernel": "from tilewire_kernels.device import (\n    first,\n    second as other,\n)",
        "device/first": "",
        "device/second": "from tilewire_kernels.device.third import helper",
        "device/third": "",
        "device/unused": "",
    }
    monkeypatch.setattr(store, "_PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(store, "_hash_sources", store._hash_sources.__wrapped__)

    def get_path_after_changing(changed_module):
        for name, source in sources.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.py").write_text(source + "\n" * (name == changed_module))
        return Pack("gfx942").get_binary_path(Variant.from_arguments("kernel:kernel"))

    assert [name for name in sources if get_path_after_changing(name) == get_path_after_changing(None)] == [
        "device/unused"
    ]


def test_without_triton_a_built_pack_serves_and_an_incomplete_one_names_the_command(tmp_path, monkeypatch):
    pack, variant = Pack("gfx942", tmp_path), get_first_variant(Target.from_arch("gfx942"), "transpose")
    pack.build([variant])
    monkeypatch.setitem(sys.modules, "triton", None)
    pack.build([variant])
    with pytest.raises(DeviceError, match=r"Triton is not installed.*run: tilewire build --target gfx942"):
        pack.build(list_variants(Target.from_arch("gfx942")))
