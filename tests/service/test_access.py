"""API keys, cross-site requests, TLS, and leaks into logs and metrics. The service with keys has two HTTP processes."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trustme
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from safetensors.numpy import load, save

from tests.service.harness import Service, wait_until
from tests.service.raw import make_random_matrix
from tilewire.cli import main

KEYS = ("first-secret", "second-secret")
COPY = {"x": [31337.25]}


@pytest.fixture(scope="module")
def certificate_authority():
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    return authority, context


@pytest.fixture(scope="module")
def authenticated_service(certificate_authority):
    authority, context = certificate_authority
    with authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as pem:
        flags = ("--ssl-certfile", pem, "--access-log", "--http-workers", 2)
        with Service(*flags, env={"TILEWIRE_API_KEY": ", ".join(KEYS)}, key=KEYS[0], verify=context) as service:
            yield service


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", "Bearer first-secre", "Basic first-secret"])
@pytest.mark.parametrize(
    "path", ["/v1/copy", "/v1/info", "/%761/info", "/v1/tensors/x", "/V1/Copy/", "/v2", "/v2/models/copy/infer"]
)
def test_a_key_covers_v1_and_v2(authenticated_service, path, authorization):
    response = authenticated_service.http.post(path, json=COPY, headers={"Authorization": authorization})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_every_key_works_and_probes_need_none(authenticated_service):
    for key in KEYS:
        assert (
            authenticated_service.http.post(
                "/v1/copy", json=COPY, headers={"Authorization": f"bearer  {key}"}
            ).status_code
            == 200
        )
    for path in ("/healthz", "/readyz", "/metrics"):
        assert authenticated_service.http.get(path, headers={"Authorization": ""}).status_code == 200


def test_each_key_has_its_own_spaces(authenticated_service):
    authenticated_service.http.put("/v1/tensors/mine", json={"data": [1]}).raise_for_status()
    other = {"Authorization": f"Bearer {KEYS[1]}"}
    assert authenticated_service.http.get("/v1/tensors/mine", headers=other).status_code == 404
    assert "mine" not in authenticated_service.http.get("/v1/tensors", headers=other).text
    assert authenticated_service.http.get("/v1/tensors/mine").status_code == 200


def test_large_tensors_are_sent_over_tls_and_metrics_total_all_http_processes(
    authenticated_service, certificate_authority
):
    def copy_matrix(seed):
        x = make_random_matrix((1 + seed % 3) << 20, seed)
        headers = {"Authorization": f"Bearer {KEYS[0]}"}
        response = httpx.post(
            f"{authenticated_service.url}/v1/copy",
            content=save({"x": x}),
            headers=headers,
            verify=certificate_authority[1],
            timeout=60,
        )
        assert_array_equal(load(response.content)["out"], x)
        return response.headers["x-request-id"].partition("-")[0]

    before, processes, request_count = (
        authenticated_service.read_metric("tilewire_requests_total", op="copy", status="200"),
        set(),
        0,
    )
    with ThreadPoolExecutor(6) as threads:
        while len(processes) < 2 and request_count < 120:
            processes |= set(threads.map(copy_matrix, range(6)))
            request_count += 6
    assert len(processes) == 2
    wait_until(
        lambda: (
            authenticated_service.read_metric("tilewire_requests_total", op="copy", status="200")
            == before + request_count
        ),
        5,
    )


def test_logs_carry_the_request_id_and_no_keys_or_data(authenticated_service):
    authenticated_service.http.post("/v1/copy", json=COPY | {"permute": "31337"}, headers={"X-Request-Id": "trace-7"})
    authenticated_service.http.post(
        "/v1/copy?key=second-secret", json=COPY, headers={"Authorization": "Bearer third-secret"}
    )
    (entry,) = wait_until(
        lambda: [entry for entry in authenticated_service.read_log() if entry.get("request_id") == "trace-7"]
    )
    assert (entry["op"], entry["status"]) == ("copy", 422)
    assert "secret" not in authenticated_service.read_log_text()
    assert "31337.25" not in authenticated_service.read_log_text()
    assert not any("secret" in Path(f"/proc/{pid}/cmdline").read_text() for pid in authenticated_service.list_pids())


def test_client_text_reaches_neither_labels_nor_headers(service):
    headers = {"X-Request-Id": '"}marker', "Tilewire-Space": "marker"}
    for path in ("/v1/marker", "/v1/tensors/marker", "/v2/models/marker/infer", "/v1/copy?marker=1"):
        assert "marker" not in str(service.http.post(path, json=COPY, headers=headers).headers)
    assert "marker" not in service.http.get("/metrics").text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:8000"}, 403),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "localhost.elsewhere.example", "Origin": "http://localhost.elsewhere.example"}, 403),
        ({"Host": "LocalHost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_keyless_service_rejects_cross_site_requests(service, headers, status):
    assert service.http.post("/v1/copy", json=COPY, headers=headers).status_code == status
    assert service.http.get("/v1/info", headers=headers).status_code == status


def test_allowed_host_accepts_only_those_names(start_service):
    service = start_service(env={"TILEWIRE_ALLOWED_HOST": "Tilewire,gpu.example:8000"})
    for host in ("tilewire:8000", "gpu.example:8000"):
        assert service.http.get("/v1/info", headers={"Host": host}).status_code == 200
    response = service.http.get("/v1/info", headers={"Host": "other:8000"})
    assert (response.status_code, "--allowed-host" in response.text) == (403, True)


def test_the_default_address_is_loopback(service):
    listening = [line.split()[1] for line in Path("/proc/net/tcp").read_text().splitlines() if line.split()[3] == "0A"]
    assert [address for address in listening if address.endswith(f":{service.port:04X}")] == [
        f"0100007F:{service.port:04X}"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "give --api-key, or --allow-no-key"),
        (["--api-key", " "], "--api-key: is empty"),
        (["--max-body-bytes", "lots"], "--max-body-bytes: got 'lots'"),
        (["--workers", "0"], "--workers: got '0'"),
    ],
)
def test_unsafe_or_invalid_flags_stop_before_anything_listens(flags, message, monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it opened a socket"))
    result = CliRunner().invoke(main, ["serve", *flags])
    assert (result.exit_code, message in result.output) == (2, True)
