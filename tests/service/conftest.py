from contextlib import ExitStack

import pytest

from tests.service.harness import Service, make_fault_environment


@pytest.fixture(scope="session")
def service():
    """One service with default settings, for every test that neither harms it nor needs other flags."""
    with Service() as running:
        yield running


@pytest.fixture
def start_service():
    """Starts services of a test's own, with the flags given. Each takes seconds."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Service(*flags, **options))


@pytest.fixture(scope="session")
def job_log_path(tmp_path_factory):
    """The file in which `low_limit_service` notes the id of each job that it runs."""
    path = tmp_path_factory.mktemp("strained") / "ran"
    path.touch()
    return path


@pytest.fixture(scope="session")
def low_limit_service(job_log_path):
    """A service with low limits and short deadlines, whose worker waits when a request's id says so."""
    sizes = ("--max-body-bytes", "32MiB", "--max-queued-bytes", "48MiB", "--max-output-bytes", "48MiB")
    others = ("--max-json-bytes", "1MiB", "--max-queued-requests", 4, "--stall-timeout-s", 2)
    with Service(*sizes, *others, env=make_fault_environment(job_log_path)) as running:
        yield running
