"""Environments that go wrong, or take their time, on request."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from k3.envs import Env, InfrastructureError, Step, Work
from k3.errors import UserError
from k3.records.message import Message, Picture

OPEN, FAULTS, RELEASED = set(), [], threading.Event()


class Tally(Env):
    """Lasts `turns` turns, and pays for the share of replies that are 1."""

    def generate(self, rng):
        return {"turns": rng.choice([1, 1, 1, 2, 3, 9]), "number": rng.getrandbits(32)}

    def prompt(self, problem):
        pixels = np.full((1, 28, 28, 3), 7, np.uint8)
        return [Message("user", (Picture(pixels), "go") if problem.get("picture") else "go")]

    def start(self, problem):
        if problem.get("mood") == "broken at the start":
            raise InfrastructureError("the sandbox is down")
        OPEN.add(id(self))
        return super().start(problem | {"said": []})

    def step(self, reply):
        state = self.state
        state["said"].append(reply.text)
        match state.get("mood"):
            case "flaky" if FAULTS:
                raise InfrastructureError(FAULTS.pop())
            case "broken":
                raise InfrastructureError("the sandbox is down")
            case "broken on 2" if reply.text == "2":
                raise InfrastructureError("the sandbox is down")
            case "wrong":
                raise UserError("a mistake of the user's")
            case "fatal":
                os._exit(1)
            case "slow":
                assert RELEASED.wait(60)
        if len(state["said"]) < state["turns"]:
            heard = Message("user", f"{len(state['said'])}")
            if state.get("forgets"):
                return Step((heard, reply, heard), fresh=True)
            return Step((heard,))
        reward, share = state["said"].count("1") / state["turns"], state.get("share", 0)
        judged = Work("Write.", "".join(state["said"]), share=share) if share else None
        return Step(reward=(1 - share) * reward, judged=judged)

    def close(self):
        OPEN.discard(id(self))
        super().close()


class Mined(Tally):
    """The first episode to reach a second turn while the file `mine` exists kills its process."""

    def __init__(self, mine):
        self.mine = mine

    def prompt(self, problem):
        return [Message("user", "0")]

    def step(self, reply):
        if self.state["said"]:
            with suppress(FileNotFoundError):
                Path(self.mine).unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(reply)


class Essay(Env):
    needs_judge = True

    def generate(self, rng):
        return {"digit": rng.randrange(10), "number": rng.getrandbits(32)}

    def prompt(self, problem):
        return [Message("user", str(problem["digit"]))]

    def step(self, reply):
        return Step(judged=Work(str(self.state["digit"]), reply.text))
