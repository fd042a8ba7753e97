"""Opens a report in Chromium."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync"
)
FIND_OVERFLOW_SCRIPT = """() => [document.documentElement, ...document.querySelectorAll('.scroll, pre, nav')]
    .filter(element => element.scrollWidth > element.clientWidth + 1)
    .map(element => element.outerHTML.slice(0, 200))"""


@contextmanager
def launch_browser():
    """Yield Chromium, or skip the test. Playwright's event loop makes `asyncio.run` fail within this context."""
    if not CHROMIUM_PATH:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS.split())


@contextmanager
def open_page(browser, path, *, width=1280, fragment="", should_expand=True):
    """Yield the page at `path`. With `should_expand`, every <details> element is open.

    On exit, assert that nothing overflows at desktop or phone width, no injected script ran and nothing was fetched.
    """
    context = browser.new_context(permissions=["clipboard-read"], viewport={"width": width, "height": 800})
    page, events = context.new_page(), []
    for event_type in ("console", "pageerror", "dialog"):
        page.on(event_type, lambda event: events.append(event))
    page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or events.append(request))
    page.goto(path.as_uri() + fragment)
    if should_expand:
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    yield page
    for viewport_width in (1280, 360):
        page.set_viewport_size({"width": viewport_width, "height": 800})
        assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []
    assert page.locator("script").count() == 1 and events == []
    context.close()
