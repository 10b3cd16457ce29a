"""`tilewire serve`. Its flags are the fields of `Settings` and `Limits`."""

from typing import Any, get_origin

import click
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from tilewire.settings import Limits, Settings, format_flag
from tilewire_kernels.errors import SpecError

_FIELDS = {name: field for name, field in (Settings.model_fields | Limits.model_fields).items() if name != "limits"}
_METAVARS = {"s": "SECONDS", "preload": "DIR"}


def _make_option(name: str, field: FieldInfo) -> click.Option:
    """Click only collects strings. The pydantic models parse them, and so know which fields were set explicitly."""
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    last_word = name.rpartition("_")[2]
    return click.Option(
        [format_flag(name)],
        is_flag=field.annotation is bool,
        multiple=get_origin(field.annotation) is tuple,
        envvar=f"TILEWIRE_{name.upper()}",
        show_envvar=True,
        metavar=_METAVARS.get(last_word, last_word.upper()),
        help=f"{field.description} [default: {default}]" if default else field.description,
    )


@click.command(params=[_make_option(name, field) for name, field in _FIELDS.items()])
def serve(**flags: Any) -> None:
    """Serve the kernels over HTTP. On a GPU, first compile any that are missing from the pack."""
    from tilewire.logs import configure_logs
    from tilewire.pool.listeners import create_listeners
    from tilewire.pool.supervisor import StartFailed, Supervisor

    settings = _parse_settings({name: value for name, value in flags.items() if value not in (None, (), False)})
    try:
        listeners = create_listeners(settings)
    except OSError as error:
        raise click.ClickException(f"cannot listen: {error.strerror}; choose another --host or --port") from None
    port = listeners[0].getsockname()[1]
    configure_logs()
    try:
        Supervisor(settings, listeners, lambda devices: _print_ready_message(settings, port, devices)).run()
    except StartFailed as error:
        raise click.ClickException(str(error)) from None


def _parse_settings(flags: dict[str, Any]) -> Settings:
    limits = {name: flags.pop(name) for name in Limits.model_fields if name in flags}
    try:
        return Settings.model_validate(flags | {"limits": limits})
    except ValidationError as error:
        cause = SpecError.from_validation(error)
        names = [format_flag(part) for part in cause.field.split(".") if part in _FIELDS]
        raise click.UsageError(": ".join([*names, cause.problem])) from None


def _print_ready_message(settings: Settings, port: int, devices: list[str]) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"{'https' if settings.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    key = ' -H "Authorization: Bearer $TILEWIRE_API_KEY"' if settings.api_key else ""
    click.echo(
        f"Tilewire is ready at {url}, on {', '.join(devices)}. Try:\n\n"
        f"""  curl {url}/v1/reduce{key} -d '{{"x": [[1, 2], [3, 4]], "op": "sum", "dims": [1]}}'\n\n"""
        f"Every route is described at {url}/docs"
    )
