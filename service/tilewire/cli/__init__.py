"""The `tilewire` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

from typing import Any

import click

from tilewire.cli.bench import bench
from tilewire.cli.build import build
from tilewire.cli.check import check
from tilewire.cli.serve import serve
from tilewire.cli.tune import tune
from tilewire.errors import ServiceError
from tilewire_kernels.errors import DeviceError


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (DeviceError, ServiceError) as error:  # The message says what to fix, so a traceback would not help.
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Group, commands=[serve, build, check, bench, tune], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="tilewire")
def main() -> None:
    """Fused attention, reduction and copy kernels on tensors sent over HTTP."""
