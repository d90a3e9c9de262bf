"""Environments whose scores are known in advance, for a model that tosses a coin."""

from k3.envs import Env, Step, Work, say
from k3.records.message import Message


class Toss(Env):
    def generate(self, rng):
        return {"number": rng.randrange(10**6)}

    def prompt(self, problem):
        return [Message("user", "Toss")]

    def step(self, reply):
        return Step(reward=float(reply.text == "H"))

    def demonstrate(self, problem, style):
        return [say("H")]


class Judged(Toss):
    needs_judge = True

    def step(self, reply):
        return Step(judged=Work("Toss", reply.text))


class Sandboxed(Toss):
    """Pays for any reply, if it was handed a site's sandbox."""

    full_marks = 0.5

    def step(self, reply):
        return Step(reward=0.5 * (self.sandbox_config.retries == 7))


def worth(completions, worth, **_):
    """A reward function that pays what the prompt's row says, and abstains on 0."""
    print("What a user's code prints must not reach `--json`.")
    return [10.0 * value or None for value in worth]
