"""`tilewire tune`."""

import re
from importlib.util import find_spec

import click

from tilewire.cli.common import pattern_argument


@click.command()
@pattern_argument
def tune(pattern: str) -> None:
    """Find the fastest tile sizes for this GPU, and use them from now on.

    PATTERN, a regular expression such as "attention", selects the tuning entries to try. The others keep their values.
    """
    from tilewire_kernels.bench.runner import find_cases
    from tilewire_kernels.bench.tune import Trial, Tuner
    from tilewire_kernels.ops import import_op_module
    from tilewire_kernels.pack import tuned
    from tilewire_kernels.pack.store import TRITON_VERSION, Pack
    from tilewire_kernels.planning.target import Target
    from tilewire_kernels.runtime.devices import choose_device, describe_device, open_backend
    from tilewire_kernels.runtime.gpu import GpuBackend

    entries = {
        key: configs for key, configs in tuned.list_candidates().items() if re.search(pattern, key, re.IGNORECASE)
    }
    if not entries:
        raise click.UsageError(f"no entry matches {pattern!r}; the entries are {', '.join(tuned.list_candidates())}")
    device = choose_device()
    backend = open_backend(device)
    if not isinstance(backend, GpuBackend):
        raise click.ClickException("torch finds no GPU here, and the CPU backend has nothing to tune")
    if find_spec("triton") is None:
        raise click.ClickException(f"tuning compiles kernels; run: pip install triton=={TRITON_VERSION}")

    click.echo(describe_device(device))
    pack = Pack(backend.target.arch)
    tuner = Tuner(backend.with_target(Target.from_arch(pack.arch, backend.target.sm_count)), pack, click.echo)
    trials = [Trial(key, config) for key, configs in entries.items() for config in configs]
    operations = dict.fromkeys(key.partition(".")[0] for key in entries)
    cases = [case for name in operations for case in import_op_module(name, "cases").list_benchmarks(device)]
    tuner.time_trials(trials, cases)
    existing_table = {key: config for key, config in tuned.read_tuning_table(pack).items() if key not in entries}
    table = tuner.select_configs(trials, find_cases("checks", device), existing_table)
    for trial in trials:
        speedup_text = (
            f"{trial.mean_speedup:.2f}x on {len(trial.speedups)} cases" if trial.speedups else "changes no benchmark"
        )
        values = " ".join(f"{name}={value}" for name, value in trial.config.items())
        marker = "*" if table.get(trial.entry) == trial.config else " "
        click.echo(f"{marker} {trial.entry:<32}{values:<64} {trial.rejection_reason or speedup_text}")
    tuned.write_tuning_table(pack, table)
    click.echo(f"Wrote the choices marked * to {tuned.get_table_path(pack)}. Delete that file to undo them.")
