"""Defines every metric. Label values come from the fixed sets here, never from a client's input."""

from tilewire.errors import ServiceError
from tilewire.metrics.shared_registry import MetricFamily, SharedMetricsRegistry
from tilewire.settings import MAX_WORKERS
from tilewire_kernels.ops import OPERATIONS

SUPERVISOR_ROW = 0
HTTP_ROWS = range(1, 1 + MAX_WORKERS)
WORKER_ROWS = range(HTTP_ROWS.stop, HTTP_ROWS.stop + MAX_WORKERS)

OPS = (*OPERATIONS, "pipeline", "tensors", "caches", "other")
CLIENT_DISCONNECTED = 499
"""The status recorded when the client disconnects before the response, as in nginx."""
STATUSES = sorted({200, CLIENT_DISCONNECTED, 500, *(error.status for error in ServiceError.__subclasses__())})
STAGES = ("receive", "queue", "upload", "kernel", "download", "send")
KINDS = ("tensor", "cache")
_INDICES = tuple(map(str, range(MAX_WORKERS)))
_LATENCY_BUCKETS = tuple(float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5))

REQUESTS = MetricFamily(
    "counter", "tilewire_requests_total", "Completed requests.", {"op": OPS, "status": [*map(str, STATUSES)]}
)
REQUEST_DURATION = MetricFamily(
    "histogram",
    "tilewire_request_duration_seconds",
    "Time from a request's headers to the end of its response.",
    {"op": OPS},
    _LATENCY_BUCKETS,
)
STAGE_DURATION = MetricFamily(
    "histogram",
    "tilewire_stage_duration_seconds",
    "Time that successful requests spent in each stage.",
    {"op": OPS, "stage": STAGES},
    _LATENCY_BUCKETS,
)
RECEIVED_BYTES = MetricFamily(
    "counter", "tilewire_received_bytes_total", "Body bytes of successful requests.", {"op": OPS}
)
SENT_BYTES = MetricFamily("counter", "tilewire_sent_bytes_total", "Response bytes of successful requests.", {"op": OPS})

ACTIVE_REQUESTS = MetricFamily("gauge", "tilewire_active_requests", "Requests in progress.")
QUEUE_DEPTH = MetricFamily("gauge", "tilewire_queue_depth", "Jobs queued or running on a worker.", {"worker": _INDICES})
QUEUED_BYTES = MetricFamily("gauge", "tilewire_queued_bytes", "Memory used by the bodies of active requests.")

BATCH_SIZE = MetricFamily(
    "histogram", "tilewire_batch_size", "Requests that ran in one launch.", {"op": OPS}, [1 << n for n in range(9)]
)
GRAPH_LAUNCHES = MetricFamily("counter", "tilewire_graph_launches_total", "Batches that ran as a CUDA or HIP graph.")
KERNEL_SECONDS = MetricFamily(
    "counter", "tilewire_kernel_seconds_total", "Time in kernels, counted once per batch.", {"op": OPS}
)
KERNEL_FLOPS = MetricFamily("counter", "tilewire_kernel_flops_total", "FLOPs required by requests.", {"op": OPS})
KERNEL_BYTES = MetricFamily(
    "counter", "tilewire_kernel_bytes_total", "Bytes of kernel inputs and outputs.", {"op": OPS}
)

_RESIDENT_LABELS = {"worker": _INDICES, "kind": KINDS}
RESIDENT_BYTES = MetricFamily("gauge", "tilewire_resident_bytes", "Memory used by resident state.", _RESIDENT_LABELS)
RESIDENT_NAMES = MetricFamily("gauge", "tilewire_resident_names", "Resident tensors and caches.", _RESIDENT_LABELS)
RESIDENT_LIMIT = MetricFamily(
    "gauge", "tilewire_resident_limit_bytes", "The memory limit for resident state.", {"worker": _INDICES}
)

WORKER_UP = MetricFamily("gauge", "tilewire_worker_up", "1 while a worker is ready, else 0.", {"worker": _INDICES})
RESTARTS = MetricFamily("counter", "tilewire_restarts_total", "Processes that failed.", {"process": ("worker", "http")})

GPU_UTILIZATION = MetricFamily(
    "gauge", "tilewire_gpu_utilization_ratio", "The fraction of time that a GPU is busy.", {"gpu": _INDICES}
)
GPU_MEMORY_USED = MetricFamily("gauge", "tilewire_gpu_memory_used_bytes", "GPU memory in use.", {"gpu": _INDICES})
GPU_MEMORY_TOTAL = MetricFamily("gauge", "tilewire_gpu_memory_total_bytes", "Total GPU memory.", {"gpu": _INDICES})
GPU_POWER = MetricFamily("gauge", "tilewire_gpu_power_watts", "GPU power draw.", {"gpu": _INDICES})


def open_registry(descriptor: int, row: int) -> SharedMetricsRegistry:
    families = [value for value in globals().values() if isinstance(value, MetricFamily)]
    return SharedMetricsRegistry(families, descriptor, WORKER_ROWS.stop, row)
