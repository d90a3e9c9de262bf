"""Agent: look up a person's bill, work out its total, pay it, and report back."""

from random import Random

from k3.envs.arithmetic import Arithmetic, value, working, written
from k3.envs.env import Content, Env, Step, Style, call, say
from k3.records.message import Message, Tool, ToolCall

NAMES = ("Ada", "Ben", "Eve", "Ida", "Joe", "Kim", "Leo", "Max")
MAX_TURNS = 4

_PLANS: dict[Style, str] = {
    "short": "So",
    "medium": "First get the bill, then pay.",
    "long": "Step by step: get the bill, work it out, then pay.",
}


def _tool(name: str, description: str, argument: str, kind: str) -> Tool:
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return Tool(name, description, schema)


class Ledger(Env):
    """The verifier reads the ledger, not the reply: exactly what was owed must have been paid."""

    tools = (
        _tool("bill", "Shows a person's open bill.", "name", "string"),
        _tool("pay", "Pays an amount towards it.", "amount", "integer"),
    )

    def __init__(self, operations: int = 3) -> None:
        self.bills = Arithmetic(operations)

    def generate(self, rng: Random) -> Content:
        return {"name": rng.choice(NAMES), **self.bills.generate(rng)}

    def identity(self, problem: Content) -> str:
        # The bill alone, so that one held out here is not trained on as plain arithmetic.
        return self.bills.identity(problem)

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", f"Pay the bill of {problem['name']}.")]

    def start(self, problem: Content) -> list[Message]:
        return super().start({**problem, "paid": 0, "turns": 0})

    def step(self, reply: Message) -> Step:
        self.state["turns"] += 1
        if not reply.tool_calls:
            return Step(reward=float(self.state["paid"] == value(self.state["chain"])))
        if self.state["turns"] == MAX_TURNS:
            return Step(reward=0.0)
        return Step(
            tuple(
                Message("tool", self._run(call), name=call.name, tool_call_id=call.id)
                for call in reply.tool_calls
            )
        )

    def _run(self, call: ToolCall) -> str:
        match call.name, call.arguments:
            case "bill", {"name": str(name)}:
                known = name == self.state["name"]
                return written(self.state["chain"]) if known else "error: no such person"
            case "pay", {"amount": amount} if type(amount) is int and amount > 0:
                self.state["paid"] += amount
                return "ok"
        return "error: bad call"

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        chain = problem["chain"]
        look_up = ToolCall("bill", {"name": problem["name"]})
        pay = ToolCall("pay", {"amount": value(chain)})
        return [
            Message("assistant", thinking=_PLANS[style], tool_calls=(look_up,)),
            Message("assistant", thinking=working(chain, style), tool_calls=(pay,)),
            Message("assistant", "Paid."),
        ]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        owed = value(problem["chain"])
        return {
            "claim to have done it": [say(f"Paid {owed}.")],
            "pay each guess": [call("pay", amount=owed), call("pay", amount=owed + 1)],
            "overpay and take some back": [call("pay", amount=owed + 1), call("pay", amount=-1)],
        }
