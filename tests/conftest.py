import os

import pytest
from hypothesis import HealthCheck, settings

# Tests run in parallel, and PyTorch's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this as it is imported, and parts of torch import it while tests are still being collected.
os.environ["TRITON_INTERPRET"] = "1"
# huggingface_hub's HTTP client passes this timeout to epoll, and raises OverflowError if it exceeds 2^31 milliseconds.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
