"""Injects faults into a real worker. Python loads this module at startup when its directory is on PYTHONPATH.

The id of the first request of each batch is appended to the file that TILEWIRE_TEST_JOB_LOG names. The id also selects
the fault: `hold-NAME` blocks until it is removed from that file, `sleep-0.5` takes that many seconds, `bug` raises,
`bad-alloc` fails as a C++ allocation does, `fail-second-attention` does so in that call of a new executable, and
`gpu-fault` breaks the GPU context.
"""

import os
import sys
import time
from pathlib import Path

if "tilewire.worker" in sys.orig_argv:
    from functools import partialmethod
    from itertools import count
    from unittest.mock import Mock, patch

    import torch

    from tilewire.worker.executor import Executor
    from tilewire_kernels.program.executable import Executable

    run_batch, job_log_path = Executor.run_batch, Path(os.environ.get("TILEWIRE_TEST_JOB_LOG", os.devnull))

    bind_call = Executable._bind_call

    def run_batch_with_faults(self, batch):
        request_id = batch[0].request_id
        with job_log_path.open("a") as job_log:
            print(request_id, file=job_log)
        while request_id.startswith("hold-") and request_id in job_log_path.read_text():
            time.sleep(0.01)
        if request_id.startswith("sleep-"):
            time.sleep(float(request_id.split("-")[1]))
        elif request_id == "bug":
            raise ZeroDivisionError
        elif request_id == "bad-alloc":
            raise RuntimeError("std::bad_alloc")
        elif request_id == "gpu-fault":
            torch._assert_async(torch.zeros((), device="cuda"))
        elif request_id == "fail-second-attention":
            with patch.object(Executable, "_bind_call", partialmethod(bind_failing_call, count(1))):
                return run_batch(self, batch)
        return run_batch(self, batch)

    def bind_failing_call(self, attention_numbers, call, addresses):
        if call.cache_format and next(attention_numbers) == 2:
            return Mock(side_effect=RuntimeError("std::bad_alloc"))
        return bind_call(self, call, addresses)

    Executor.run_batch = run_batch_with_faults
