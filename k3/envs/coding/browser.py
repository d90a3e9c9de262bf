"""Opens a page in Chromium, acts on it as a user would, and reports. It runs in the sandbox.

It is not told what the page should show. It speaks the DevTools protocol itself, because a browser
starts for every verdict, and Playwright would add a second to each.
"""

import base64
import fcntl
import itertools
import json
import os
import shutil
import sys
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

ORIGIN = "http://page.invalid"
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--user-data-dir=profile",
    "--no-startup-window",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--in-process-gpu",
    "--disable-extensions",
    "--disable-component-extensions-with-background-pages",
    "--disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,MediaRouter,OptimizationHints,Translate",
    "--hide-scrollbars",
    "--no-zygote",
    "--no-sandbox",  # Its own needs namespaces, which the sandbox around it refuses.
]
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# An image from anywhere else, a data: address too, is refused, and that is an error in the log.
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval'"
IMAGE_TAGS = {"img", "canvas", "svg", "video", "iframe", "frame", "object", "embed"}

LOADED = """() => new Promise(function poll(done) {
  document.readyState == "complete" ? setTimeout(done) : setTimeout(poll, 5, done);
})"""
CENTRE = """id => {
  const element = document.getElementById(id);
  if (!element?.checkVisibility({opacityProperty: true, visibilityProperty: true})) return null;
  element.scrollIntoView({block: "nearest", inline: "nearest", behavior: "instant"});
  const box = element.getBoundingClientRect();
  return {x: box.x + box.width / 2, y: box.y + box.height / 2};
}"""
TEXTS = r"""async ids => {
  await new Promise(requestAnimationFrame);
  return ids.map(id => document.getElementById(id)).map(element =>
    element?.checkVisibility({opacityProperty: true, visibilityProperty: true})
      ? String(element.innerText).trim().replace(/\s+/g, " ").slice(0, 1000) : null);
}"""


class Lost(Exception):
    """The page crashed, closed or went elsewhere."""


