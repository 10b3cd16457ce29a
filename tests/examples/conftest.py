import uuid

import pytest
from huggingface_hub import snapshot_download

import tilewire
from tests.amd.conftest import require_installed
from tests.examples.capture import MODEL_NAME
from tests.service.conftest import service, start_service

__all__ = ["service", "start_service"]


@pytest.fixture(scope="session")
def downloaded_model():
    try:
        snapshot_download(MODEL_NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    except OSError as error:
        require_installed(False, f"{MODEL_NAME} from Hugging Face ({error})")


@pytest.fixture
def client(service):
    """A client with a unique space. The test must delete every cache that it creates."""
    with tilewire.Client(service.url, space=uuid.uuid4().hex) as client:
        yield client
        assert client.list_caches() == {"caches": []}
