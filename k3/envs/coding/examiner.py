"""Runs a file's tests against a program that lives in another process. It runs in the sandbox.

Data crosses by value, and all else by reference. So nothing that the program defines takes part in
a comparison, and the program never holds the tests or the verdict's pipe. Of what the tests pass,
it can only call a function, advance an iterator, or use an object of the tests' own classes.
"""

import builtins
import contextlib
import copy
import ctypes
import importlib
import json
import operator
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

PR_SET_DUMPABLE = 4
MUTABLE: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, deque, bytearray)}
IMMUTABLE: dict[str, Any] = {kind.__name__: kind for kind in (tuple, frozenset)}
TYPES = MUTABLE | IMMUTABLE | {kind.__name__: kind for kind in (bool, int, float, str, bytes)}
VALUES: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": lambda v: [v.real, v.imag],
    "builtins.range": lambda v: [v.start, v.stop, v.step],
    "builtins.slice": lambda v: [v.start, v.stop, v.step],
    "fractions.Fraction": lambda v: [v.numerator, v.denominator],
    "decimal.Decimal": lambda v: [str(v)],
    "datetime.date": lambda v: [v.year, v.month, v.day],
    "datetime.datetime": lambda v: [*v.timetuple()[:6], v.microsecond, v.tzinfo],
    "datetime.time": lambda v: [v.hour, v.minute, v.second, v.microsecond, v.tzinfo],
    "datetime.timedelta": lambda v: [v.days, v.seconds, v.microseconds],
    "datetime.timezone": lambda v: [v.utcoffset(None)],
}
"""The arguments that build each again."""
ON_OBJECTS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "get": getattr,
    "set": setattr,
    "item": operator.getitem,
    "truth": bool,
    "length": len,
    "text": str,
    "iterate": iter,
    "next": lambda iterator: [item for _, item in zip(range(1), iterator, strict=False)],
}


def contents(container: Any) -> list[Any]:
    pairs = isinstance(container, dict)
    return [x for pair in container.items() for x in pair] if pairs else list(container)


def refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


class Peer:
    """One end of the pipes. While it waits for an answer, it answers the other end's requests.

    A request lends its lists and dictionaries, and the answer says which of them were changed.
    """

    def __init__(self, hear: int, tell: int, operations: dict[str, Callable[..., Any]]) -> None:
        self.hear, self.tell, self.operations = os.fdopen(hear), os.fdopen(tell, "w"), operations
        self.objects: dict[int, Any] = {}
        self.proxies: dict[int, Proxy] = {}
        self.copies = False
        """Calls get copies of their arguments."""
        self.called = self.changed = False

    def ask(self, *request: Any) -> Any:
        if request[0] == "call":
            self.called = True
            request = (*request[:2], *map(_copied, request[2:])) if self.copies else request
        lent: dict[int, Any] = {}
        try:
            self._send(["ask", self.pack(request, lent)])
            while (message := json.loads(self.hear.readline()))[0] == "ask":
                self.answer(message[1])
            _, raised, packed, changes = message
            for number, items in changes:
                refill(lent[number], [self.unpack(item, lent) for item in items])
                self.changed = True
            value = self.unpack(packed, lent)
            if not raised:
                return value
            kind = getattr(builtins, raised)
            # StopIteration would quietly end a test's loop, and SystemExit the tests.
            harmless = issubclass(kind, Exception) and not issubclass(kind, StopIteration)
            error = (kind if harmless else RuntimeError)(str(value))
        except Exception:
            os._exit(1)  # Past any `except` in the tests.
        raise error

    def answer(self, request: Any) -> None:
        borrowed: dict[int, Any] = {}
        operation, *operands = self.unpack(request, borrowed)
        before = {number: contents(container) for number, container in borrowed.items()}
        known = {id(container): number for number, container in borrowed.items()}
        try:
            raised, value = None, self.operations[operation](*operands)
        except Exception as error:
            kinds = (c.__name__ for c in type(error).__mro__ if c.__module__ == "builtins")
            raised, value = next(kinds), str(error)
        changes = []
        sent: dict[int, Any] = {}
        for number, old in before.items():
            new = contents(borrowed[number])
            if len(new) != len(old) or any(map(operator.is_not, new, old)):
                changes.append([number, [self.pack(item, sent, known) for item in new]])
        self._send(["answer", raised, self.pack(value, sent, known), changes])

    def _send(self, message: list[Any]) -> None:
        print(json.dumps(message), file=self.tell, flush=True)

    def pack(self, value: Any, sent: dict[int, Any], known: dict[int, int] | None = None) -> Any:
        """As JSON. `known` numbers the containers that the other end lent, by their ids."""
        kind = type(value)
        if kind.__module__ == "numpy":
            return self.pack(value.tolist(), sent, known)
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int | bytes):
            return ["int", hex(value)] if isinstance(value, int) else ["bytes", value.hex()]
        if kind is Proxy:
            return ["yours", value._number]
        if kind is type and value in TYPES.values():
            return ["type", value.__name__]
        if known and id(value) in known:
            return ["again", known[id(value)]]
        # An answer's own containers have negative numbers, apart from the request's.
        number = id(value) if known is None else -id(value)
        if number in sent:
            return ["again", number]
        if (name := f"{kind.__module__}.{kind.__name__}") in VALUES:
            return ["value", name, [self.pack(part, sent, known) for part in VALUES[name](value)]]
        for name, container in (MUTABLE | IMMUTABLE).items():
            if isinstance(value, container):
                sent |= {number: value} if name in MUTABLE else {}
                return [name, number, [self.pack(item, sent, known) for item in contents(value)]]
        self.objects[id(value)] = value
        return ["mine", id(value)]

    def unpack(self, packed: Any, seen: dict[int, Any]) -> Any:
        match packed:
            case None | bool() | float() | str():
                return packed
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["type", name]:
                return TYPES[name]
            case ["again", number]:
                return seen[number]
            case ["yours", number]:
                return self.objects[number]
            case ["mine", int(number)]:
                return self.proxies.setdefault(number, Proxy(self, number))
            case ["value", name, parts] if name in VALUES:
                module, kind = name.split(".")
                arguments = (self.unpack(part, seen) for part in parts)
                return getattr(importlib.import_module(module), kind)(*arguments)
        name, number, items = packed
        if name in IMMUTABLE:
            return IMMUTABLE[name](self.unpack(item, seen) for item in items)
        container = seen[number] = MUTABLE[name]()
        refill(container, [self.unpack(item, seen) for item in items])
        return container