class Tab:
    def __init__(self, program: str, files: dict[str, str], viewport: dict[str, int]) -> None:
        self.files, self.faults = files, list[str]()
        self.numbers, self.session, self.world = itertools.count(1), dict[str, str](), 0
        (commands, send), (receive, answers) = os.pipe(), os.pipe()
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (commands, answers)]
        actions: list[Any] = [(os.POSIX_SPAWN_DUP2, end, 3 + at) for at, end in enumerate(ends)]
        actions += [(os.POSIX_SPAWN_OPEN, at, os.devnull, os.O_RDWR, 0) for at in (0, 1)]
        os.chdir(os.environ["TMPDIR"])
        os.posix_spawn(program, [program, *FLAGS], os.environ, file_actions=actions)
        for end in (commands, answers, *ends):
            os.close(end)
        self.pipe, self.receive, self.unread = os.fdopen(send, "w"), receive, b""
        self.frame = self.ask("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.ask("Target.attachToTarget", targetId=self.frame, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Fetch", "Inspector"):
            self.ask(f"{domain}.enable")
        self.ask("Emulation.setFocusEmulationEnabled", enabled=True)
        self.ask(
            "Emulation.setDeviceMetricsOverride", deviceScaleFactor=1, mobile=False, **viewport
        )

    def post(self, method: str, **params: Any) -> int:
        number = next(self.numbers)
        message = {"id": number, "method": method, "params": params}
        print(json.dumps(message | self.session), end="\0", file=self.pipe, flush=True)
        return number

    def ask(self, method: str, **params: Any) -> Any:
        number = self.post(method, **params)
        while True:
            while b"\0" not in self.unread:
                if not (data := os.read(self.receive, 2**20)):
                    raise Lost("the browser ended")
                self.unread += data
            text, _, self.unread = self.unread.partition(b"\0")
            message = json.loads(text.decode(errors="replace"))
            if message.get("id") != number:
                self.notice(message.get("method"), message.get("params"))
            elif "error" in message:
                raise Lost(message["error"]["message"])
            else:
                return message["result"]

    def notice(self, event: str | None, details: Any) -> None:
        match event, details:
            case "Fetch.requestPaused", {"requestId": request, "request": {"url": address}}:
                self.serve(request, address)
            case "Runtime.exceptionThrown", {"exceptionDetails": thrown}:
                self.faults.append(thrown.get("exception", {}).get("description", thrown["text"]))
            case "Runtime.consoleAPICalled", {"type": "error", "args": parts}:
                self.faults.append(" ".join(str(part.get("value", "")) for part in parts))
            case "Log.entryAdded", {"entry": {"level": "error", "text": text} as entry}:
                self.faults.append(f"{text} {entry.get('url', '')}")
            case "Page.javascriptDialogOpening", _:
                self.post("Page.handleJavaScriptDialog", accept=True)
            case "Inspector.targetCrashed" | "Target.detachedFromTarget", _:
                raise Lost("the page crashed or closed")

    def serve(self, request: str, address: str) -> None:
        """Every request is answered from here."""
        path = unquote(urlsplit(address).path)[1:]
        found = address.startswith(f"{ORIGIN}/") and path in self.files
        kind = f"{TYPES.get(PurePosixPath(path).suffix, 'text/plain')}; charset=utf-8"
        headers = {"Content-Type": kind, "Content-Security-Policy": POLICY}
        self.post(
            "Fetch.fulfillRequest",
            requestId=request,
            responseCode=200 if found or path == "favicon.ico" else 404,
            responseHeaders=[{"name": name, "value": value} for name, value in headers.items()],
            body=base64.b64encode(self.files[path].encode() if found else b"").decode(),
        )

    def evaluate(self, function: str, argument: object = None) -> Any:
        """In a world of its own, whose functions the page's scripts cannot replace."""
        answer = self.ask(
            "Runtime.callFunctionOn",
            functionDeclaration=function,
            arguments=[{"value": argument}],
            executionContextId=self.world,
            awaitPromise=True,
            returnByValue=True,
        )
        if "exceptionDetails" in answer:
            raise Lost(answer["exceptionDetails"]["text"])
        return answer["result"].get("value")

    def open(self, visit: int) -> None:
        if visit:
            self.evaluate("() => { localStorage.clear(); sessionStorage.clear(); }")
        self.ask("Page.navigate", url=f"{ORIGIN}/index.html?{visit}")
        self.world = self.ask("Page.createIsolatedWorld", frameId=self.frame)["executionContextId"]
        self.evaluate(LOADED)

    def screenshot(self) -> str:
        self.ask("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
        self.evaluate("() => scrollTo({left: 0, top: 0, behavior: 'instant'})")
        # The browser's own record, which holds closed shadow trees too.
        snapshot = self.ask("DOMSnapshot.captureSnapshot", computedStyles=[])
        names = (name for part in snapshot["documents"] for name in part["nodes"]["nodeName"])
        used = IMAGE_TAGS & {snapshot["strings"][name].lower() for name in names}
        self.faults += [f"the page has a <{name}>" for name in sorted(used)]
        return str(self.ask("Page.captureScreenshot", optimizeForSpeed=True)["data"])

    def act(self, name: str, text: str | None) -> bool:
        """The mouse lands on whatever is on top, so a covered control does nothing."""
        if not (centre := self.evaluate(CENTRE, name)):
            return False
        for kind in ("mousePressed", "mouseReleased"):
            self.ask("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **centre)
        if text is not None:
            self.evaluate("() => document.activeElement?.select?.()")
            self.ask("Input.insertText", text=text)
        return True


def main() -> None:
    request = json.load(sys.stdin)
    program = next(filter(None, map(shutil.which, request["programs"])))
    tab = Tab(program, request["files"], request["viewport"])
    print("ready", flush=True)
    screenshots, texts = [], []
    try:
        tab.open(0)
        screenshots.append(tab.screenshot())
        for number, scenario in enumerate(request["scenarios"]):
            if tab.faults:
                break
            if number:
                tab.open(number)
            acted = all(tab.act(*action) for action in scenario["actions"])
            texts.append(tab.evaluate(TEXTS, scenario["read"]) if acted else [])
            if not number:
                screenshots.append(tab.screenshot())
    except Lost as error:
        tab.faults.append(str(error))
    faults = [fault[:300].encode(errors="replace").decode() for fault in tab.faults[:10]]
    print(json.dumps({"faults": faults, "screenshots": screenshots, "texts": texts}))


if __name__ == "__main__":
    main()
