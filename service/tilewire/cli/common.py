"""Options shared by the subcommands."""

import re

import click

device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda", "rocm"], case_sensitive=False),
    default="auto",
    show_default=True,
    envvar="TILEWIRE_DEVICE",
    show_envvar=True,
    help="auto uses a GPU if there is one, and otherwise the CPU.",
)


def _validate_pattern(context: click.Context, parameter: click.Parameter, pattern: str) -> str:
    try:
        return re.compile(pattern.strip()).pattern
    except re.error as error:
        raise click.BadParameter(f"{pattern!r} is not a regular expression: {error}") from None


pattern_argument = click.argument("pattern", default="", callback=_validate_pattern)
