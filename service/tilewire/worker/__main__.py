"""A worker process. torch is imported only once the process is tied to its parent, since that takes seconds."""

import logging
import os

from tilewire.errors import ServiceError
from tilewire.logs import log_event
from tilewire.pool.messages import FatalError
from tilewire.pool.subprocesses import ignore_sigterm, join_parent, receive_start_message
from tilewire_kernels.errors import DeviceError

if __name__ == "__main__":
    supervisor = join_parent()
    ignore_sigterm()
    start, _ = receive_start_message(supervisor)
    try:
        from tilewire.worker.startup import run_worker

        run_worker(supervisor, start)
    except (DeviceError, ServiceError) as error:
        supervisor.send(FatalError(str(error)))
    except Exception as error:
        log_event("worker failed", logging.ERROR, error)
    # A normal exit would wait for a device that may never respond.
    os._exit(1)
