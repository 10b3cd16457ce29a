"""Reads and writes `tuning.json`, the output of `tilewire tune`. It is in the pack, with the kernels it selects."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import TypeAdapter, ValidationError

from tilewire_kernels import ops
from tilewire_kernels.errors import DeviceError
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.planning.target import Config, Target, load_tuning_table

TuningTable = Mapping[str, Config]  # Maps `operation.entry` to its chosen candidate.

# For each operation, the keys of candidates that version 2 renamed. Entry names are the same in both versions.
_VERSION_1_RENAMES = {
    "attention": {"ROWS": "BLOCK_M", "KEYS": "BLOCK_N", "PIN": "PIN_SOFTMAX"},
    "copy": {
        "TILE": "BLOCK_SIZE",
        "ROWS": "BLOCK_M",
        "COLS": "BLOCK_N",
        "GROUP": "GROUP_M",
        "STAGES": "NUM_STAGES",
        "STEPS": "TILES_PER_PROGRAM",
        "OUT_UNIT": "OUT_VECTOR_SIZE",
        "DOWN": "SUBTILES_M",
        "ACROSS": "SUBTILES_N",
        "SECTOR": "SECTOR_WORDS",
    },
    "matmul": {"programs_per_core": "programs_per_sm"},
    "reduce": {"DEPTH": "LOADS_PER_TILE", "turns": "tiles_per_thread"},
}
_Entries = dict[str, dict[str, int | bool]]


class _Version2(TypedDict):
    version: Literal[2]
    entries: _Entries


def list_candidates() -> dict[str, list[Config]]:
    """Return the candidate configurations of each tuning entry that has any."""
    operations = sorted(path.parent.name for path in Path(ops.__file__).parent.glob("*/tuning.toml"))
    entries = ((f"{name}.{key}", entry) for name in operations for key, entry in load_tuning_table(name).items())
    return {key: entry["candidates"] for key, entry in entries if "candidates" in entry}


def get_table_path(pack: Pack) -> Path:
    return pack.directory / "tuning.json"


def read_tuning_table(pack: Pack) -> TuningTable:
    path = get_table_path(pack)
    if not path.exists():
        return {}
    try:
        contents = TypeAdapter[Any](_Version2 | _Entries).validate_json(path.read_bytes())
    except ValidationError:
        raise DeviceError(
            f"{path} is not a tuning table of version 1 or 2; delete it, and run `tilewire tune` for a new one"
        ) from None
    table = contents["entries"] if contents.get("version") == 2 else _migrate_version_1(contents)
    known = list_candidates()
    # Another release wrote these entries, for kernels that may have had other constants.
    if stale := [key for key, config in table.items() if config not in known.get(key, [])]:
        warnings.warn(f"{path} is out of date for {', '.join(stale)}; run `tilewire tune` again", stacklevel=1)
    return {key: config for key, config in table.items() if key not in stale}


def _migrate_version_1(entries: _Entries) -> _Entries:
    """A version 1 file is the bare mapping of entries, without a version number."""
    return {
        entry: {_VERSION_1_RENAMES.get(entry.partition(".")[0], {}).get(key, key): config[key] for key in config}
        for entry, config in entries.items()
    }


def write_tuning_table(pack: Pack, table: TuningTable) -> None:
    pack.directory.mkdir(parents=True, exist_ok=True)
    get_table_path(pack).write_text(json.dumps({"version": 2, "entries": table}, indent=2, sort_keys=True) + "\n")


def load_pack_target(pack: Pack, sm_count: int | None = None) -> Target:
    """Return the pack's architecture, with its `tuning.json` applied if it has one."""
    return Target.from_arch(pack.arch, sm_count).with_tuning(read_tuning_table(pack))
