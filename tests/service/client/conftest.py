import asyncio
import secrets
from contextlib import ExitStack

import pytest

from tilewire import AsyncClient, Client


class SyncClientAdapter:
    """Gives `AsyncClient` the blocking interface, so that one test covers both clients."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        return lambda *arguments, **options: self._runner.run(getattr(self._client, name)(*arguments, **options))

    def in_space(self, space):
        return SyncClientAdapter(self._client.in_space(space), self._runner)


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """A client factory, parametrized over the two client classes."""
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())

        def create_client(*arguments, **options):
            is_blocking = request.param == "blocking"
            client = (
                Client(*arguments, **options)
                if is_blocking
                else SyncClientAdapter(AsyncClient(*arguments, **options), runner)
            )
            stack.callback(client.close)
            return client

        yield create_client


@pytest.fixture
def client(connect, service):
    return connect(service.url, space=secrets.token_hex(8))
