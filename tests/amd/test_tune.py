"""`tilewire tune` on an emulated GPU. The kernels compile and run; only their timings are fake."""

import re

import pytest
import torch
from click.testing import CliRunner

from tests.amd.fake_hip import EmulatedBackend
from tilewire.cli import main
from tilewire_kernels import DeviceError
from tilewire_kernels.bench import timing
from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance
from tilewire_kernels.bench.tune import Trial, Tuner
from tilewire_kernels.pack import tuned, variant_registry
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.planning.target import get_tuning_entry

ENTRY = "copy.vectors"
GOOD, BETTER, SLOW, BROKEN = ({"BLOCK_SIZE": tile} for tile in (64, 128, 32, 100))
SECONDS = {64: 0.9, 128: 0.5, 32: 2.0, 100: 0.1}


def get_tile_size(run):
    return run.backend.target.get_config(ENTRY)["BLOCK_SIZE"]


def make_copy_case(name, x, wrong_config=None):
    def run_tilewire(run):
        return run("copy", x=x) + (wrong_config == {"BLOCK_SIZE": get_tile_size(run)})

    return BenchmarkCase(
        "copy", name, lambda: BenchmarkInstance(run_tilewire, lambda result: float((result != x).sum()), 0)
    )


VECTORS = torch.arange(8192.0).reshape(4, 32, 64).transpose(0, 1)
UNAFFECTED = make_copy_case("strided", torch.arange(64.0)[::2])


@pytest.fixture
def tune(llvm, monkeypatch):
    def measure_fake_seconds(implementations, time_round):
        return {name: SECONDS.get(get_tile_size(*call.args), 1.0) for name, call in implementations.items()}

    monkeypatch.setattr(timing, "measure_medians", measure_fake_seconds)
    backend = EmulatedBackend()

    def run_tuner(configs, benchmarks, checks=()):
        tuner, trials = Tuner(backend, backend.pack), [Trial(ENTRY, config) for config in configs]
        tuner.time_trials(trials, benchmarks)
        return tuner.select_configs(trials, checks, {}), trials

    return run_tuner


def test_the_fastest_candidate_that_compiles_is_chosen_on_the_cases_that_it_changes(tune):
    table, trials = tune([GOOD, BROKEN, BETTER], [make_copy_case("vectors", VECTORS), UNAFFECTED])
    assert table == {ENTRY: BETTER}
    assert [trial.speedups for trial in trials] == [[1 / 0.9], [], [2.0]]
    assert trials[1].rejection_reason == "does not compile or does not fit"


def test_the_defaults_stay_when_no_candidate_is_faster(tune):
    assert tune([SLOW], [make_copy_case("vectors", VECTORS)])[0] == {}


@pytest.mark.parametrize("where", ["benchmark", "check"])
def test_a_fast_candidate_with_a_wrong_result_is_rejected(tune, where):
    right, wrong = make_copy_case("vectors", VECTORS), make_copy_case(where, VECTORS, wrong_config=BETTER)
    table, trials = tune([GOOD, BETTER], *([[wrong], [right]] if where == "benchmark" else [[right], [wrong]]))
    assert table == {ENTRY: GOOD}
    assert trials[1].rejection_reason == f"wrong on copy {where}"


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """The default pack, in a temporary directory, with one candidate for `ENTRY`."""
    monkeypatch.setenv("TILEWIRE_PACK_DIR", str(tmp_path / "default"))
    monkeypatch.setitem(get_tuning_entry(ENTRY), "candidates", [BETTER])
    return Pack("gfx942")


def test_build_compiles_for_the_table_and_sends_it_with_the_pack(pack, tmp_path, monkeypatch):
    defaults, list_all_variants = (
        set(variant_registry.list_variants(tuned.load_pack_target(pack))),
        variant_registry.list_variants,
    )
    monkeypatch.setattr(
        variant_registry,
        "list_variants",
        lambda target: [new for new in list_all_variants(target) if new not in defaults],
    )
    tuned.write_tuning_table(pack, {ENTRY: BETTER})
    assert CliRunner().invoke(main, ["build", "--target", "gfx942", "--out", str(tmp_path)]).exit_code == 0
    built = Pack("gfx942", tmp_path)
    changed = variant_registry.list_variants(tuned.load_pack_target(built))
    assert {variant["BLOCK_SIZE"] for variant in changed} == {BETTER["BLOCK_SIZE"]}
    assert not built.find_missing(changed)


def test_a_config_from_another_release_is_ignored_with_a_warning(pack):
    tuned.write_tuning_table(pack, {ENTRY: BETTER, "copy.gone": GOOD})
    with pytest.warns(UserWarning, match="out of date for copy.gone"):
        assert tuned.read_tuning_table(pack) == {ENTRY: BETTER}


def test_a_corrupt_table_is_named(pack):
    tuned.write_tuning_table(pack, {})
    tuned.get_table_path(pack).write_text("{")
    with pytest.raises(DeviceError, match=r"tuning\.json is not a tuning table"):
        tuned.load_pack_target(pack)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("", "nothing to tune"), ("nothing", f"the entries are .*{ENTRY}"), ("(", "not a regular expression")],
)
def test_the_command_says_why_it_cannot_run(pack, monkeypatch, pattern, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(main, ["tune", pattern])
    assert result.exit_code != 0
    assert re.search(message, result.output)
