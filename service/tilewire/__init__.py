"""Fused attention, reduction and copy kernels on tensors sent over HTTP.

The client is imported on first use, so that it does not slow the startup of the service's processes or the CLI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewire import errors
    from tilewire.client import AsyncClient, Client, Inline, Pipeline, Ref

__all__ = ["AsyncClient", "Client", "Inline", "Pipeline", "Ref", "errors"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "errors":
        return import_module("tilewire.errors")
    globals()[name] = value = getattr(import_module("tilewire.client"), name)
    return value
