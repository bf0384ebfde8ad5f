"""Retake `docs/images/app.png`, the app on the sample film: `python tools/picture_app.py`.

The app's tests start their server and their browser in the same way.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import BrowserContext, expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")

_ROOT = Path(__file__).resolve().parents[1]
_WIDTH, _PATIENCE_MS = 1366, 120_000


@contextmanager
def serving(folder: Path | str) -> Iterator[tuple[int, subprocess.Popen[bytes]]]:
    """Starts `python -m kit.app` in `folder`, and yields its loopback port and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, "-m", "kit.app", f"--server.port={port}", "--server.headless=true"]
    environment = os.environ | {"PYTHONPATH": str(_ROOT), "TMPDIR": str(folder)}
    with subprocess.Popen(line, cwd=folder, env=environment) as process:
        try:
            while not _listens(port):
                assert process.poll() is None
                time.sleep(0.05)
            yield port, process
        finally:
            process.terminate()


@contextmanager
def browsing(port: int) -> Iterator[BrowserContext]:
    """Headless Chromium, as wide as a laptop's screen."""
    with sync_playwright() as playwright:
        options = ["--disable-background-networking", "--disable-gpu"]
        context = playwright.chromium.launch(executable_path=CHROMIUM, args=options).new_context(
            base_url=f"http://localhost:{port}",
            viewport={"width": _WIDTH, "height": 900},
            reduced_motion="reduce",
        )
        context.set_default_timeout(_PATIENCE_MS)
        expect.set_options(timeout=_PATIENCE_MS)
        yield context


def picture_app() -> None:
    with tempfile.TemporaryDirectory() as home, serving(home) as (port, _), browsing(port) as tabs:
        page = tabs.new_page()
        page.goto("/")
        for part in (".findings", ".st-key-viewer [role=combobox]", ".stFileUploader"):
            page.locator(part).wait_for()
        page.locator("[data-test-script-state=notRunning]").wait_for()
        page.evaluate("document.fonts.ready")
        height = page.get_by_test_id("stMainBlockContainer").evaluate("one => one.offsetHeight")
        page.set_viewport_size({"width": _WIDTH, "height": height})
        page.screenshot(path=_ROOT / "docs/images/app.png", animations="disabled")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    picture_app()
