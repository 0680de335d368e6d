"""A real Chromium, which opens local files and notes whatever a page does.

It also takes a report's picture:  python tests/browser.py REPORT.html PICTURE.png --height 1400
"""

import argparse
import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

# Playwright adds the flags that turn off background networking, updates and sync.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_ON_A_MAC = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
NO_CHROMIUM = "needs Chromium or Chrome on PATH, or in $CHROMIUM: sudo apt install chromium"


def find_chromium():
    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome", _ON_A_MAC)
    return next(filter(None, map(shutil.which, filter(None, names))), None)


@dataclass
class Visit:
    page: Page
    requests: list[str] = field(default_factory=list)  # for anything but the file itself
    complaints: list[str] = field(default_factory=list)  # console messages, errors and dialogs

    def watch(self, is_foreign):
        def on_request(request):
            if is_foreign(request.url):
                self.requests.append(request.url)

        def on_dialog(dialog):
            self.complaints.append(f"dialog: {dialog.message}")
            dialog.dismiss()

        self.page.on("request", on_request)
        self.page.on("dialog", on_dialog)
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visiting(browser, path, width=1200, height=900, **options):
    """The browser is offline, so a request is noted and goes nowhere."""
    address = Path(path).absolute().as_uri()
    viewport = {"width": width, "height": height}
    with browser.new_context(viewport=viewport, offline=True, **options) as context:
        visit = Visit(page := context.new_page())
        visit.watch(lambda asked: asked != address)
        page.goto(address)
        yield visit


def main():
    parser = argparse.ArgumentParser(description="Takes a picture of a report.")
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--width", type=int, default=1200)
    parser.add_argument("--height", type=int, help="by default the whole page")
    parser.add_argument("--until", metavar="HEADING", help="end just above this heading")
    parser.add_argument("--scale", type=float, default=1.5)
    parser.add_argument("--dark", action="store_true")
    given = parser.parse_args()
    if not find_chromium():
        parser.error(NO_CHROMIUM)
    looks = {"device_scale_factor": given.scale, "color_scheme": "dark" if given.dark else "light"}
    with chromium() as browser, visiting(browser, given.report, given.width, **looks) as visit:
        height = given.height
        if given.until:
            heading = visit.page.get_by_role("heading", name=given.until).first
            height = heading.bounding_box()["y"] - 4
        clip = height and {"x": 0, "y": 0, "width": given.width, "height": height}
        visit.page.screenshot(path=given.picture, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
