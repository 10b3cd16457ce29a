"""The Python client. It never imports FastAPI, and imports torch only to create a torch tensor.

Each method builds a `RequestSpec` (requests.py). The session sends it in a coroutine that uses non-blocking sockets.
`Client` and `AsyncClient` differ only in how that coroutine waits (io_drivers.py).
"""

from tilewire.client.clients import AsyncClient, Client
from tilewire.client.operands import Inline, Ref, Step
from tilewire.client.pipeline import Pipeline

__all__ = ["AsyncClient", "Client", "Inline", "Pipeline", "Ref", "Step"]
