"""A scripted model behind the engine's interface: one token a pass."""

from itertools import count
from random import Random

import numpy as np

from k3.chat import ChatFormat, train_tokenizer
from k3.config.tasks import DomainConfig
from k3.envs import Problem, Task
from k3.infer.engine import Completion
from k3.records.message import Message
from k3.rl.rollout import Assignment

CHAT = ChatFormat(train_tokenizer(["message think response"], 520), "short")
PROMPT = CHAT.render([], effort=None).tokens


def said(text, thinking=""):
    rendered = CHAT.render([Message("assistant", text, thinking)], effort=None, prompt=False)
    return rendered.tokens[len(PROMPT) :]


def at_random(prompt, seed):
    rng = Random(f"{seed} {len(prompt)}")
    return said(rng.choice("012"), "m" * rng.randrange(12))


def tally(max_tokens=4000, **content):
    task = Task("agent", DomainConfig(envs=[{"name": "toy_envs:Tally"}], max_tokens=max_tokens))
    return Assignment(task, Problem(task.config.envs[0], {"turns": 1} | content), "max")


class Puppet:
    """`turn(prompt, seed)` gives a whole reply. Each open request claims `claim` of the cache."""

    batch_size = 64

    def __init__(self, turn=at_random, claim=0.0):
        self.turn, self.claim, self.version = turn, claim, 0
        self.open, self.tickets, self.requests, self.loads = {}, count(), [], []

    @property
    def pressure(self):
        return self.claim * len(self.open)

    def submit(self, request, sampling):
        tokens, ticket = list(request.tokens), next(self.tickets)
        start = max(i for i in range(len(tokens) + 1) if tokens[i - len(PROMPT) : i] == PROMPT)
        rest = self.turn(tokens[:start], request.seed)[len(tokens) - start :]
        self.open[ticket] = [len(tokens), rest[: request.max_tokens], 0]
        self.requests.append((len(tokens), request.max_tokens, request.seed))
        return ticket

    def step(self):
        self.loads.append(len(self.open))
        for state in self.open.values():
            state[2] += 1
        done = [ticket for ticket, (_, rest, n) in self.open.items() if n == len(rest)]
        return {ticket: self._close(ticket, "stop") for ticket in done}

    def pause(self, tickets):
        return [self._close(ticket, "paused") for ticket in tickets]

    def _close(self, ticket, finish):
        given, rest, n = self.open.pop(ticket)
        experts = np.full((given + n - 1 if n else 0, 1, 1), self.version, np.int16)
        return Completion(rest[:n], np.full(n, -0.5, np.float32), finish, self.version, experts, n)
