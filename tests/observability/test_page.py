"""The live page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from loadtests.support.processes import TIMEOUT_S
from tests.support.admin_client import (
    MARKUP_NAME,
    build_timestamped_prompt,
    post_system_prompt,
    wait_for_status,
)

expect.set_options(timeout=TIMEOUT_S * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """Opens a router's page, which must raise no error and make no cross-origin request."""
    page, errors = browser.new_page(viewport={"width": 1200, "height": 800}), []

    def open_page(router):
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "ERR_CONNECTION" in line.text or errors.append(line.text))
        page.on(
            "request", lambda request: request.url.startswith(router.admin_url) or errors.append(request.url)
        )
        page.goto(router.admin_url, timeout=TIMEOUT_S * 1000)
        expect(page.locator("#connection")).to_have_text("Live")
        return page

    yield open_page
    page.close()
    assert errors == []


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_page_updates_through_traffic_replica_failure_and_router_exit(
    start_replicas, start_router, open_page
):
    surviving, failing = (
        start_replicas(1, f"--model={MARKUP_NAME}", "--lora=other"),
        start_replicas(1, f"--model={MARKUP_NAME}"),
    )
    router = start_router(
        {"replicas": [{"url": surviving.url, "name": "a"}, {"url": failing.url, "name": MARKUP_NAME}]}
    )
    page = open_page(router)
    expect(page.locator(".stat").first).to_contain_text("no traffic yet")
    expect(page.locator("#findings")).to_be_hidden()

    for index in range(20):
        post_system_prompt(router, build_timestamped_prompt(index % 10), model=MARKUP_NAME, stream=True)
    post_system_prompt(router, build_timestamped_prompt(0), model="other")
    hit_rate = page.locator(".stat .value").first
    expect(hit_rate).to_contain_text("replicas' counters")
    wait_for_status(
        router,
        lambda status: abs(float(hit_rate.inner_text().split("%")[0]) - 100 * status["hit_rate"]) < 0.06,
    )
    expect(page.locator(".stat").nth(1)).to_contain_text(re.compile(r"SLO met[\d.]+%.*5.s.*50.ms"))
    expect(page.locator(".finding")).to_contain_text(["near character 23"])
    expect(page.locator("#causes")).to_contain_text("Prefix broken")
    for chart in "#hit-chart", "#latency-chart":
        expect(page.locator(f"{chart} path.primary").first).to_be_attached()
    expect(page.locator("#groups td:first-child")).to_have_text([MARKUP_NAME, "other"])

    failing.process.kill()
    expect(page.locator("#replicas tbody tr").first).to_contain_text(f"{MARKUP_NAME}down")
    expect(page.locator(".finding").first).to_contain_text(f"Replica {MARKUP_NAME} is out of use")
    expect(page.locator("img")).to_have_count(0)
    assert "NaN" not in page.content() and "undefined" not in page.content()

    router.process.kill()
    expect(page.locator("#connection")).to_have_text("The router does not answer")


def test_large_fleet_fits_every_viewport_and_follows_the_color_scheme(
    start_replicas, start_router, open_page
):
    replicas = [{"url": url, "name": f"{n}{'x' * 90}"} for n, url in enumerate(start_replicas(64).urls)]
    page = open_page(start_router({"replicas": replicas}))
    expect(page.locator("#replicas tbody tr")).to_have_count(64)
    for width in 1200, 700, 340:
        page.set_viewport_size({"width": width, "height": 800})
        assert not has_horizontal_overflow(page)
    for scheme, is_light in ("light", True), ("dark", False):
        page.emulate_media(color_scheme=scheme)
        red = page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])")
        assert (red > 128) == is_light
