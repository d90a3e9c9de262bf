"""A long-tailed environment that a very small model can learn."""

from random import Random

from k3.config.tasks import DomainConfig, EnvConfig
from k3.envs import Content, Env, Step, Task
from k3.records.message import Message

MEDIAN_TURNS, SPREAD, MOST_TURNS = 2.0, 1.2, 32

TASK = Task("agent", DomainConfig(envs=(EnvConfig(name=f"{__name__}:Quiz"),), max_tokens=1024))


class Quiz(Env):
    """Each turn shows a digit and wants the next one. The number of turns is log-normal."""

    def generate(self, rng: Random) -> Content:
        turns = min(MOST_TURNS, max(1, round(MEDIAN_TURNS * rng.lognormvariate(0, SPREAD))))
        # The number tells short quizzes apart, so that every split has the same lengths.
        return {"digits": rng.choices(range(10), k=turns), "number": rng.getrandbits(32)}

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", str(problem["digits"][0]))]

    def start(self, problem: Content) -> list[Message]:
        return super().start(problem | {"right": []})

    def step(self, reply: Message) -> Step:
        digits, right = self.state["digits"], self.state["right"]
        right.append(reply.text == answer(digits[len(right)]))
        if len(right) == len(digits):
            return Step(reward=sum(right) / len(right))
        return Step((Message("user", str(digits[len(right)])),))


def answer(digit: int) -> str:
    return str((digit + 1) % 10)
