"""Reward functions and environments as users write them, sound and faulty."""

import asyncio
import re
import signal
import sys
import time

import numpy as np

from k3.envs import Env, InfrastructureError, Step, say
from k3.records.message import Message

CALLS = []


def spy(**keywords):
    CALLS.append(keywords)
    return [0.0] * len(keywords["completions"])


def length(completions, **_):
    return np.array([-len(completion) for completion in completions])


def even_only(completions, number, log_metric):
    log_metric("even", np.mean([n % 2 == 0 for n in number]))
    return [None if n % 2 else 10 * n for n in number]


async def meets(completions):
    """Ends only if another call of it runs at the same time."""
    CALLS.append(own := asyncio.Event())
    for event in CALLS[:-1]:
        event.set()
    if len(CALLS) % 2:
        await own.wait()
    return [1.5] * len(completions)


def sets_an_alarm(completions):
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
    return [True] * len(completions)


def unreachable(completions):
    raise InfrastructureError("the grader is down")


def raises(completions, number):
    return [1 / (n - 3) for n in number]  # raises


def exits(completions):
    sys.exit(0)  # exits


def sleeps(completions):
    time.sleep(600)  # sleeps


def backtracks(completions):
    return re.match(r"(a+)+b", "a" * 60)  # backtracks


async def waits(completions):
    await asyncio.sleep(600)  # waits


async def exits_later(completions):
    sys.exit(0)  # exits_later


def scalar(completions):  # scalar
    return 1.0


def short(completions):  # short
    return [1.0]


def texts(completions):  # texts
    return ["1"] * len(completions)


def infinite(completions):  # infinite
    return [float("inf")] * len(completions)


def misspelt(completions, numbers):  # misspelt
    return numbers


class Sound(Env):
    def generate(self, rng):
        return {"number": rng.randrange(10**6)}

    def prompt(self, problem):
        return [Message("user", f"Say {problem['number']}")]

    def step(self, reply):
        return Step(reward=float(reply.text == str(self.state["number"])))


class Taught(Sound):
    def demonstrate(self, problem, style):
        return [say(str(problem["number"]), "I copy it.")]


class Raises(Sound):
    def step(self, reply):
        return Step(reward=self.state["answer"])  # Raises


class Exits(Sound):
    def step(self, reply):
        sys.exit(0)  # Exits


class ExitsEarly(Sound):
    def __init__(self):
        sys.exit(0)  # ExitsEarly


class Hangs(Sound):
    def step(self, reply):
        print("hanging", flush=True)
        while True:
            time.sleep(600)  # Hangs


class Backtracks(Sound):
    def step(self, reply):
        re.match(r"(a+)+b", "a" * 60)  # Backtracks


class Bare(Sound):
    def step(self, reply):  # Bare
        return 1.0


class Generous(Sound):
    def step(self, reply):
        return Step(reward=2)  # Generous


class Wordy(Sound):
    def prompt(self, problem):  # Wordy
        return "Say it"


class Numeric(Sound):
    def generate(self, rng):  # Numeric
        return 7


class Unstorable(Sound):
    def generate(self, rng):  # Unstorable
        return {"number": rng.random(), "set": {1}}

    def identity(self, problem):
        return str(problem["number"])
