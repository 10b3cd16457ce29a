"""The Dockerfile, built by buildah over substitutes for the two images that it pulls.

Debian with conda-forge's Python replaces the Python image, and PyPI's build of PyTorch replaces the ROCm build.
"""

import json
import os
import shutil
import sysconfig
from functools import partial

import pytest

from tests.amd.conftest import require_installed
from tests.deploy.external_tools import ROOT, assert_reduce_works, find_free_port, run_program, run_server
from tilewire_kernels.planning.target import ARCHITECTURES

KEY = "a-key"
ONE_VARIANT = """
_list_all = list_variants
list_variants = lambda target: [variant for variant in _list_all(target) if ".copy." in variant.module][:1]
"""
AMDSMI = """
amdsmi_init = lambda: None
amdsmi_get_processor_handle_from_bdf = lambda address: print(open("/opt/rocm/lib/libamd_smi.so").read())
"""
OPEN_SENSORS_SCRIPT = "from tilewire.metrics import gpu_monitor; gpu_monitor._open_amdsmi_sensors('0000:c5:00.0')"
CHECK_PACKS_SCRIPT = """
import importlib.util, os
from tilewire.packs import complete_pack
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.pack.tuned import load_pack_target
assert not importlib.util.find_spec("triton")
for arch in os.listdir(os.environ["TILEWIRE_PACK_DIR"]):
    complete_pack(Pack(arch), load_pack_target(Pack(arch)))
    print(arch)
"""


def list_targets(vendor):
    return {name for name, architecture in ARCHITECTURES.items() if architecture.vendor == vendor}


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """The flags that keep buildah's images apart from the user's."""
    require_installed(os.geteuid() == 0, "root")
    directory = tmp_path_factory.mktemp("buildah")
    flags = ["--root", directory / "images", "--runroot", directory / "state"]
    yield flags
    run_program("buildah", *flags, "rm", "--all")
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def buildah(storage):
    return partial(run_program, "buildah", *storage, env={"BUILDAH_ISOLATION": "chroot"})


@pytest.fixture(scope="module")
def fake_base_images(buildah, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base-images")
    base, rocm = directory / "base", directory / "rocm"
    run_program("mmdebstrap", "--variant=apt", "--include=passwd", "bookworm", base)
    python = ["--channel=conda-forge", f"python={sysconfig.get_python_version()}"]
    run_program(
        "micromamba", "create", "--yes", "--prefix", base / "opt/python", "--relocate-prefix=/opt/python", *python
    )
    (base / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheelhouse\n")
    (rocm / "opt/rocm-7/share/amd_smi/amdsmi").mkdir(parents=True)
    (rocm / "opt/rocm-7/share/amd_smi/amdsmi/__init__.py").write_text(AMDSMI)
    (rocm / "opt/rocm-7/lib").mkdir()
    (rocm / "opt/rocm-7/lib/libamd_smi.so.26").write_text("fake library")
    (rocm / "opt/rocm-7/lib/libamd_smi.so").symlink_to("libamd_smi.so.26")
    (rocm / "opt/rocm").symlink_to("/opt/rocm-7")
    for tree in (base, rocm):
        container = buildah("from", "scratch").strip()
        buildah("copy", container, tree, "/")
        buildah("config", "--env", "PATH=/opt/python/bin:/usr/sbin:/usr/bin", container)
        buildah("commit", "--rm", container, tree.name)
    shutil.rmtree(directory)
    return ["--build-arg=BASE_IMAGE=localhost/base", "--build-arg=ROCM_IMAGE=localhost/rocm"]


@pytest.fixture(scope="module")
def build(buildah, fake_base_images, checkout, wheelhouse):
    # Complete packs take many minutes, and other tests build them.
    with (checkout / "kernels/tilewire_kernels/pack/variant_registry.py").open("a") as registry_file:
        registry_file.write(ONE_VARIANT)
    flags = [*fake_base_images, f"--volume={wheelhouse}:/wheelhouse:ro"]
    flags += ["--pull-never", "--format=docker"]  # OCI's format has no health check.
    return lambda tag, *extra_flags: buildah("build", "--tag", tag, *flags, *extra_flags, checkout)


@pytest.fixture(scope="module")
def config(buildah, build):
    """The configuration of the default image."""
    build("tilewire")
    return json.loads(buildah("inspect", "tilewire"))["Docker"]["config"]


@pytest.fixture(scope="module")
def make_run_arguments(buildah, storage, config):
    """Returns buildah's arguments to run a command in the default image, with the given environment variables."""
    container = buildah("from", "--pull-never", "tilewire").strip()

    def make_arguments(*command, **variables):
        settings = [f"--env={name}={value}" for name, value in variables.items()]
        return [*storage, "run", "--isolation=chroot", *settings, container, "--", *command]

    return make_arguments


def test_hadolint_finds_nothing():
    assert run_program("hadolint", "--failure-threshold", "style", ROOT / "Dockerfile") == ""


def test_the_image_serves_and_its_health_check_passes(make_run_arguments, config):
    port = find_free_port()
    variables = {"TILEWIRE_HOST": "127.0.0.1", "TILEWIRE_PORT": port, "TILEWIRE_API_KEY": KEY, "TILEWIRE_DEVICE": "cpu"}
    health_check = partial(run_program, "buildah", *make_run_arguments(*config["Healthcheck"]["Test"][1:], **variables))
    assert "ConnectionRefusedError" in health_check(status=1)
    command = make_run_arguments(*config["Entrypoint"], *config["Cmd"], **variables)
    with run_server("buildah", *command, port=port, ready_path="/readyz") as http:
        assert_reduce_works(http, headers={"Authorization": f"Bearer {KEY}"})
        assert "ready" in health_check()


def test_the_image_has_no_api_key_and_does_not_fall_back_to_the_cpu(make_run_arguments, config):
    assert not [setting for setting in config["Env"] if "KEY" in setting]
    errors = run_program(
        "buildah", *make_run_arguments("tilewire", "serve", TILEWIRE_HOST="127.0.0.1", TILEWIRE_PORT=0), status=1
    )
    assert "asked for rocm" in errors


def test_the_image_has_the_packs_and_amdsmi_but_no_compiler_and_no_root(make_run_arguments):
    assert set(run_program("buildah", *make_run_arguments("python", "-c", CHECK_PACKS_SCRIPT)).split()) == list_targets(
        "rocm"
    )
    assert run_program("buildah", *make_run_arguments("python", "-c", OPEN_SENSORS_SCRIPT)) == "fake library\n"
    assert (
        run_program("buildah", *make_run_arguments("sh", "-c", "command -v cc || command -v gcc || id -u")) == "10001\n"
    )


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_other_devices_get_their_own_packs(buildah, build, device):
    """Only the stage that differs is built."""
    build(device, f"--build-arg=DEVICE={device}", "--target=device")
    settings = dict(line.split("=", 1) for line in json.loads(buildah("inspect", device))["Docker"]["config"]["Env"])
    assert (settings["TILEWIRE_DEVICE"], set(settings["BUILD_TARGETS"].split())) == (device, list_targets(device))
