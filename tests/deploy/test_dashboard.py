"""/dashboard, in headless Chromium."""

import os
import re
import signal
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.deploy.external_tools import assert_reduce_works, find_program
from tests.deploy.traffic import generate_traffic
from tests.service.harness import Service
from tilewire.metrics.families import STAGES

KEY = "a-key"
MARKUP = "<img src=x id=injected>"
NUMBER = re.compile(r"[1-9]")
LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"), args=LOOPBACK_ONLY)


@pytest.fixture
def page(browser):
    """Fails the test if the page throws, violates its Content-Security-Policy, or requests any other URL."""
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        allowed_urls = re.compile(r"http://127\.0\.0\.1:\d+/(dashboard|dashboard/totals|v1/info)")
        page.on("pageerror", problems.append)
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or problems.append(line.text))
        page.on("request", lambda request: allowed_urls.fullmatch(request.url) or problems.append(request.url))
        yield page
    assert not problems


@pytest.fixture(scope="module")
def service():
    with Service("--api-key", KEY, key=KEY) as running:
        yield running


def find_plot(page, title):
    return page.locator("figure").filter(has=page.get_by_role("img", name=title, exact=True))


def find_legend_value(page, title, name):
    return find_plot(page, title).locator("li").filter(has_text=re.compile(f"^{name}: ")).locator("b")


def submit_api_key(page, key):
    page.get_by_label("A key shows").fill(key)
    page.get_by_role("button", name="Show").click()


def test_every_plot_shows_real_traffic_without_an_api_key(page, service):
    page.goto(f"{service.url}/dashboard")
    with generate_traffic(service.http):
        lines = {
            "Requests": ["attention", "matmul", "reduce", "copy"],
            "Latency by operation": ["attention", "matmul", "reduce", "copy"],
            "Latency by stage": STAGES,
            "Errors by status": ["422"],
            "Traffic": ["received", "sent"],
            "Queues and batches": ["mean batch"],
            "Arithmetic while kernels run": ["attention", "matmul"],
            "Bandwidth while kernels run": ["copy"],
            "Memory": ["tensors", "caches"],
        }
        for title, names in lines.items():
            for name in names:
                expect(find_legend_value(page, title, name)).to_have_text(NUMBER)
            expect(find_plot(page, title).locator("path").first).to_have_attribute("d", re.compile(r"^M[\d. h]+L"))
        assert page.locator("figure:visible figcaption").all_text_contents() == list(lines)
        page.get_by_label(re.compile("^Operation")).select_option("matmul")
        expect(find_plot(page, "Requests").locator("li")).to_have_text([re.compile("^matmul")])


def test_displayed_values_match_known_totals(page, service):
    """Each second has 90 copies of 100 to 250 us, 10 of 1 to 2.5 ms, and 10 errors among them."""
    template = service.http.get("/dashboard/totals").json()["families"]
    bounds = template["tilewire_request_duration_seconds"]["buckets"]
    counts = [{250e-6: 90, 2.5e-3: 10}.get(bound, 0) for bound in [*bounds, None]]
    seconds = iter(range(1, 1000))

    def fulfill_totals(route):
        now = next(seconds)
        series = {
            "tilewire_requests_total": [[["copy", "200"], [90 * now, 1]], [["copy", "429"], [10 * now, 1]]],
            "tilewire_request_duration_seconds": [[["copy"], [0, *(count * now for count in counts)]]],
            "tilewire_kernel_seconds_total": [[["copy"], [0.25 * now, 1]]],
            "tilewire_kernel_bytes_total": [[["copy"], [5e11 * now, 1]]],
            "tilewire_resident_bytes": [[["0", "tensor"], [1 << 30, 1]], [["1", "cache"], [1 << 29, 1]]],
            "tilewire_restarts_total": [[["worker"], [2, 1]]],
            "tilewire_gpu_power_watts": [[["3"], [412, 1]]],
        }
        families = {name: family | {"series": series.get(name, [])} for name, family in template.items()}
        route.fulfill(json={"time": now, "families": families})

    page.route("**/totals", fulfill_totals)
    page.goto(f"{service.url}/dashboard")
    expect(page.locator("dd")).to_have_text(["100 /s", "183 µs", "2.35 ms", "10%", "1.5 GiB", "2"])
    expect(find_legend_value(page, "Bandwidth while kernels run", "copy")).to_have_text("2 TB/s")
    expect(find_legend_value(page, "GPU power", "GPU 3")).to_have_text("412 W")
    for title, ticks in (
        ("GPU power", "0|100 W|200 W|300 W|400 W|500 W"),
        ("Memory", "0|256 MiB|512 MiB|768 MiB|1 GiB"),
    ):
        assert find_plot(page, title).locator("text").all_text_contents()[:-2] == ticks.split("|")


def test_an_api_key_shows_worker_details_and_is_not_stored(page, service):
    [worker] = service.list_workers()
    page.goto(f"{service.url}/dashboard")
    expect(page.locator("tbody td")).to_contain_text(["0", "ready", "–"])
    submit_api_key(page, "nicht der Schlüssel €")
    expect(page.get_by_role("alert")).to_have_text("That is not a key of this service.")
    submit_api_key(page, f" {KEY} ")
    expect(page.locator("tbody td")).to_contain_text([worker["device"], str(worker["pid"])])
    expect(page.locator("form")).to_be_hidden()
    assert KEY not in page.url + page.content() + str(page.context.storage_state())


def test_markup_is_escaped(page, service):
    service.http.put(f"/v1/tensors/{quote(MARKUP)}", json=[1], headers={"Tilewire-Space": MARKUP}).raise_for_status()
    assert service.http.post(f"/v1/{quote(MARKUP)}", headers={"X-Request-Id": MARKUP}).status_code == 404
    assert "injected" not in service.http.get("/dashboard/totals").text + service.http.get("/metrics").text

    # No client input reaches the page today, so inject markup into the fields that could carry some.
    totals, info = service.http.get("/dashboard/totals").json(), service.http.get("/v1/info").json()
    totals["families"]["tilewire_requests_total"]["series"] = [[[MARKUP, "200"], [1, 1]]]
    totals["families"]["tilewire_queue_depth"]["series"] = [[[MARKUP], [1, 1]]]
    info["version"] = info["workers"][0]["device"] = MARKUP
    page.route("**/totals", lambda route: route.fulfill(json=totals))
    page.route("**/info", lambda route: route.fulfill(json=info))
    page.goto(f"{service.url}/dashboard")
    for locator in (
        page.locator("h1"),
        page.locator("#op"),
        page.locator("tbody"),
        find_plot(page, "Queues and batches"),
    ):
        expect(locator).to_contain_text(MARKUP)
    expect(page.locator("#injected")).to_have_count(0)


def test_the_page_shows_a_failed_worker_and_survives_a_restart(page):
    with Service() as first:
        page.goto(f"{first.url}/dashboard")
        expect(page.locator("tbody")).to_contain_text("CPU")
        expect(page.locator("form")).to_be_hidden()
        for _ in range(20):
            assert_reduce_works(first.http)
        os.kill(first.list_workers()[0]["pid"], signal.SIGKILL)
        expect(page.locator("dd").last).to_have_text("1")
    expect(page.get_by_role("status")).to_contain_text("No answer")
    with Service("--port", first.port):
        expect(page.locator("dd").last).to_have_text("0")
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.locator("dd").first).to_have_text("0")
