import contextlib
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from meshwright.trainer.report.dashboard.server import open_dashboard


@pytest.fixture
def server():
    Path("runs").mkdir()
    with open_dashboard(Path("runs"), port=0) as serving:
        threading.Thread(target=serving.serve_forever, daemon=True).start()
        yield serving
        serving.shutdown()


@pytest.fixture
def browse():
    """Opens a page, and fails the test if that page logs an error or asks for anything but its own address."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    faults = []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        with contextlib.closing(playwright.chromium.launch(executable_path=chromium, args=flags)) as browser:

            def open_page(url):
                page = browser.new_page(viewport={"width": 1400, "height": 900})
                page.set_default_timeout(60_000)
                page.on("console", lambda message: message.type == "error" and faults.append(message.text))
                page.on("pageerror", lambda error: faults.append(str(error)))
                page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
                page.goto(url)
                return page

            yield open_page
    assert faults == []
