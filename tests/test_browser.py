"""The real TensorBoard, and the HTML page, in headless Chromium."""

import os
import shutil
import urllib.request
from pathlib import Path

import pytest

from lightning_steptime import LRScheduleCheck, section
from lightning_steptime.base.mailbox import wait_until

from harness import Model, loader, pl, timed
from launch import free_port, start
from schedules import linear

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium"
)

# TensorBoard's dashboards live in shadow roots, which innerText does not enter.
DEEP = """
const all = root => [...root.querySelectorAll('*')].flatMap(e => [e, ...(e.shadowRoot ? all(e.shadowRoot) : [])]);
const everything = all(document);
"""
TEXT = DEEP + "return everything.filter(e => e.offsetParent).map(e => e.innerText).join(' ')"
IMAGE_WIDTHS = DEEP + "return everything.filter(e => e.localName == 'img').map(e => e.naturalWidth)"


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = [
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "disable-quic",
        "no-first-run",
    ]
    loopback_only = "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in ["headless", "disable-gpu", "window-size=1300,900", loopback_only, *quiet]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class WithSection(Model):
    def loss(self, batch):
        self.log("mine", 1.0)
        with section("<b>" + "a_long_name_" * 8):
            return super().loss(batch)


def train():
    model = WithSection(linear(200, 20), forward=lambda batches: 10 + batches % 7, backward=20, optimizer=5)
    logger = pl.loggers.TensorBoardLogger("logs")
    timed(model, loader(200, ms=30), callbacks=[LRScheduleCheck()], logger=logger, log_every_n_steps=10)


def serves(url):
    try:
        return b"steptime/summary" in urllib.request.urlopen(url, timeout=10).read()
    except OSError:
        return False


def test_tensorboard_shows_our_picture_and_summary(browser):
    def shows(dashboard, is_ready):
        browser.get("about:blank")
        browser.get(f"{address}/#{dashboard}")
        wait_until(is_ready, 90)
        browser.save_screenshot(f"{dashboard}.png")
        return is_ready()

    train()
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    server = start(
        "-m", "tensorboard.main", "--logdir=logs", "--host=127.0.0.1", f"--port={port}", "--load_fast=false", fresh=True
    )
    try:
        wait_until(lambda: serves(f"{address}/data/plugin/text/tags"), 90)
        assert shows("images", lambda: 960 in browser.execute_script(IMAGE_WIDTHS))
        assert shows(
            "text", lambda: all(text in browser.execute_script(TEXT) for text in ("WARNING input-bound", "<b>a_long"))
        )
    finally:
        server.kill()
        server.communicate()


def test_the_page_fits_a_phone_and_asks_for_nothing(browser, cli):
    train()
    cli("report", "logs", "--html", "page.html")
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    )
    browser.get(Path("page.html").resolve().as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
