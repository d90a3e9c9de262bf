"""Opens a page in Chromium, acts on it as a user would, and reports. It runs in the sandbox.

It is not told what the page should show.
"""

import base64
import json
import shutil
import sys
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Error, Page, Route, sync_playwright

ORIGIN = "http://page.invalid"
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-zygote",
]
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# A picture from anywhere else, a data: address too, is refused, and that is an error in the log.
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval'"
PICTURES = {"img", "canvas", "svg", "video", "iframe", "frame", "object", "embed"}


class Visit:
    def __init__(self, page: Page, files: dict[str, str]) -> None:
        self.page, self.files = page, files
        self.faults: list[str] = []
        self.devtools = page.context.new_cdp_session(page)
        page.set_default_timeout(0)  # The sandbox's limits hold, and a busy machine passes those.
        page.context.route("**/*", self.serve)
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", lambda log: self.faults.extend([log.text] * (log.type == "error")))

    def serve(self, route: Route) -> None:
        address = route.request.url
        path = unquote(urlsplit(address).path)[1:]
        if address.startswith(f"{ORIGIN}/") and path in self.files:
            kind = f"{TYPES[PurePosixPath(path).suffix]}; charset=utf-8"
            headers = {"Content-Security-Policy": POLICY}
            route.fulfill(body=self.files[path], content_type=kind, headers=headers)
        else:
            self.faults.append(f"there is no {address}")
            route.abort()

    def open(self) -> None:
        self.devtools.send("Storage.clearDataForOrigin", {"origin": ORIGIN, "storageTypes": "all"})
        self.page.goto(f"{ORIGIN}/index.html")

    def screenshot(self) -> str:
        """The browser's own record of the elements is read, which no script can alter."""
        self.page.mouse.move(0, 0)
        snapshot = self.devtools.send("DOMSnapshot.captureSnapshot", {"computedStyles": []})
        names = (name for part in snapshot["documents"] for name in part["nodes"]["nodeName"])
        used = PICTURES & {snapshot["strings"][name].lower() for name in names}
        self.faults += [f"the page has a <{name}>" for name in sorted(used)]
        return base64.b64encode(self.page.screenshot(animations="disabled")).decode()

    def act(self, name: str, text: str | None) -> bool:
        """The mouse lands on whatever is on top, so a covered or hidden control does nothing."""
        element = self.page.locator(f"#{name}")
        if element.count() != 1 or not (box := element.bounding_box()):
            return False
        self.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        if text is not None:
            self.page.keyboard.press("ControlOrMeta+A")
            self.page.keyboard.insert_text(text)
        return True

    def read(self, name: str) -> str | None:
        element = self.page.locator(f"#{name}")
        if element.count() != 1 or not element.is_visible():
            return None
        return " ".join(element.inner_text().split())

    def run(self, scenarios: list[dict[str, Any]]) -> dict[str, Any]:
        self.open()
        screenshots, texts = [self.screenshot()], list[list[str | None]]()
        for number, scenario in enumerate(scenarios):
            if self.faults:
                break
            if number:
                self.open()
            acted = all(self.act(*action) for action in scenario["actions"])
            self.page.evaluate("new Promise(requestAnimationFrame)")
            texts.append([self.read(name) for name in scenario["read"]] if acted else [])
            if not number:
                screenshots.append(self.screenshot())
        return {"screenshots": screenshots, "texts": texts}


def main() -> None:
    request = json.load(sys.stdin)
    program = next(filter(None, map(shutil.which, request["programs"])))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=0)
        page = browser.new_page(viewport=request["viewport"], service_workers="block")
        visit = Visit(page, request["files"])
        print("ready", flush=True)
        try:
            report = visit.run(request["scenarios"])
        except Error as error:
            report = {"screenshots": [], "texts": []}
            visit.faults.append(error.message)
        print(json.dumps(report | {"faults": [fault[:300] for fault in visit.faults[:10]]}))


if __name__ == "__main__":
    main()
