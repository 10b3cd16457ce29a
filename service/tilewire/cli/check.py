"""`tilewire check`."""

import click

from tilewire.cli.common import device_option


@click.command()
@device_option
def check(device: str) -> None:
    """Run every kernel family on this machine against a float64 reference."""
    import torch

    from tilewire_kernels.bench.runner import find_cases
    from tilewire_kernels.runtime.devices import choose_device, describe_device, open_backend
    from tilewire_kernels.runtime.dispatch import Dispatcher

    torch_device = choose_device(device)
    dispatcher = Dispatcher(open_backend(torch_device))
    click.echo(f"{describe_device(torch_device)}, torch {torch.__version__}")
    if torch_device.type == "cpu" and device == "auto":
        click.echo("torch finds no GPU. To use one, install torch's CUDA or ROCm build and check the driver.")
    cases, failure_count = find_cases("checks", torch_device), 0
    for case in cases:
        instance = case.prepare()
        error = instance.error(instance.run_tilewire(dispatcher))
        passed = error <= instance.tolerance
        failure_count += not passed
        verdict = "ok" if passed else "WRONG"
        click.echo(
            f"{verdict:<6}{case.group + ' ' + case.name:<60} error {error:.1e} of {instance.tolerance:.1e} allowed"
        )
    if failure_count:
        raise click.ClickException(
            f"{failure_count} of {len(cases)} checks failed. Serve with --device cpu, not this device, until they "
            "pass; remove any table that `tilewire tune` wrote, and report this output."
        )
    click.echo(f"All {len(cases)} checks passed.")
