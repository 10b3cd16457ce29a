"""Formats measurements as lines of text. A speedup above 1 means that Tilewire is faster than the baseline."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean, median

from tilewire_kernels.bench.runner import Measurement


def compute_speedups(measurement: Measurement, config_name: str) -> dict[str, float]:
    return {
        baseline: seconds / measurement.seconds[config_name]
        for baseline, seconds in measurement.baseline_seconds.items()
    }


def format_measurement(measurement: Measurement, bandwidth: float) -> Iterator[str]:
    for config_name, seconds in measurement.seconds.items():
        label = measurement.name if len(measurement.seconds) == 1 else f"{measurement.name} [{config_name}]"
        cells = [f"{label:<52} {seconds * 1e6:9.1f} µs"]
        if measurement.flops:
            cells.append(f"{measurement.flops / seconds / 1e12:5.3g} TFLOP/s")
        if measurement.nbytes:
            rate = measurement.nbytes / seconds
            cells.append(f"{rate / 1e9:5.0f} GB/s {rate / bandwidth:4.0%}")
        cells += [f"{ratio:.2f}x {baseline}" for baseline, ratio in compute_speedups(measurement, config_name).items()]
        if not measurement.errors[config_name] <= measurement.tolerance:
            cells.append(f"WRONG: error {measurement.errors[config_name]:.1e}, over {measurement.tolerance:.1e}")
        yield "  ".join(cells)


def format_summary(measurements: Sequence[Measurement], bandwidth: float) -> Iterator[str]:
    """Yield for each group the geometric mean and minimum of each speedup, and the fraction of copy bandwidth."""
    for group in sorted({measurement.group for measurement in measurements}):
        cases = [measurement for measurement in measurements if measurement.group == group]
        for config_name in cases[0].seconds:
            case_speedups = [compute_speedups(case, config_name) for case in cases]
            baselines = dict.fromkeys(baseline for speedups in case_speedups for baseline in speedups)
            columns = {
                baseline: [speedups[baseline] for speedups in case_speedups if baseline in speedups]
                for baseline in baselines
            }
            if len(baselines) > 1:
                columns["the best"] = [min(speedups.values()) for speedups in case_speedups if speedups]
            cells = [
                f"{geometric_mean(values):.2f}x {baseline} (lowest {min(values):.2f})"
                for baseline, values in columns.items()
            ]
            if fractions := [case.nbytes / case.seconds[config_name] / bandwidth for case in cases if case.nbytes]:
                cells.append(f"median {median(fractions):.0%} of copy bandwidth (lowest {min(fractions):.0%})")
            yield f"{group}, {len(cases)} cases, {config_name}: {'; '.join(cells)}"
