"""In serving, the draft runs only as far as it pays."""

import numpy as np

from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.infer.speculate import Pace


def test_a_useless_draft_guesses_little_and_mostly_rests(tiny, fed):
    engine = BuiltinEngine(tiny(), Compute(), 7, serving=True)
    engine.generate([Request([1], 150)], Sampling(-1, 0))
    assert 150 < sum(fed) < 150 * 1.3
    assert any(size > 1 for size in fed[100:])


def test_chances_follow_how_often_guesses_of_that_confidence_stood():
    pace, rng = Pace(guess=0.3, check=1.4), np.random.default_rng(0)
    confidence = np.log(np.float32([0.999, 0.6, 0.1]))
    for _ in range(200):
        right = rng.random((8, 3)) < [0.9, 0.8, 0.5]
        pace.learn(np.tile(confidence, (8, 1)), right.cumprod(1).sum(1))
    np.testing.assert_allclose(pace.chances(confidence), [0.9, 0.8, 0.5], atol=0.05)
