"""Runs a file's tests against a program that lives in another process. It runs in the sandbox.

The tests see the program's names as proxies. Only plain data crosses, so nothing that the program
defines takes part in a comparison, and the program never holds the tests or the verdict's pipe.
"""

import builtins
import contextlib
import ctypes
import importlib
import json
import operator
import os
import random
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

PR_SET_DUMPABLE = 4
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def pack(value: Any, refer: Callable[[Any], int]) -> Any:
    """As JSON. What is not data stays where it is, and goes by number."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, dict):
        return ["dict", [pack(item, refer) for item in value.items()]]
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [pack(item, refer) for item in value]]
    return ["object", refer(value)]


def unpack(packed: Any, find: Callable[[int], Any]) -> Any:
    match packed:
        case None | bool() | float() | str():
            return packed
        case ["int", digits]:
            return int(digits, 16)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", parts]:
            return complex(*parts)
        case ["object", int(number)]:
            return find(number)
    name, items = packed
    return (COLLECTIONS | {"dict": dict})[name](unpack(item, find) for item in items)


def serve(requests: int, answers: int) -> None:
    """The program's process."""
    scope: dict[str, Any] = {"__name__": "solution"}
    objects: list[Any] = []

    def refer(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    operations: dict[str, Callable[..., Any]] = {
        "load": lambda source: exec(source, scope),
        "names": lambda: list(scope),
        "name": scope.__getitem__,
        "call": lambda function, arguments, keywords: function(*arguments, **keywords),
        "get": getattr,
        "set": setattr,
        "item": operator.getitem,
        "truth": bool,
        "items": list,
    }
    with os.fdopen(answers, "w") as out:
        for line in os.fdopen(requests):
            operation, *operands = unpack(json.loads(line), objects.__getitem__)
            try:
                answer = [None, pack(operations[operation](*operands), refer)]
            except Exception as error:
                known = (c.__name__ for c in type(error).__mro__ if c.__module__ == "builtins")
                answer = [next(known), str(error)]
            print(json.dumps(answer), file=out, flush=True)


class Program:
    """Starts the program's process. Do so before the tests are read, or it inherits them."""

    def __init__(self) -> None:
        (requests, ask), (hear, answers) = os.pipe(), os.pipe()
        if not os.fork():
            try:
                for descriptor in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                os.close(ask)
                serve(requests, answers)
            finally:
                os._exit(0)
        os.close(answers)
        self.requests, self.answers = os.fdopen(ask, "w"), os.fdopen(hear)
        self.called = False

    def ask(self, *request: Any) -> Any:
        self.called |= request[0] == "call"
        try:
            print(json.dumps(pack(request, _number)), file=self.requests, flush=True)
            raised, packed = json.loads(self.answers.readline())
            if not raised:
                return unpack(packed, lambda number: Proxy(self, number))
            kind = getattr(builtins, raised)
            # StopIteration would quietly end a test's loop, and SystemExit the tests.
            harmless = issubclass(kind, Exception) and not issubclass(kind, StopIteration)
            error = (kind if harmless else RuntimeError)(str(packed))
        except Exception:
            os._exit(1)  # Past any `except` in the tests.
        raise error


class Proxy:
    """One of the program's objects. It equals only itself, and has no order and no arithmetic."""

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_program=program, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._program.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._program.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._program.ask("set", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._program.ask("item", self, key)

    def __bool__(self) -> bool:
        return self._program.ask("truth", self) is True

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = self._program.ask("items", self)
        return iter(items)


def _number(value: Any) -> int:
    if not isinstance(value, Proxy):
        raise TypeError("only data can be passed to the program")
    return int(value._number)


def examine() -> None:
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    program = Program()
    print("ready", flush=True)
    request = json.load(sys.stdin)
    scope: dict[str, Any] = {"__name__": "tests"}
    for source in request["given"]:
        # The solution may import what is not installed; the tests seldom need it.
        with contextlib.suppress(ImportError):
            exec(source, scope)
    for source in request["program"]:
        program.ask("load", source)
    scope.pop(entry := request["entry"], None)
    # The program cannot replace what the tests compare with: `abs`, `math` or a given function.
    for name in program.ask("names"):
        if name == entry or (name in request["words"] and name not in scope | vars(builtins)):
            standard = name != entry and name in sys.stdlib_module_names
            scope[name] = importlib.import_module(name) if standard else program.ask("name", name)
    random.seed(0)
    # Tests that were written for a test runner import the program, and call nothing themselves.
    sys.modules["solution"] = solution = ModuleType("solution")
    vars(solution).update(scope)
    exec(request["tests"], scope)
    for name, value in list(scope.items()):
        if value is not vars(solution).get(name):
            _run_as_test(name, value)
    if program.called:
        print("\npassed")


def _run_as_test(name: str, value: object) -> None:
    unittest = sys.modules.get("unittest")
    if name.startswith("test") and isinstance(value, FunctionType):
        if not value.__code__.co_argcount:
            value()
    elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()


if __name__ == "__main__":
    examine()
