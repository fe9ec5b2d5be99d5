"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def browser_page(origin):
    """Fails if the page asks for anything outside `origin`, or if its script does."""
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium with .ci/install-toolchains"
    with sync_playwright() as playwright:
        page, urls, errors = playwright.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors and urls and all(url.startswith(origin) for url in urls)
