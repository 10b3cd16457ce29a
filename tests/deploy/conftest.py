import shutil
import tomllib

import pytest

from tests.deploy.external_tools import ROOT, run_program


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory):
    """A directory with every wheel needed to build and install the project without an index."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = [
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
        *project["project"]["optional-dependencies"]["compiler"],
    ]
    directory = tmp_path_factory.mktemp("wheelhouse")
    run_program("pip", "download", "--only-binary", ":all:", "--dest", directory, *requirements)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree, without the files that git ignores."""
    directory = tmp_path_factory.mktemp("checkout")
    for name in run_program("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    return directory
