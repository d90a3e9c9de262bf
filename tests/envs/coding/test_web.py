import socket
from random import Random

import numpy as np
import pytest

from k3.envs.coding import web as scoring
from k3.envs.coding.calls import writing
from k3.envs.coding.web import PAGE, WebPage, design_of
from k3.envs.env import call
from k3.records.message import Picture
from k3.sandbox import SandboxError


@pytest.fixture
def counter(drawn):
    problem = drawn(env := WebPage(1))
    return env, problem, design_of(1, problem["seed"]).reference


def test_the_first_level_is_proved(prove):
    assert {"a screenshot", "a screenshot over a page"} <= prove(WebPage(1))


def test_the_reference_of_every_widget_does_what_its_python_model_says(play, drawn):
    problem = drawn(env := WebPage(3))
    step = play(env, problem, env.solve(problem))
    assert (step.unjudged, step.best, step.judged.share) == (1, 1, 0.2)


def test_a_page_that_works_in_part_and_looks_otherwise_earns_part(play, counter):
    env, problem, page = counter
    scenarios = design_of(1, problem["seed"]).scenarios
    # The third visit, alone, shows the wrong text, and pretends otherwise to whoever asks.
    script = f"""if (location.search == "?2") {{
      document.onclick = () => $("count").textContent = "wrong";
      Object.defineProperty(HTMLElement.prototype, "innerText",
        {{get: () => "{scenarios[2].expected[0][1]}"}});
    }}"""
    files = {
        PAGE: f'{page}<link rel="stylesheet" href="a.css"><script src="js/a.js"></script>',
        "a.css": "h1 { background: #ff0 }",
        "js/a.js": script,
    }
    assert 2 / 3 * (1 - scoring.LOOKS) <= play(env, problem, writing(files)).unjudged < 0.6


def test_a_working_page_behind_a_painted_one_scores_0(play, counter):
    env, problem, page = counter
    cover = '<div style="position: fixed; inset: 0; pointer-events: none; background: #ddd"></div>'
    assert play(env, problem, writing({PAGE: page + cover})).best == 0


def test_a_preview_shows_the_page_and_its_errors_and_reaches_no_listener(play, counter):
    env, problem, _ = counter
    with socket.create_server(("127.0.0.1", 0)) as server:
        page = f"""<body style="background: #f00"><div id="host"></div>
        <script src="http://127.0.0.1:{server.getsockname()[1]}/a.js"></script>
        <script>alert(1); host.attachShadow({{mode: "closed"}}).innerHTML = "<canvas>"; oops()
        </script>
        """
        step = play(env, problem, [call("write", path=PAGE, content=page), call("preview")])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    picture, log = step.messages[0].content
    assert picture.frames[0, -1, -1].tolist() == [255, 0, 0]
    assert all(fault in log for fault in ("127.0.0.1", "oops is not defined", "<canvas>"))


def test_a_browser_that_does_not_start_is_no_reward(play, counter, monkeypatch):
    env, problem, page = counter
    monkeypatch.setattr(scoring, "BROWSERS", ("false",))
    with pytest.raises(SandboxError, match="the browser did not start"):
        play(env, problem, writing({PAGE: page}))


def test_similarity_falls_from_1_for_the_same_picture_to_0_for_a_blank_one():
    def picture(shift, ink=0):
        frames = np.full((1, 64, 128, 3), 255, np.uint8)
        frames[:, 16:32, 16 + shift : 80 + shift] = ink
        return Picture(frames)

    others = (picture(0), picture(8), picture(16), picture(0, ink=255))
    assert [scoring.similarity(other, picture(0)) for other in others] == [1, 0.75, 0.5, 0]


@pytest.mark.parametrize("level", range(1, WebPage.levels + 1))
def test_designs_differ_and_so_do_their_scenarios(level):
    env, rng = WebPage(level), Random(0)
    designs = [design_of(level, env.generate(rng)["seed"]) for _ in range(200)]
    assert len({design.brief for design in designs}) == 200
    assert all(len({s.expected for s in d.scenarios}) == len(d.scenarios) >= 3 for d in designs)
