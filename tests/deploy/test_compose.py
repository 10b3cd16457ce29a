"""The compose files, as Docker Compose itself reads them. Running them needs a Docker engine."""

import json
from pathlib import Path

import pytest
import yaml

from tests.deploy.external_tools import DEPLOY, ROOT, run_program

SECRETS = {"TILEWIRE_API_KEY": "a-key", "GRAFANA_PASSWORD": "a-password"}


def run_compose_config(*files, **options):
    flags = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *files)]
    return run_program("docker-compose", *flags, "config", "--format=json", **options)


def get_host_path(service, path):
    """Return the host file that is mounted at `path` in the container."""
    [mount] = [mount for mount in service["volumes"] if Path(path).is_relative_to(mount["target"])]
    return mount["source"] / Path(path).relative_to(mount["target"])


@pytest.mark.parametrize("device", ["rocm", "cuda", "cpu"])
def test_each_device_gets_its_image_and_its_hardware(device):
    files = [] if device == "rocm" else [f"compose.{device}.yaml"]
    services = json.loads(run_compose_config(*files, env=SECRETS))["services"]
    tilewire = services["tilewire"]
    assert tilewire["build"]["context"] == str(ROOT)
    assert tilewire["build"].get("args", {}).get("DEVICE", "rocm") == device
    device_paths = [mapping["source"] for mapping in tilewire.get("devices", [])]
    assert device_paths == (["/dev/kfd", "/dev/dri"] if device == "rocm" else [])
    assert ("gpus" in tilewire) == (device == "cuda")
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    assert secret in run_compose_config(env=SECRETS | {secret: ""}, status=1)


def test_prometheus_and_grafana_are_provisioned():
    services = json.loads(run_compose_config(env=SECRETS))["services"]

    def read_mounted_yaml(service, path):
        return yaml.safe_load(get_host_path(services[service], path).read_text())

    def get_address(service):
        return f"{service}:{services[service]['ports'][0]['target']}"

    [job] = read_mounted_yaml("prometheus", "/etc/prometheus/prometheus.yml")["scrape_configs"]
    [source] = read_mounted_yaml("grafana", "/etc/grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    [provider] = read_mounted_yaml("grafana", "/etc/grafana/provisioning/dashboards/tilewire.yaml")["providers"]
    assert job["static_configs"] == [{"targets": [get_address("tilewire")]}]
    assert source["url"] == f"http://{get_address('prometheus')}"
    assert read_mounted_yaml("grafana", f"{provider['options']['path']}/tilewire.json")["title"] == "Tilewire"
