"""The alerts and the Grafana dashboard's queries, in a real Prometheus that scrapes a service under load."""

import json
import math
import re
import shutil
from string import Template

import pytest
import yaml

from tests.deploy.external_tools import DEPLOY, find_free_port, run_program, run_server
from tests.deploy.traffic import generate_traffic
from tests.service.harness import Service, wait_until
from tilewire.metrics import families
from tilewire.metrics.shared_registry import MetricFamily

PROMETHEUS_DIRECTORY = DEPLOY / "prometheus"
[GROUP] = yaml.safe_load((PROMETHEUS_DIRECTORY / "alerts.yml").read_text())["groups"]
DASHBOARD = json.loads((DEPLOY / "grafana/tilewire.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = {"instance": ".*", "op": ".*", "__rate_interval": "1m", "__range": "30m"}


@pytest.fixture(scope="module")
def service():
    with (
        Service("--api-key", "a-key", "--max-resident-bytes", "128MiB", key="a-key") as running,
        generate_traffic(running.http),
    ):
        yield running


@pytest.fixture(scope="module")
def prometheus(service, tmp_path_factory):
    """Prometheus with the compose file's configuration, except for the service's address and shorter intervals."""
    directory, port = tmp_path_factory.mktemp("prometheus"), find_free_port()
    shutil.copy(PROMETHEUS_DIRECTORY / "alerts.yml", directory)
    configuration = (
        (PROMETHEUS_DIRECTORY / "prometheus.yml").read_text().replace("tilewire:8000", f"127.0.0.1:{service.port}")
    )
    (directory / "prometheus.yml").write_text(re.sub(r"_interval: \w+", "_interval: 1s", configuration))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with run_server("prometheus", *flags, port=port, ready_path="/-/ready", cwd=directory) as http:
        yield lambda path, **params: http.get(f"/api/v1/{path}", params=params).raise_for_status().json()["data"]


def test_promtool_shows_each_alert_firing():
    run_program("promtool", "check", "config", "--lint-fatal", PROMETHEUS_DIRECTORY / "prometheus.yml")
    run_program("promtool", "test", "rules", PROMETHEUS_DIRECTORY / "alerts.test.yml")
    tests = yaml.safe_load((PROMETHEUS_DIRECTORY / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]}
    assert fired == {rule["alert"] for rule in GROUP["rules"]}


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: re.search(r"tilewire_(\w+)", query)[1])
def test_each_query_of_the_dashboard_returns_data(prometheus, query):
    def has_data():
        results = prometheus("query", query=Template(query).substitute(VARIABLES))["result"]
        return any(math.isfinite(float(series["value"][1])) for series in results)

    # Without a GPU, a query of GPU metrics can only be checked for validity.
    wait_until(lambda: has_data() or "tilewire_gpu_" in query)


def test_the_dashboard_s_variables_have_values(prometheus):
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        wait_until(lambda: prometheus(f"label/{label}/values", **{"match[]": metric}))  # noqa: B023


def test_no_alert_fires_until_the_first_out_of_memory_error(service, prometheus):
    def list_firing_alerts():
        return [alert["labels"]["alertname"] for alert in prometheus("alerts")["alerts"] if alert["state"] == "firing"]

    wait_until(lambda: prometheus("query", query="rate(tilewire_requests_total[1m])")["result"])
    wait_until(lambda: {rule["health"] for rule in prometheus("rules")["groups"][0]["rules"]} == {"ok"})
    assert list_firing_alerts() == []
    assert service.http.put("/v1/tensors/large", json={"shape": [1 << 28], "dtype": "uint8"}).status_code == 507
    assert wait_until(list_firing_alerts) == ["TilewireOutOfMemory"]


def test_queries_and_alerts_name_real_metrics_and_the_dashboard_shows_them_all():
    def extract_metric_names(expressions):
        names = re.findall(r"tilewire_\w+", " ".join(expressions))
        return {re.sub(r"_(bucket|sum|count)$", "", name) for name in names}

    declared = {value.name for value in vars(families).values() if isinstance(value, MetricFamily)}
    assert extract_metric_names(QUERIES) == declared
    assert extract_metric_names(rule["expr"] for rule in GROUP["rules"]) <= declared


def test_promtool_finds_the_metrics_well_formed(service):
    wait_until(lambda: service.read_metric("tilewire_batch_size_count"))
    run_program("promtool", "check", "metrics", input=service.http.get("/metrics").text)
