"""`tuning.json` carries its version, and a version 1 file selects the same tilings as it did for its own release.

The release that used version 1 wrote the files in `tuning_version_1`. `candidate_N.json` selects candidate N of every
entry that has one. `expected.json` lists the values that the same release then read back, in the order of the
candidate's keys, so the comparison does not depend on their names.
"""

import json
import shutil
from pathlib import Path

import pytest

from tilewire_kernels import DeviceError
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.pack.tuned import (
    get_table_path,
    list_candidates,
    load_pack_target,
    read_tuning_table,
    write_tuning_table,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "tuning_version_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error:.*out of date")


@pytest.fixture
def pack(tmp_path):
    pack = Pack("gfx942", tmp_path)
    pack.directory.mkdir()
    return pack


@pytest.mark.parametrize("index", EXPECTED)
def test_a_version_1_file_selects_the_same_tilings(pack, index):
    shutil.copy(FIXTURE_DIRECTORY / f"candidate_{index}.json", get_table_path(pack))
    target, candidates = load_pack_target(pack), list_candidates()
    for entry, expected in EXPECTED[index].items():
        config = target.get_config(entry)
        assert [config[key] for key in candidates[entry][int(index)]] == expected, entry


def test_a_migrated_table_is_written_as_version_2(pack):
    shutil.copy(FIXTURE_DIRECTORY / "candidate_0.json", get_table_path(pack))
    table = read_tuning_table(pack)
    write_tuning_table(pack, table)
    assert json.loads(get_table_path(pack).read_text()) == {"version": 2, "entries": table}
    assert read_tuning_table(pack) == table


def test_a_later_version_is_rejected(pack):
    get_table_path(pack).write_text('{"version": 3, "entries": {}}')
    with pytest.raises(DeviceError, match="not a tuning table of version 1 or 2"):
        read_tuning_table(pack)
