"""The Helm chart. test_proxy.py runs the proxy that it configures."""

import json

import kubernetes_validate
import pytest
import yaml

from tests.deploy.chart import CHART, render_chart, render_proxy_config
from tests.deploy.external_tools import DEPLOY, run_program
from tests.service.harness import Service

MONITORED = {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}}
WORKLOADS = ("StatefulSet", "Deployment")
VALUES = {
    "default": {},
    "replicas": {"replicas": 3, "monitoring": MONITORED, "settings": {"max_resident_bytes": "1GiB"}},
    "autoscaled": {"autoscaling": {"enabled": True}, "gpu": {"resource": "nvidia.com/gpu", "count": 8}},
    "cpu": {
        "gpu": {"count": 0},
        "volumes": [{"name": "corpus", "persistentVolumeClaim": {"claimName": "corpus"}}],
        "volumeMounts": [{"name": "corpus", "mountPath": "/corpus"}],
    },
}


def get_pod_spec(resources):
    return resources["StatefulSet", "tilewire"]["spec"]["template"]["spec"]


def select_workloads(resources, selector):
    """Return the workloads whose pod labels match `selector`."""
    workloads = {key: manifest["spec"]["template"] for key, manifest in resources.items() if key[0] in WORKLOADS}
    return [name for (_, name), pods in workloads.items() if selector.items() <= pods["metadata"]["labels"].items()]


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_the_chart_lints_and_validates(values):
    run_program("helm", "lint", "--strict", CHART, "--values=-", input=yaml.safe_dump(values))
    for resource in render_chart(values).values():
        # The Prometheus Operator's kinds are not in Kubernetes' schemas.
        if not resource["apiVersion"].startswith("monitoring.coreos.com/"):
            for version in ("1.27", "1.36"):
                kubernetes_validate.validate(resource, version, strict=True)


def test_the_validator_rejects_a_misspelled_field():
    resources = render_chart({})
    get_pod_spec(resources)["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resources["StatefulSet", "tilewire"], "1.36", strict=True)


@pytest.mark.parametrize(
    ("values", "limits", "entry_workload"),
    [
        ("default", {"amd.com/gpu": 1}, "tilewire"),
        ("replicas", {"amd.com/gpu": 1}, "tilewire-proxy"),
        ("autoscaled", {"nvidia.com/gpu": 8}, "tilewire-proxy"),
        ("cpu", None, "tilewire"),
    ],
)
def test_replicas_get_their_gpus_and_several_get_a_proxy(values, limits, entry_workload):
    resources = render_chart(VALUES[values])
    assert get_pod_spec(resources)["containers"][0]["resources"].get("limits") == limits
    assert select_workloads(resources, resources["Service", "tilewire"]["spec"]["selector"]) == [entry_workload]
    assert select_workloads(resources, resources["Service", "tilewire-replicas"]["spec"]["selector"]) == ["tilewire"]
    assert ("replicas" in resources["StatefulSet", "tilewire"]["spec"]) == (values != "autoscaled")


@pytest.mark.parametrize(("values", "last"), [("replicas", 2), ("autoscaled", 7)])
def test_the_proxy_config_lists_every_replica(values, last, tmp_path):
    configuration = render_proxy_config(VALUES[values])
    assert f" tilewire-{last}.tilewire-replicas.ml.svc.cluster.local:8000 " in configuration
    assert f"tilewire-{last + 1}." not in configuration
    (tmp_path / "haproxy.cfg").write_text(configuration)
    run_program("haproxy", "-c", "-f", tmp_path / "haproxy.cfg")  # A configuration check does not resolve names.


def test_a_service_takes_the_pod_s_variables_and_answers_its_probes():
    settings = {"max_resident_bytes": 100_000_000, "max-body-bytes": "1 MiB", "access_log": True}
    spec = get_pod_spec(render_chart({"settings": settings, "drainTimeoutSeconds": 40}))
    [container] = spec["containers"]
    key, *plain = container["env"]
    assert key["valueFrom"] == {"secretKeyRef": {"name": "tilewire", "key": "api-key"}}
    assert spec["terminationGracePeriodSeconds"] > 40 + int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert spec["enableServiceLinks"] is False
    variables = {variable["name"]: variable["value"] for variable in plain} | {key["name"]: "a-key"}
    with Service(env=variables) as service:
        for probe in ("livenessProbe", "readinessProbe"):
            assert service.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert service.http.get("/v1/info").status_code == 401
        limits = service.http.get("/v1/info", headers={"Authorization": "Bearer a-key"}).json()["limits"]
    assert (limits["max_resident_bytes"], limits["max_body_bytes"]) == (100_000_000, 1 << 20)


def test_a_packaged_chart_carries_the_alerts_and_the_dashboard(tmp_path):
    run_program("helm", "package", CHART, "--destination", tmp_path)
    resources = render_chart(VALUES["replicas"], *tmp_path.glob("*.tgz"))
    alerts, dashboard = resources["PrometheusRule", "tilewire"], resources["ConfigMap", "tilewire-dashboard"]
    assert alerts["spec"] == yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())
    assert json.loads(dashboard["data"]["tilewire.json"]) == json.loads((DEPLOY / "grafana/tilewire.json").read_text())

    monitor = resources["ServiceMonitor", "tilewire"]
    services = [manifest["metadata"] for (kind, _), manifest in resources.items() if kind == "Service"]
    [scraped] = [manifest for manifest in services if manifest["labels"] == monitor["spec"]["selector"]["matchLabels"]]
    assert (scraped["name"], scraped["labels"][monitor["spec"]["jobLabel"]]) == ("tilewire-replicas", "tilewire")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
