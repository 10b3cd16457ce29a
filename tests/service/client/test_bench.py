"""`tilewire bench --url`."""

import json

import pytest
from click.testing import CliRunner

from tilewire import Client
from tilewire.cli import main


def run_bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)])


def test_reports_percentiles_and_throughput(service, tmp_path):
    flags = "--url", service.url, "--seconds", 0.05, "--callers", 2, "--json", tmp_path / "figures.json"
    result = run_bench("4 kib|32 square|16 tokens|decode", *flags)
    assert result.exit_code == 0, result.output
    cases = json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert {case["name"].split()[0] for case in cases} == {"copy", "reduce", "matmul", "attention", "merge"}
    for case in cases:
        assert case["correct"]
        assert 0 < case["p50_ms"] <= case["p90_ms"] <= case["p99_ms"]
        assert f"{case['p99_ms']:.3f}" in result.output
    assert cases[0]["bytes_per_s"] == pytest.approx(cases[0]["requests_per_s"] * 2 * 4096)


def test_a_wrong_result_fails(service, monkeypatch):
    monkeypatch.setattr(Client, "copy", lambda self, x: x * 1.001)
    result = run_bench("copy 4 KiB", "--url", service.url, "--seconds", 0.01)
    assert result.exit_code == 1
    assert "WRONG RESULT" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--callers", 2], "--callers needs --url"),
        (["--url", "URL", "--device", "cpu"], "--device does not go with --url"),
        (["(", "--url", "URL"], "is not a regular expression"),
        (["fft", "--url", "URL"], "no case matches 'fft'; the cases are copy 4 KiB"),
        (["--url", "URL/elsewhere"], "there is no route"),
    ],
)
def test_errors_name_the_invalid_input(service, arguments, message):
    result = run_bench(*(str(argument).replace("URL", service.url) for argument in arguments))
    assert result.exit_code
    assert message in result.output
