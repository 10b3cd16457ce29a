from collections.abc import Callable
from typing import NewType

Device = NewType("Device", object)
Graph = NewType("Graph", object)

MAX_PARAMS: int
MAX_MAPS: int
MAX_MAP_RANK: int
IMMEDIATE: int
POINTER: int
TENSOR_MAP: int

def open_device(library: str, is_hip: bool, ordinal: int, /) -> Device:
    """Bind to a GPU through the given `libcuda` or `libamdhip64`."""

def load(device: Device, image: bytes, entry: str, shared_bytes: int, /) -> int:
    """Load a cubin or hsaco, and return its function's handle. The image must outlive the function."""

def run(device: Device, launches: bytes, stream: int, /, *addresses: int) -> None:
    """Queue the encoded `launches` on `stream`. Each address is rounded down to 16 bytes, the base for its offsets."""

def capture_graph(device: Device, stream: int, launch: Callable[[], object], /) -> Graph:
    """Call `launch`, and record the work that it queues on `stream` instead of running it."""

def launch_graph(graph: Graph, stream: int, /) -> None:
    """Queue the recorded work on `stream`."""
