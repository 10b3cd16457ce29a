"""/dashboard: a self-contained page, and the metric totals that it polls."""

import base64
import hashlib
import time
from importlib.resources import files
from string import Template

import orjson
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from tilewire.metrics.shared_registry import SharedMetricsRegistry


def add_dashboard(router: APIRouter, registry: SharedMetricsRegistry) -> None:
    style, script = _read_assets("page.css"), _read_assets("history.js", "plots.js", "page.js")
    page = Template(_read_assets("page.html")).substitute(style=style, script=script)
    policy = (
        f"default-src 'none'; style-src '{_hash_for_csp(style)}'; script-src '{_hash_for_csp(script)}'; "
        "connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    )

    @router.get("/dashboard", name="dashboard", tags=["status"], response_class=HTMLResponse)
    async def get_dashboard() -> Response:
        """Live plots of the metrics."""
        return HTMLResponse(page, headers={"content-security-policy": policy})

    @router.get("/dashboard/totals", include_in_schema=False)
    async def get_totals() -> Response:
        """The contents of /metrics as JSON. The page polls every second, and the Prometheus format is much slower."""
        families = {
            family.name: {"labels": [*family.labels], "buckets": family.buckets, "series": [*series.items()]}
            for family, series in registry.read_totals()
        }
        body = orjson.dumps({"time": time.monotonic(), "families": families})
        return Response(body, media_type="application/json", headers={"cache-control": "no-store"})


def _read_assets(*names: str) -> str:
    return "".join((files(__name__) / name).read_text("utf-8") for name in names)


def _hash_for_csp(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
