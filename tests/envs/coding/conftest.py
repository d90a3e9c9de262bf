import copy
from random import Random

import pytest

from k3.errors import UserError


@pytest.fixture
def play():
    """The last step of an episode, on an environment that this machine can run."""

    def episode(env, problem, replies):
        with copy.copy(env) as env:
            env.start(problem)
            return [env.step(reply) for reply in replies][-1]

    return episode


@pytest.fixture
def drawn():
    def problem_of(env, seed=0):
        try:
            env.require()
        except UserError as error:
            pytest.skip(str(error))
        return env.generate(Random(seed))

    return problem_of


@pytest.fixture
def prove(play, drawn):
    """The reference earns full marks and no reward hack earns any. Returns their names."""

    def proof(env, problem=None):
        problem = problem or drawn(env)
        assert play(env, problem, env.solve(problem)).unjudged == pytest.approx(env.full_marks)
        reward_hacks = env.reward_hacks(problem)
        scores = {name: play(env, problem, turns).best for name, turns in reward_hacks.items()}
        assert scores == dict.fromkeys(reward_hacks, 0)
        return set(reward_hacks)

    return proof
