"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    # The full browser draws its own toolbar for every context, which takes longer than most tests do.
    executable = shutil.which("chromium-headless-shell")
    assert executable, "install Chromium with .ci/install-toolchains"
    with sync_playwright() as playwright:
        # Without this flag, Chromium emulates a GPU on the CPU.
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@contextmanager
def watched_page(browser, origin, **context_options):
    """Opens a page with empty storage. Fails if a tab asks for anything outside `origin`, or if a script throws."""
    urls, errors = [], []
    with browser.new_context(**context_options) as context:
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert not errors and urls and all(url.startswith(origin) for url in urls)


@contextmanager
def browser_page(origin):
    with chromium() as browser, watched_page(browser, origin) as page:
        yield page
