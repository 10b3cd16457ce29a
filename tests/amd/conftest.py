import os
import shutil
from functools import cache

import pytest

from tests.amd.emulator.binary import OBJDUMP
from tilewire_kernels.runtime.dispatch import Dispatcher

EMULATED_ARCHS = os.environ.get("EMULATE", "gfx942").split()
"""The architectures that run every test. The emulator also supports gfx90a and gfx950, which otherwise run a sample."""


def require_installed(is_installed, description):
    """Skip the test if an external dependency is missing. In CI, fail it."""
    if not is_installed:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs {description}, which .ci/install installs"
        )


@pytest.fixture(scope="session")
def llvm():
    require_installed(shutil.which(OBJDUMP), "LLVM 22")


@cache
def get_dispatcher(arch):
    """Return a dispatcher that runs operations through the planner, extension, fake runtime and emulator."""
    from tests.amd.fake_hip import EmulatedBackend, make_small_target

    return Dispatcher(EmulatedBackend(make_small_target(arch)))


@pytest.fixture(params=EMULATED_ARCHS)
def emulated(llvm, request):
    return get_dispatcher(request.param)
