"""The interface between a route's formats and the dispatcher: a request parser and a response encoder.

Both are pure functions of picklable values, so their results can be cached, and long JSON can be handled in a
subprocess.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewire.jobs.types import Job
from tilewire.wire import json_format
from tilewire.wire.exchange import Headers
from tilewire.wire.tensors import HostTensor


class Request(NamedTuple):
    """A request without the bytes of its binary tensors. `head` is the part of the body that precedes them."""

    path_parameters: tuple[str, ...]
    query: bytes
    accept: bytes
    head: bytes
    body_length: int


class HttpResponse(NamedTuple):
    """The body is `head`, followed by the bytes of the output tensors `tensor_names`. `headers` holds whole lines."""

    head: bytes
    headers: bytes = json_format.CONTENT_TYPE
    tensor_names: Sequence[str] = ()


Encoder = Callable[[Mapping[str, HostTensor], Any], HttpResponse]
"""Takes the output tensors and the worker's metadata."""


class ParsedRequest(NamedTuple):
    """`encodes_text` says whether `encode` reads tensor elements, as JSON does. If not, its result can be reused."""

    job: Job
    encode: Encoder
    encodes_text: bool = False
    timeout_s: float | None = None


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A route that runs a job on a worker. `op` is its label in the metrics, one of `metrics.families.OPS`."""

    op: str
    parse: Callable[[Request], ParsedRequest]
    get_head_length: Callable[[Headers, memoryview], int]
    get_tensor_start: Callable[[Headers], int] | None = None
    """The offset of the tensors in the body, if the headers give it. The body is then placed so as to align them."""
    mask_head: Callable[[bytes], tuple[bytes, Callable[[bytes], bytes] | None]] | None = None
    """Blanks a field that is only echoed, for the parse cache. Returns a function that restores it in the response."""
