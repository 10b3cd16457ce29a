"""Plots what `tilewire bench --json` wrote: for each case, a bar for Tilewire and a marker for each baseline.

python benchmarks/plot.py results.json 'copy/layout' docs/performance/copy.png
"""

import json
import re
from itertools import cycle
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure


@click.command(help=__doc__)
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.argument("groups")
@click.argument("image", type=click.Path(path_type=Path))
def main(results: Path, groups: str, image: Path) -> None:
    run = json.loads(results.read_text())
    cases = [case for case in run["cases"] if re.search(groups, case["group"])]
    if not cases:
        raise click.UsageError(f"no group matches {groups!r}")
    plot_cases(cases, run["machine"], run["copy_bandwidth"]).savefig(image, dpi=90)


def plot_cases(cases: list[dict[str, Any]], machine: str, copy_bandwidth: float) -> Figure:
    is_memory_bound = all(case["nbytes"] for case in cases)
    work = [case["nbytes"] / 1e9 if is_memory_bound else case["flops"] / 1e12 for case in cases]
    figure = Figure((11, 1.4 + 0.24 * len(cases)), layout="constrained")
    axes = figure.add_subplot(title=machine, xlabel="GB/s" if is_memory_bound else "TFLOP/s")
    tilewire_rates = [amount / case["seconds"]["tilewire"] for amount, case in zip(work, cases, strict=True)]
    axes.barh(range(len(cases)), tilewire_rates, color="#9ec5e8", label="Tilewire")
    baselines = dict.fromkeys(name for case in cases for name in case["baseline_seconds"])
    for baseline, (marker, color) in zip(
        baselines, cycle(zip("oDs^", ["#c2410c", "#1f2937", "#15803d", "#7e22ce"], strict=True))
    ):
        rows = [row for row, case in enumerate(cases) if baseline in case["baseline_seconds"]]
        rates = [work[row] / cases[row]["baseline_seconds"][baseline] for row in rows]
        axes.scatter(rates, rows, s=20, c=color, marker=marker, label=baseline, zorder=3)
    if is_memory_bound:
        axes.axvline(copy_bandwidth / 1e9, color="grey", linestyle="--", label="copy bandwidth")
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases], fontsize=8)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return figure


if __name__ == "__main__":
    main()
