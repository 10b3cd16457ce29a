from functools import cache

import pytest
import torch

from tests.kernels.conftest import GPU, get_dispatcher
from tilewire_kernels.ops.attention import cpu
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.dispatch import Dispatcher


@cache
def _make_few_sm_dispatcher(gluon):
    """Return a GPU dispatcher that plans for three SMs, so that small inputs run persistently and unsplit."""
    backend = get_dispatcher("gpu").backend
    target = Target(backend.target.arch, 3, backend.target.overrides)
    schedule = {"gluon": gluon and target.arch == "sm_90"}
    return Dispatcher(backend.with_target(target.with_tuning({"attention.schedule": schedule})))


_GPU_PLANS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu-few-sms", "gpu-portable")]


@pytest.fixture(params=["cpu", "cpu-shards", "interpreter", GPU, *_GPU_PLANS])
def run(request, monkeypatch):
    if request.param == "cpu-shards":  # Shard small inputs as a long decode would be.
        for name, value in {"PAGE_TOKENS": 48, "_LARGE_PAGE_ELEMENTS": 1, "_MAX_SHARDED_Q_LEN": 1000}.items():
            monkeypatch.setattr(cpu, name, value)
        return get_dispatcher("cpu")
    if request.param.startswith("gpu-"):
        return _make_few_sm_dispatcher(gluon=request.param == "gpu-few-sms")
    return get_dispatcher(request.param)


@pytest.fixture
def dtypes(run):
    """The query dtypes to test. Triton's interpreter computes bfloat16 incorrectly."""
    is_interpreted = run.backend.name != "cpu" and run.backend.device.type == "cpu"
    return [torch.float16, torch.float32, *([torch.float16] if is_interpreted else [torch.bfloat16] * 2)]


@pytest.fixture
def max_kv_len(run):
    return 200 if run.backend.device.type == "cpu" else 1200
