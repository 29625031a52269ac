import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
QUIET = ("--disable-gpu", "--disable-quic")  # Playwright itself turns off the browser's background requests.

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    """Each module gets its own browser, because Playwright's event loop holds this thread while it runs."""
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        pytest.skip("there is no Chromium: scripts/install-browser installs it")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as it,
    ):
        yield it


@pytest.fixture
def page(browser):
    """The test fails if a script throws, the page's policy blocks anything, or a second host is called."""
    faults, urls = [], []
    with browser.new_context(viewport={"width": 1400, "height": 900}, reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda event: faults.append(str(event.error)))
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        context.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        yield context.new_page()
    assert faults == []
    assert len({urlsplit(url).netloc for url in urls if not url.startswith("data:")}) == 1
