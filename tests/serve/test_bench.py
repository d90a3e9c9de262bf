"""The serving benchmark works, and its verdicts can fail. Its speeds are not tested."""

import sys
from random import Random

from k3.cli.benchmarks import serve
from k3.cli.benchmarks import serve as serve_model
from k3.config.compute import Compute

BRIEF = {"REPLY": 6, "DOCUMENT": 16, "TURN": 8, "CONVERSATIONS": 1, "SINGLES": 2, "SAMPLES": 8}
BRIEF |= {"STREAM_REQUESTS": 4, "SHORTS": 2, "LONGS": 2, "MIXED": 60, "WARM_UP": 10}


def test_it_runs_without_a_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)  # The race is tested with GGUF.
    for name, value in BRIEF.items():
        monkeypatch.setattr(serve, name, value)
    for name in ("STEPS", "DRAFT_STEPS"):
        monkeypatch.setattr(serve_model, name, 2)
    ratios = {ratio.name: ratio for ratio in serve.measure(Compute())}
    assert ratios["tenth turn: same output"].met and ratios["draft: same output"].met
    assert (
        ratios["60 mixed requests: share of 5xx"].detail
        == "48 answered or left, 12 refused, 0 failed"
    )


def test_the_test_of_equal_distribution_tells_a_skewed_sampler():
    rng = Random(0)

    def replies(*weights):
        return [(rng.choices("abc", weights)[0], str(rng.random())) for _ in range(serve.SAMPLES)]

    fair = replies(1, 1, 1)
    assert serve.equal_distribution(fair, replies(1, 1, 1))[0] > 0.01
    assert serve.equal_distribution(fair, replies(4, 1, 1))[0] < 0.01
