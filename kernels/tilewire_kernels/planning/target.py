"""The GPU architectures that kernels are built for, and their tuning tables."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tilewire_kernels.errors import DeviceError

Config = Mapping[str, int]
"""Upper-case keys are a kernel's compile-time constants; lower-case keys are compiler options, such as num_warps."""
Overrides = tuple[tuple[str, tuple[tuple[str, int], ...]], ...]


class Architecture(NamedTuple):
    vendor: Literal["cuda", "rocm"]
    warp_size: int
    shared_bytes: int
    """The maximum shared memory (LDS on AMD) per block."""
    sm_count: int
    """The SM or compute unit count of a typical GPU, used to plan when no GPU is present."""


ARCHITECTURES = {
    "sm_80": Architecture("cuda", 32, 163 << 10, 108),
    "sm_90": Architecture("cuda", 32, 227 << 10, 132),
    "gfx90a": Architecture("rocm", 64, 64 << 10, 104),
    "gfx942": Architecture("rocm", 64, 64 << 10, 304),
    "gfx950": Architecture("rocm", 64, 160 << 10, 256),
    "gfx1100": Architecture("rocm", 32, 64 << 10, 96),
    "gfx1201": Architecture("rocm", 32, 64 << 10, 64),
}


@dataclass(frozen=True)
class Target:
    arch: str
    sm_count: int
    """Affects grid sizes and split counts, but never the set of variants."""
    overrides: Overrides = ()

    @classmethod
    def from_arch(cls, arch: str, sm_count: int | None = None) -> "Target":
        if arch not in ARCHITECTURES:
            raise DeviceError(f"no kernels for architecture {arch!r}; the targets are {', '.join(ARCHITECTURES)}")
        return cls(arch, sm_count or ARCHITECTURES[arch].sm_count)

    @property
    def hardware(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    def with_tuning(self, table: Mapping[str, Config]) -> "Target":
        """Return this target with the tuning overrides in `table`, such as {"copy.vectors": {"BLOCK_SIZE": 512}}."""
        added = tuple((key, tuple(config.items())) for key, config in table.items())
        return Target(self.arch, self.sm_count, self.overrides + added)

    def get_config(self, key: str) -> Config:
        """Return the config for `key` ("operation.entry"). Precedence: overrides, architecture, vendor, default."""
        entry = get_tuning_entry(key)
        config = {**entry["default"], **entry.get(self.hardware.vendor, {}), **entry.get(self.arch, {})}
        for override_key, values in self.overrides:
            if override_key == key:
                config.update(values)
        return config


def get_tuning_entry(key: str) -> Mapping[str, Any]:
    operation, _, entry = key.partition(".")
    return load_tuning_table(operation)[entry]


@cache
def load_tuning_table(operation: str) -> Mapping[str, Mapping[str, Any]]:
    return tomllib.loads((Path(__file__).parents[1] / "ops" / operation / "tuning.toml").read_text())
