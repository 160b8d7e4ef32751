"""One headless Chromium for all tests of the page. None is ever downloaded."""

import shutil

import pytest

_CHROMIUM_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    """A page shared by the module, since opening one takes longer than most tests."""
    page = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page.set_default_timeout(20_000)
    return page


@pytest.fixture
def visit(tab, tmp_path):
    """A function that opens HTML as a file. Teardown asserts no console messages and no other requests."""
    errors, requests, files = [], [], []
    listeners = {
        "console": lambda message: errors.append(message.text),
        "pageerror": lambda error: errors.append(error.message),
        "request": lambda request: requests.append(request.url),
    }

    def visit(html, width=1366):
        path = tmp_path / f"{len(files)}.html"
        path.write_text(html, encoding="utf-8")
        files.append(path.as_uri())
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(files[-1])
        return tab

    visit.errors, visit.requests = errors, requests
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert errors == []
    assert requests == files
