"""What a browser saw of a page, and how that compares with a design."""

import base64
import functools
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.web.design import HEIGHT, PAGE, WIDTH, Design, Scenario
from k3.records.message import Picture
from k3.sandbox import Limits, SandboxError, open_sandbox

BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
LIMITS = Limits(40, 180, memory_bytes=2**32, processes=512, output_bytes=2**24, disk_bytes=2**28)
LOOKS = 0.4
"""The share of the score that rests on pixels."""
BLUR = 8

_BROWSER = Path(__file__).with_name("browser.py").read_text("utf-8")

Files = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Seen:
    faults: list[str]
    screenshots: list[str]
    """PNG in base 64: at the start, and after the first scenario."""
    texts: list[list[str | None]]

    def picture(self, index: int = 0) -> Picture:
        with Image.open(io.BytesIO(base64.b64decode(self.screenshots[index]))) as image:
            return Picture(np.array(image.convert("RGB"))[None])


def visit(config: SandboxConfig, files: Files, scenarios: tuple[Scenario, ...]) -> Seen:
    if PAGE not in dict(files):
        return Seen([f"there is no {PAGE}"], [], [])
    request = {
        "programs": BROWSERS,
        "viewport": {"width": WIDTH, "height": HEIGHT},
        "files": dict(files),
        "scenarios": [{"actions": s.actions, "read": list(dict(s.expected))} for s in scenarios],
    }
    execution = open_sandbox(config, limits=LIMITS).python(_BROWSER, json.dumps(request))
    ready, _, answer = execution.stdout.partition(b"\n")
    if ready != b"ready":
        raise SandboxError(f"the browser did not start: {execution.report(1000)}")
    if not execution.succeeded:
        return Seen([f"the browser was stopped ({execution.exceeded or 'a crash'})"], [], [])
    return Seen(**json.loads(answer))


@functools.lru_cache(maxsize=256)
def reference(config: SandboxConfig, design: Design) -> Seen:
    seen = visit(config, ((PAGE, design.reference),), design.scenarios[:1])
    if seen.faults:
        raise SandboxError(f"the reference page failed: {seen.faults[0]}")
    return seen


def similarity(picture: Picture, model: Picture) -> float:
    """1 for equal pictures; 0 for one no nearer than the best plain colour. Pixels are pooled, so
    that text a little out of place loses little."""
    if picture.frames.shape != model.frames.shape:
        return 0.0
    ours, theirs = (
        np.asarray(Image.fromarray(p.frames[0]).reduce(BLUR), np.float32) for p in (picture, model)
    )
    plain = np.abs(theirs - np.median(theirs, axis=(0, 1))).sum()
    return max(0.0, 1 - float(np.abs(ours - theirs).sum() / plain))


def score(seen: Seen, model: Seen, design: Design) -> float:
    """The share of scenarios passed, times what the looks leave of it. Looks alone earn nothing."""
    # Text that changes while no pixel does is not the text on view.
    if seen.faults or seen.screenshots[0] == seen.screenshots[1]:
        return 0.0
    expected = [list(dict(scenario.expected).values()) for scenario in design.scenarios]
    passed = np.mean([found == texts for found, texts in zip(seen.texts, expected, strict=True)])
    looks = np.mean([similarity(seen.picture(index), model.picture(index)) for index in (0, 1)])
    return float(passed * (1 - LOOKS * (1 - looks)))
