"""Times this checkout beside another one, in interleaved rounds, and checks the results of both.

python -m benchmarks.compare_checkouts OTHER_DIRECTORY [PATTERN]

Each checkout runs its own service and its own client, so each needs its `_launcher` extension built in place. PATTERN
selects among decode, pipeline, search, caches, clients, copy and sum. A speedup above 1 means that this checkout is
faster. On the CPU, sizes are reduced.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click

from tests.service.harness import Service

_THIS_DIRECTORY = Path(__file__).resolve().parents[1]
_DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


class Checkout(NamedTuple):
    directory: Path
    service: Service
    client_process: subprocess.Popen

    def run_command(self, command: Any) -> Any:
        """Send a command to `compare_checkouts_client`, and return its response."""
        print(json.dumps(command), file=self.client_process.stdin, flush=True)
        if not (response := self.client_process.stdout.readline()):
            log = self.service.read_log_text()[-2000:]
            raise click.ClickException(f"the client of {self.directory} failed. The service's log ends with:\n{log}")
        return json.loads(response)


@contextmanager
def start_checkout(directory: Path, pack_directory: Path | None, device: str, http_workers: int) -> Iterator[Checkout]:
    paths = [directory / "kernels", directory / "service", os.environ.get("PYTHONPATH")]
    overrides = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    if pack_directory:
        overrides["TILEWIRE_PACK_DIR"] = str(pack_directory)
    command = [sys.executable, "-m", "benchmarks.compare_checkouts_client", device]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=_THIS_DIRECTORY, env=os.environ | overrides, **pipes) as client_process:
        try:
            with Service("--device", device, "--workers", 1, "--http-workers", http_workers, env=overrides) as service:
                yield Checkout(directory, service, client_process)
        finally:
            client_process.kill()


def time_rounds(checkouts: list[Checkout], round_count: int, seconds: float) -> list[list[float]]:
    """Return each checkout's seconds per request in each round. The order alternates, and a warm-up is discarded."""
    samples: list[list[float]] = [[], []]
    for round_index in range(1 + round_count):
        for index in (0, 1) if round_index % 2 else (1, 0):
            samples[index].append(checkouts[index].run_command(seconds / round_count))
    return [times[1:] for times in samples]


@click.command(help=__doc__)
@click.argument("other_directory", type=_DIRECTORY_TYPE)
@click.argument("pattern", default="")
@click.option("--other-pack-dir", type=_DIRECTORY_TYPE, help="TILEWIRE_PACK_DIR for the other checkout.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda", "rocm"]), default="auto", show_default=True)
@click.option("--http-workers", default=1, show_default=True, help="The HTTP processes of each service.")
@click.option("--seconds", type=click.FloatRange(0.001), default=0.6, show_default=True, help="Per row and checkout.")
@click.option("--rounds", "round_count", type=click.IntRange(1), default=6, show_default=True)
def main(
    other_directory: Path,
    pattern: str,
    other_pack_dir: Path | None,
    device: str,
    http_workers: int,
    seconds: float,
    round_count: int,
) -> None:
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        contexts = [
            start_checkout(_THIS_DIRECTORY, None, device, http_workers),
            start_checkout(other_directory, other_pack_dir, device, http_workers),
        ]
        checkouts = list(threads.map(stack.enter_context, contexts))
        for checkout in checkouts:
            package_path, workload_names = checkout.run_command(checkout.service.url)
            if not Path(package_path).is_relative_to(checkout.directory / "service"):
                raise click.ClickException(f"{checkout.directory} is not a checkout: Python imported {package_path}")
            click.echo(f"{checkout.directory} on {checkout.service.list_workers()[0]['device']}")
        click.echo("\n| Workload | This, µs | Other, µs | Speedup | Range over rounds |\n|---|--:|--:|--:|--:|")
        for name in filter(re.compile(pattern).search, workload_names):
            title, _ = threads.map(Checkout.run_command, checkouts, [name] * 2)
            times, other_times = time_rounds(checkouts, round_count, seconds)
            list(threads.map(Checkout.run_command, checkouts, [None] * 2))
            speedups = [other / this for this, other in zip(times, other_times, strict=True)]
            click.echo(
                f"| {title} | {median(times) * 1e6:,.0f} | {median(other_times) * 1e6:,.0f} "
                f"| {median(other_times) / median(times):.2f} | {min(speedups):.2f} to {max(speedups):.2f} |"
            )


if __name__ == "__main__":
    main()
