"""Tests how the console shows a thousand fine-tunes, on a real gateway with made-up heartbeats."""

import threading

import pytest
from playwright.sync_api import expect

from batchyard.broker.control_client import ControlClient
from batchyard.broker.stage_client import StageClient
from batchyard.messages import Stage
from tests.console.pages import button, model, pool, sideways_scroll, visit
from tests.gateway.harness import echo, request, running_gateway
from tests.monitoring.fine_tunes import infer_report, thousand
from tests.servers import running_redis


@pytest.fixture(scope="module")
def door(browser, tmp_path_factory):
    states, done = thousand(), threading.Event()

    def send_heartbeats():
        client = StageClient(url, None, "shared", Stage.INFER, "node", "infer-0")
        while not done.is_set():
            client.heartbeat(infer_report(states))
            done.wait(1)

    with running_redis() as url, running_gateway(url, tmp_path_factory.mktemp("console")) as door:
        ControlClient(url, None).publish([echo(), *(each for each, _ in states)])
        sender = threading.Thread(target=send_heartbeats)
        sender.start()
        yield door
        done.set()
        sender.join()


def group(page):
    return page.get_by_role("rowgroup").filter(has_text="all-MiniLM-L6-v2")


def test_a_collapsed_group_shows_its_figures_and_the_fine_tunes_that_need_attention(page, door):
    visit(page, door)
    expect(group(page)).to_contain_text("1,000 fine-tunes · 900 loaded · 1,000 MiB in memory")
    expect(group(page)).to_contain_text("88 GiB saved")
    expect(model(page, "shop-700")).to_contain_text("the adapter is damaged")
    expect(page.locator("[data-try]")).to_have_count(1 + 5)
    expect(pool(page, "shared").locator(".cache li").first).to_have_text("900 on all-MiniLM-L6-v21,000 MiB")
    with door.connect(request(b"hello", "/models/shop-555")):
        expect(model(page, "shop-555")).to_contain_text("1 queued")
        expect(group(page)).to_contain_text("1 queued")
    page.set_viewport_size({"width": 360, "height": 700})
    assert sideways_scroll(page) == 0


def test_any_fine_tune_can_be_listed_found_and_tried(page, door):
    visit(page, door)
    page.locator("#models").get_by_text("Show all 1,000 fine-tunes").click()
    expect(page.locator("[data-fine-tune]")).to_have_count(1000)
    page.locator("#models").get_by_text("Show fewer fine-tunes").click()
    expect(page.locator("[data-fine-tune]")).to_have_count(5)

    page.locator("#filter").fill("minilm")
    expect(page.locator("[data-try]")).to_have_count(12)
    page.locator("#filter").fill("shop-987")
    expect(page.locator("[data-try]")).to_have_text(["shop-987"])
    expect(group(page)).to_contain_text("1,000 fine-tunes")
    button(page, "Try shop-987").click()
    expect(page.get_by_role("combobox", name="Model")).to_have_value("shop-987")
