"""Renders the Helm chart."""

import yaml

from tests.deploy.external_tools import DEPLOY, run_program

CHART = DEPLOY / "helm/tilewire"


def render_chart(values, chart=CHART):
    """Return the resources of the release `tilewire`, by kind and name."""
    text = run_program(
        "helm", "template", "tilewire", chart, "--namespace=ml", "--values=-", input=yaml.safe_dump(values)
    )
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in yaml.safe_load_all(text) if manifest
    }


def render_proxy_config(values):
    return render_chart(values)["ConfigMap", "tilewire-proxy"]["data"]["haproxy.cfg"]
