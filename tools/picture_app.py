"""Retake `docs/images/app.png`, the app on the sample film: `python -m tools.picture_app`."""

import io
import tempfile

from PIL import Image

from tests.apps.server import browsing, serving
from tests.conftest import ROOT


def picture_app() -> None:
    with tempfile.TemporaryDirectory() as home, serving(home) as (port, _), browsing(port) as tabs:
        page = tabs.new_page()
        page.goto("/")
        page.locator(".findings").wait_for(timeout=120_000)
        page.locator("[data-test-script-state=notRunning]").wait_for()
        page.wait_for_load_state("networkidle")
        box = page.get_by_test_id("stMainBlockContainer").bounding_box()
        page.set_viewport_size({"width": page.viewport_size["width"], "height": int(box["height"])})
        picture = Image.open(io.BytesIO(page.screenshot(animations="disabled")))
    picture.save(ROOT / "docs/images/app.png", optimize=True)


if __name__ == "__main__":
    picture_app()
