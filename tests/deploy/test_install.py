"""The project, installed outside its checkout."""

import shutil
import sys
import tarfile

import pytest

from tests.deploy.external_tools import ROOT, assert_reduce_works, find_free_port, run_program, run_server


@pytest.fixture(scope="module")
def offline(wheelhouse):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheelhouse)}


@pytest.fixture(scope="module")
def dist(checkout, offline, tmp_path_factory):
    """An sdist, and the wheel that `build` makes from that alone."""
    directory = tmp_path_factory.mktemp("dist")
    run_program(sys.executable, "-m", "build", "--outdir", directory, checkout, env=offline)
    return directory


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    run_program(sys.executable, "-m", "venv", directory)
    yield directory
    shutil.rmtree(directory)


def test_the_sdist_contains_the_c_sources(dist):
    [sdist] = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        sources = {name.partition("/")[2] for name in archive.getnames() if "/csrc/" in name}
    assert sources == {str(path.relative_to(ROOT)) for path in (ROOT / "kernels/csrc").iterdir()}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(source, dist, checkout, venv, offline, tmp_path):
    if source == "wheel":
        [requirement] = dist.glob("*-abi3-*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
            run_program("git", *identity, *command, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    # The second install finds the dependencies there, which saves unpacking torch again.
    run_program(venv / "bin/pip", "uninstall", "--yes", "tilewire")
    run_program(venv / "bin/pip", "install", "--no-compile", requirement, env=offline)

    extension = "import tilewire_kernels._launcher as module; print(module.__file__)"
    assert run_program(venv / "bin/python", "-c", extension, cwd=tmp_path).startswith(str(venv))
    port = find_free_port()
    with run_server(
        venv / "bin/tilewire", "serve", "--port", port, port=port, ready_path="/readyz", cwd=tmp_path
    ) as http:
        assert_reduce_works(http)
        assert http.get("/dashboard").status_code == 200
