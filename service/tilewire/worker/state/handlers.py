"""Runs the jobs of the routes under /v1/tensors and /v1/caches."""

from typing import Any

from tilewire.jobs.state import (
    DeleteResource,
    DescribeCache,
    ForkSource,
    ListNames,
    ReadTensor,
    StoreCache,
    StoreTensor,
    ZeroFill,
)
from tilewire.jobs.validation import check_response_size
from tilewire.worker.context import WorkerContext
from tilewire.worker.request import WorkerRequest
from tilewire.worker.state.store import StateStore
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.paged.format import KVScales, PageFormat
from tilewire_kernels.specs.layout import Layout


def run_state_job(request: WorkerRequest, store: StateStore, context: WorkerContext) -> dict[str, Any] | None:
    """Run a job of `jobs/state.py`, and return the response's metadata."""
    space = request.space
    match request.job:
        case StoreTensor(name, content, ttl_s):
            data = store.create_tensor(space, name, Layout.dense(content.dtype, content.shape)).data
            if isinstance(content, ZeroFill):
                data.zero_()
            else:
                data.copy_(context.transfers.upload_tensors(request, [content])[0])
            store.tensors.set_ttl(space, name, ttl_s)
            return store.tensors.describe_entry(space, name)
        case ReadTensor(name, as_text):
            tensor = store.tensors.get_entry(space, name)
            check_response_size({name: tensor.layout}, context.limits, as_text)
            request.reserve_outputs({name: tensor.layout})
            context.transfers.download_tensor(request, name, tensor.data)
            return None
        case StoreCache(name, content, ttl_s):
            if not isinstance(content, ForkSource):
                if content.layers > context.limits.max_steps:
                    hint = context.limits.format_limit_hint("max_steps")
                    raise SpecError("layers", f"got {content.layers}, and an append takes one step for each; {hint}")
                v_head_dim = content.v_head_dim or content.head_dim
                format = PageFormat(content.kv_heads, content.head_dim, v_head_dim, content.dtype, content.layers)
                store.create_cache(space, name, format, KVScales(content.k_scale, content.v_scale))
            elif (source := store.caches.get_entry(space, content.fork)) and name != content.fork:
                store.caches.discard_entry(space, name)  # First, so that a replacement needs no more quota.
                store.caches.add_entry(space, name, source.fork_cache())
            store.caches.set_ttl(space, name, ttl_s)
            return store.caches.describe_entry(space, name)
        case DescribeCache(name):
            return store.caches.describe_entry(space, name)
        case DeleteResource(kind, name):
            store.get_table(kind).delete_entry(space, name)
            return {"deleted": name}
        case ListNames(kind):
            table = store.get_table(kind)
            return {f"{kind}s": [table.describe_entry(space, name) for name in sorted(table.get_entries(space))]}
    raise TypeError(f"there is no handler for the job {type(request.job).__name__}")
