"""`tilewire bench`."""

import json
from dataclasses import asdict
from typing import Any, TextIO

import click
from click.core import ParameterSource

from tilewire.cli.common import device_option, pattern_argument

_KERNEL_FLAGS, _SERVICE_FLAGS = ("device", "jobs"), ("api_key", "callers", "seconds")


@click.command()
@pattern_argument
@device_option
@click.option("--jobs", type=click.IntRange(1), default=1, help="Processes that precompile the baselines.")
@click.option("--url", help="Time the service at this address instead.")
@click.option("--api-key", envvar="TILEWIRE_API_KEY", show_envvar=True, help="The service's API key.")
@click.option("--callers", type=click.IntRange(1, 256), default=1, show_default=True, help="Concurrent clients.")
@click.option("--seconds", type=click.FloatRange(0.01, 3600), default=1, show_default=True, help="Time for each case.")
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write all measurements to this file.")
def bench(
    pattern: str,
    device: str,
    jobs: int,
    url: str | None,
    api_key: str | None,
    callers: int,
    seconds: float,
    json_file: TextIO | None,
) -> None:
    """Time the kernels against PyTorch, or time a running service. PATTERN, a regular expression, selects cases."""
    _check_flags(url)
    if url is None:
        results = _bench_kernels(pattern, device, jobs)
    else:
        from tilewire.cli.bench_service import bench_service

        # `tilewire serve` reads the same variable, where it may list several keys.
        results = bench_service(url, api_key and api_key.split(",")[0], pattern, callers, seconds)
    if json_file:
        json.dump(results, json_file)
    if not all(case["correct"] for case in results["cases"]):
        raise click.ClickException("some results were wrong")


def _check_flags(url: str | None) -> None:
    for name in _SERVICE_FLAGS if url is None else _KERNEL_FLAGS:
        if click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} {'needs' if url is None else 'does not go with'} --url")


def _bench_kernels(pattern: str, device: str, jobs: int) -> dict[str, Any]:
    import torch

    from tilewire_kernels.bench import report, runner, timing
    from tilewire_kernels.runtime.devices import choose_device, describe_device, open_backend
    from tilewire_kernels.runtime.dispatch import Dispatcher

    torch_device = choose_device(device)
    cases = runner.find_cases("benchmarks", torch_device, pattern)
    if not cases:
        groups = dict.fromkeys(case.group for case in runner.find_cases("benchmarks", torch_device))
        raise click.UsageError(f"no case matches {pattern!r}; the groups are {', '.join(groups)}")
    if jobs > 1:
        runner.precompile_baselines(torch_device, pattern, jobs)
    machine, bandwidth = (
        f"{describe_device(torch_device)}, torch {torch.__version__}",
        timing.measure_copy_bandwidth(torch_device),
    )
    click.echo(f"{machine}, copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    measurements: list[runner.Measurement] = []
    for measurement in runner.measure_cases(cases, {"tilewire": Dispatcher(open_backend(torch_device))}):
        if not measurements or measurements[-1].group != measurement.group:
            click.echo(f"\n{measurement.group}")
        measurements.append(measurement)
        click.echo("\n".join(report.format_measurement(measurement, bandwidth)))
    click.echo("\n" + "\n".join(report.format_summary(measurements, bandwidth)))
    results = [asdict(measurement) | {"correct": measurement.correct} for measurement in measurements]
    return {"machine": machine, "copy_bandwidth": bandwidth, "cases": results}