def _copied(arguments: Any) -> Any:
    """A generator cannot be copied, and is used up in any case."""
    values = arguments.values() if isinstance(arguments, dict) else arguments
    return copy.deepcopy(arguments, {id(v): v for v in values if isinstance(v, GeneratorType)})


class Proxy:
    """One of the other end's objects. It equals only itself, and has no order and no arithmetic."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._peer.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._peer.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._peer.ask("set", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._peer.ask("item", self, key)

    def __bool__(self) -> bool:
        return self._peer.ask("truth", self) is True

    def __len__(self) -> Any:
        return self._peer.ask("length", self)

    def __str__(self) -> Any:
        return self._peer.ask("text", self)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._peer.ask("iterate", self)
        while item := self._peer.ask("next", iterator):
            yield item[0]

    def __next__(self) -> Any:
        if item := self._peer.ask("next", self):
            return item[0]
        raise StopIteration

    def __deepcopy__(self, memo: object) -> "Proxy":
        return self


def serve(requests: int, answers: int) -> None:
    """The program's process."""
    scope: dict[str, Any] = {"__name__": "solution"}
    own: dict[str, Callable[..., Any]] = {
        "load": lambda source: exec(source, scope),
        "names": lambda: list(scope),
        "name": scope.__getitem__,
    }
    tests = Peer(requests, answers, ON_OBJECTS | own)
    for line in tests.hear:
        tests.answer(json.loads(line)[1])


def start_program() -> Peer:
    """Call this before the tests are read, or the program's process inherits them."""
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

    def guarded(operation: str) -> Callable[..., Any]:
        def run(target: Any, *operands: Any) -> Any:
            of_the_tests = type(target).__module__ == "tests"
            if operation in ("get", "set"):
                name = operands[0]
                is_method = operation == "set" and callable(getattr(type(target), name, None))
                if not of_the_tests or name.startswith("__") or is_method:
                    raise AttributeError(name)
            program.changed |= of_the_tests
            return ON_OBJECTS[operation](target, *operands)

        return run

    program = Peer(hear, ask, {operation: guarded(operation) for operation in ON_OBJECTS})
    return program


def examine() -> None:
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    program = start_program()
    print("ready", flush=True)
    request = json.load(sys.stdin)
    program.copies = request["copies"]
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
        print("\nchanged" if program.changed else "\npassed")


def _run_as_test(name: str, value: object) -> None:
    unittest = sys.modules.get("unittest")
    if name.startswith("test") and isinstance(value, FunctionType):
        if not value.__code__.co_argcount:
            value()
    elif unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()


if __name__ == "__main__":
    examine()
