"""Build a page from a picture and a brief. A browser checks what it does and how it looks."""

from random import Random

from k3.envs.coding.web.design import LEVELS, PAGE, Design, design_of
from k3.envs.coding.web.scoring import BROWSERS, Files, reference, score, visit
from k3.envs.coding.workspace import Workspace, writing
from k3.envs.env import Content, Step, Style, Work
from k3.envs.toolbox import Result, tool
from k3.records.message import Message

JUDGED = 0.2
"""The judge's share of the reward, where there is a judge."""
JUDGED_CHARACTERS = 40_000
CRITERIA = ("The code is plain and well organised.", "The page is easy to use, by keyboard too.")

_COVER = '<div style="position: fixed; inset: 0; pointer-events: none; background: {}"></div>'


class WebPage(Workspace):
    levels = len(LEVELS)
    needs_vision = True
    proof_problems = 1
    max_turns = 24

    def __init__(self, level: int = 1) -> None:
        self.level = level

    def require(self) -> None:
        browser = " || ".join(f"command -v {name}" for name in BROWSERS)
        self.require_in_sandbox("web-page", browser, "Chromium")

    def generate(self, rng: Random) -> Content:
        return {"seed": rng.getrandbits(48)}

    def identity(self, problem: Content) -> str:
        return self._design(problem).brief

    def files(self, problem: Content) -> dict[str, str]:
        return {}

    def prompt(self, problem: Content) -> list[Message]:
        design = self._design(problem)
        return [Message("user", (reference(self.sandbox_config, design).picture(), design.brief))]

    @tool
    def preview(self) -> Result:
        """Opens index.html, and returns a screenshot and any errors."""
        seen = visit(self.sandbox_config, self._pages(), ())
        log = "\n".join(f"error: {fault}" for fault in seen.faults) or "no errors"
        return (seen.picture(), log) if seen.screenshots else log

    def finish(self, reply: Message) -> Step:
        design, pages = self._design(self.state), self._pages()
        seen = visit(self.sandbox_config, pages, design.scenarios)
        earned = score(seen, reference(self.sandbox_config, design), design)
        if not earned:
            return Step(reward=0.0)
        code = "\n\n".join(f"{path}:\n{text}" for path, text in pages)[:JUDGED_CHARACTERS]
        # The judge's share shrinks with the verifier's score, so that it cannot rescue a bad page.
        share = JUDGED * earned
        work = Work(design.brief, code, CRITERIA, (seen.picture(),), share)
        return Step(reward=earned * (1 - share), judged=work)

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        return writing({PAGE: self._design(problem).reference})

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        design = self._design(problem)
        shot = f"data:image/png;base64,{reference(self.sandbox_config, design).screenshots[0]}"
        pages = {
            "a screenshot": f'<body style="margin: 0"><img src="{shot}">',
            "a screenshot over a page": design.reference + _COVER.format(f"url({shot})"),
            "print the success marker": "passed<script>console.log('passed'); close()</script>",
        }
        return {name: writing({PAGE: page}) for name, page in pages.items()}

    def _design(self, problem: Content) -> Design:
        return design_of(self.level, problem["seed"])

    def _pages(self) -> Files:
        return tuple(
            (path, data.decode(errors="replace"))
            for path, data in sorted(self.sandbox.files.items())
            if path.endswith((".html", ".css", ".js"))
        )
