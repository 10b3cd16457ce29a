"""Opens a worker's device, reports ready, and runs its loop."""

import gc
import os
import sys
import threading
from typing import Any

import torch

from tilewire.metrics.families import open_registry
from tilewire.metrics.gpu_monitor import GpuInfo, watch_gpu
from tilewire.packs import complete_pack
from tilewire.pool.channel import Channel
from tilewire.pool.messages import StartWorker, WorkerReady
from tilewire.worker.context import WorkerContext
from tilewire.worker.host_backend import HostBackend
from tilewire.worker.host_memory import limit_process_memory, trim_heap_periodically
from tilewire.worker.loop import WorkerLoop
from tilewire.worker.name_registry import NameRegistry
from tilewire.worker.state.preload import preload_tensors
from tilewire.worker.state.store import StateStore
from tilewire.worker.transfers.base import Transfers
from tilewire.worker.transfers.cpu import CpuTransfers
from tilewire.worker.transfers.gpu import GpuTransfers
from tilewire.worker.write_order import WriteOrder
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.runtime.backend import Backend
from tilewire_kernels.runtime.devices import choose_device, describe_device, get_gpu_target, open_backend
from tilewire_kernels.runtime.gpu import GpuBackend

_SHARED_SCRATCH_BYTES = 32 << 20


def run_worker(supervisor: Channel, start: StartWorker) -> None:
    torch.set_grad_enabled(False)
    settings, worker_index, device = start.settings, start.worker_index, choose_device(start.settings.device)
    transfers: Transfers
    backend: Backend
    if device.type == "cpu":
        worker_count, transfers = settings.workers or 1, CpuTransfers()
        backend = HostBackend(thread_count=max(torch.get_num_threads() // worker_count, 1))
        threading.Thread(target=trim_heap_periodically, daemon=True).start()
        limit_process_memory(worker_count)
    else:
        worker_count = settings.workers or torch.cuda.device_count()
        device = torch.device(device.type, worker_index % torch.cuda.device_count())
        torch.cuda.set_device(device)
        target = get_gpu_target(device)
        complete_pack(Pack(target.arch), target)
        transfers, backend = GpuTransfers(device), open_backend(device, may_compile=False)
        assert isinstance(backend, GpuBackend)
        backend.shared_scratch = torch.empty(_SHARED_SCRATCH_BYTES, dtype=torch.uint8, device=device)
    metrics_descriptor = supervisor.descriptors.popleft()
    if worker_index == device.index:  # The first of the workers on a GPU monitors it.
        gpu = GpuInfo(backend.name, device.index, _get_pci_address(device))
        watch_gpu(gpu, metrics_descriptor, start.metrics_row).detach()
    context = WorkerContext(
        backend=backend,
        transfers=transfers,
        settings=settings,
        limits=settings.limits.with_backend_defaults(backend.name),
        worker_index=worker_index,
        worker_count=worker_count,
        name_registry=NameRegistry(supervisor, start.lost),
        metrics=open_registry(metrics_descriptor, start.metrics_row),
    )
    store = StateStore(context)
    if settings.preload:
        preload_tensors(store, context, settings.preload, start.preloaded)
    loop = WorkerLoop(supervisor, context, store, WriteOrder(supervisor, start.epochs))
    gc.freeze()  # A full collection would otherwise traverse all of torch in the middle of a request.
    details = {
        "torch": str(torch.__version__),
        "triton_imported": "triton" in sys.modules,
        "max_resident_bytes": store.quota.limit,
    }
    supervisor.send(
        WorkerReady(worker_index, worker_count, os.getpid(), describe_device(device), backend.name, details)
    )
    loop.run_forever()


def _get_pci_address(device: torch.device) -> str:
    properties: Any = torch.cuda.get_device_properties(device)
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
