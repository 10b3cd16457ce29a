"""`run` calls an operation on each backend in turn: `run("reduce", x=x.to(run.backend.device), op="sum")`."""

from functools import cache

import pytest
import torch

from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.devices import open_backend
from tilewire_kernels.runtime.dispatch import Dispatcher

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@cache
def get_dispatcher(kind):
    if kind == "interpreter":
        from tests.kernels.interpreter import make_interpreter_backend

        # With 4 compute units, small inputs get the plans that large inputs get on a real GPU.
        return Dispatcher(make_interpreter_backend(Target.from_arch("gfx942", sm_count=4)))
    return Dispatcher(open_backend(torch.device("cuda", 0) if kind == "gpu" else torch.device("cpu")))


@pytest.fixture(params=["cpu", "interpreter", GPU])
def run(request):
    return get_dispatcher(request.param)


@pytest.fixture(params=["cpu", GPU])
def run_natively(request):
    """For bfloat16 and for large inputs, which the interpreter cannot run."""
    return get_dispatcher(request.param)


@pytest.fixture(params=[GPU])
def run_on_gpu(request):
    return get_dispatcher(request.param)
