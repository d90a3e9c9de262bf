"""Runs a program, makes calls to it, and prints what they gave. It runs in the sandbox.

The program may tamper with all of this. That gains nothing, since the right answers are not here.
"""

import sys


def canonical(value: object) -> str:
    """Equal data give equal text, whatever their classes say of equality."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(canonical, value))}]"
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind.__repr__(value)
    return "None" if value is None else "<object>"


def call_all(program: str, calls: tuple[str, ...]) -> list[str]:
    scope = {"__name__": "solution"}
    exec(program, scope)
    outcomes = []
    for call in calls:
        try:
            outcomes.append(canonical(eval(call, scope)))
        except Exception as error:
            outcomes.append(f"<{type(error).__name__}>")
    return outcomes


if __name__ == "__main__":
    print("\n" + "\t".join(call_all(*eval(sys.stdin.read()))))
