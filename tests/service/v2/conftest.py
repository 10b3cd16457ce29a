import pytest

from tests.service.harness import Service

KEY, OTHER_KEY = "first-key", "second-key"


@pytest.fixture(scope="package")
def shared_memory_service():
    """A service with shared memory on, two keys, and two of each kind of process."""
    flags = ["--allow-shared-memory", "--api-key", f"{KEY},{OTHER_KEY}", "--workers", 2, "--http-workers", 2]
    with Service(*flags, key=KEY) as running:
        yield running
