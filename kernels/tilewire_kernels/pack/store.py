"""A pack on disk: a binary and a metadata file for each variant, named by a hash of the compiler's inputs."""

import ast
import hashlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tilewire_kernels.errors import DeviceError
from tilewire_kernels.planning.target import ARCHITECTURES
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.fields import FrozenModel

TRITON_VERSION = "3.9.0"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MODULE_PREFIX = "tilewire_kernels."


class MapFormat(FrozenModel):
    """The shared memory layout that the compiler chose for a TMA descriptor's block."""

    swizzle: int
    block: tuple[int, ...]


class KernelInfo(FrozenModel):
    """Metadata read from a compiled variant."""

    entry: str
    threads: int
    shared_bytes: int
    param_sizes: tuple[int, ...]
    maps: tuple[MapFormat, ...]
    overlaps_previous: bool
    registers: int
    spill_bytes: int


def get_default_root() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TILEWIRE_PACK_DIR") or cache_home / "tilewire" / "packs")


class Pack:
    def __init__(self, arch: str, root: Path | None = None) -> None:
        self.arch = arch
        self.directory = (root or get_default_root()) / arch

    def get_binary_path(self, variant: Variant) -> Path:
        cache_key = f"{variant!r} {self.arch} {TRITON_VERSION} {_hash_sources(variant.module)}"
        suffix = "cubin" if ARCHITECTURES[self.arch].vendor == "cuda" else "hsaco"
        return self.directory / f"{variant.name}-{hashlib.sha256(cache_key.encode()).hexdigest()[:20]}.{suffix}"

    def get_info_path(self, variant: Variant) -> Path:
        return self.get_binary_path(variant).with_suffix(".json")

    def read_info(self, variant: Variant) -> KernelInfo:
        return KernelInfo.model_validate_json(self.get_info_path(variant).read_bytes())

    def find_missing(self, variants: Iterable[Variant]) -> list[Variant]:
        return [variant for variant in dict.fromkeys(variants) if not self.get_info_path(variant).exists()]

    def write(self, variant: Variant, binary: bytes, info: KernelInfo) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        # Each rename is atomic and the metadata is last, so a concurrent reader never sees an incomplete variant.
        for path, content in (
            (self.get_binary_path(variant), binary),
            (self.get_info_path(variant), info.model_dump_json().encode()),
        ):
            temporary_path = path.with_suffix(f".{os.getpid()}.partial")
            temporary_path.write_bytes(content)
            temporary_path.replace(path)

    def build(self, variants: Iterable[Variant], on_progress: Callable[[], None] = lambda: None) -> None:
        """Compile the missing `variants` in a subprocess, so that this process never imports Triton."""
        missing = self.find_missing(variants)
        if not missing:
            return
        if find_spec("triton") is None:
            raise DeviceError(
                f"{self.directory} lacks {len(missing)} kernels, and Triton is not installed. Where it is "
                f"(pip install triton=={TRITON_VERSION}), run: tilewire build --target {self.arch} --out DIRECTORY, "
                "then set TILEWIRE_PACK_DIR=DIRECTORY here"
            )
        command = [sys.executable, "-m", "tilewire_kernels.pack.compiler"]
        environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as compiler:
            assert compiler.stdin
            assert compiler.stdout
            with compiler.stdin:
                pickle.dump((self, missing), compiler.stdin)
            for _ in compiler.stdout:
                on_progress()
        if failed := self.find_missing(missing):
            names = ", ".join(sorted({variant.name for variant in failed}))
            raise DeviceError(f"{len(failed)} variants of {names} did not compile for {self.arch}; see stderr")


@cache
def _hash_sources(module: str) -> str:
    """Hash the source of `module`, of the modules of this package that it imports transitively, and of the compiler."""
    pending = [module.removeprefix(_MODULE_PREFIX)]
    sources = {"": (_PACKAGE_DIRECTORY / "pack" / "compiler.py").read_text()}
    while pending:
        name = pending.pop()
        path = _PACKAGE_DIRECTORY / f"{name.replace('.', '/')}.py"
        if name not in sources and path.exists():
            sources[name] = path.read_text()
            pending += _list_package_imports(sources[name])
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


@cache
def _list_package_imports(source: str) -> list[str]:
    """List the imports from this package. `from a import b` gives `a` and `a.b`, since `b` may be a module."""
    statements = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    names = [
        name for node in statements for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")
    ]
    return [name.removeprefix(_MODULE_PREFIX) for name in names if name and name.startswith(_MODULE_PREFIX)]
