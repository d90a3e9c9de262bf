"""A pass as a list of C++ kernel calls, which is written once and then run by a single call.

It is to a CPU what a CUDA graph is to a GPU, but serves any number of tokens: each argument is
`constant + per_token · tokens + variable`. For inference, in fp32 or with `Int8Matrix` weights.
"""

import ctypes
import functools
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from k3.kernels import native
from k3.kernels.int8 import BLOCK_WORDS, PANEL, Int8Matrix
from k3.kernels.matmul import PANELS, held_panels, pack_panels
from k3.kernels.mx.reference import BLOCK, E4M3

Run = Callable[[int, Mapping[Hashable, Tensor | int]], None]
"""Takes the number of tokens, and the variables by name. A tensor must be contiguous."""

_SCRATCH, _NAMED = 1, 2
"""Among the variables, of which the first is always 0."""
_LINE = 64


class Operand(NamedTuple):
    """Mirrors cpu.cpp."""

    constant: int = 0
    per_token: int = 0
    variable: int = 0


TOKENS = Operand(per_token=1)


@dataclass(frozen=True, eq=False)
class Rows:
    """A matrix that will exist when the program runs. It has `count` rows for each token."""

    address: Operand
    width: int
    pitch: int
    """Bytes from row to row. Only `copy` takes rows with gaps between them."""
    itemsize: int = 4
    count: int = 1
    base: "Rows | None" = None
    """What it is a view of, whose room must not be given out again."""

    @property
    def rows(self) -> Operand:
        return Operand(per_token=self.count)

    @property
    def numel(self) -> Operand:
        return Operand(per_token=self.count * self.width)

    def view(self, width: int) -> "Rows":
        count = self.count * self.width // width
        return Rows(self.address, width, width * self.itemsize, self.itemsize, count, self)

    def columns(self, first: int, width: int) -> "Rows":
        address = self.address._replace(constant=self.address.constant + first * self.itemsize)
        return replace(self, address=address, width=width, base=self)

    def __getitem__(self, index: int) -> "Rows":
        """Of `count` matrices with a row for each token, which lie one after the other."""
        address = self.address._replace(per_token=self.address.per_token + index * self.pitch)
        return replace(self, address=address, count=1, base=self)


Argument = Rows | Operand | Tensor | int | float | None


class _Entry(ctypes.Structure):
    _fields_ = (("step", ctypes.c_void_p), ("parameters", ctypes.c_char_p))


@functools.cache
def _entry(name: str) -> tuple[int, str]:
    describe: Any = getattr(native.library(), f"entry_{name}")
    describe.restype = _Entry
    entry = describe()
    return entry.step, entry.parameters.decode()


class Program:
    def __init__(self) -> None:
        self._code = bytearray()
        self._names: dict[Hashable, int] = {}
        self._constants: list[Tensor] = []
        self._free: dict[int, list[int]] = defaultdict(list)
        """By their size, the offsets of matrices that nothing refers to any more."""
        self._token_bytes = 0
        self._scratch, self._room = torch.empty(0), 0

    def variable(self, name: Hashable) -> Operand:
        return Operand(variable=self._names.setdefault(name, _NAMED + len(self._names)))

    def named(self, name: Hashable, width: int, itemsize: int = 4) -> Rows:
        """A tensor that each run is given."""
        return Rows(self.variable(name), width, width * itemsize, itemsize)

    def empty(self, width: int, count: int = 1, itemsize: int = 4) -> Rows:
        size = -(-width * count * itemsize // _LINE) * _LINE
        if not (free := self._free[size]):
            free.append(self._token_bytes)
            self._token_bytes += size
        offset = free.pop()
        rows = Rows(Operand(0, offset, _SCRATCH), width, width * itemsize, itemsize, count)
        weakref.finalize(rows, free.append, offset)
        return rows

    def call(self, name: str, *arguments: Argument) -> None:
        """As `native.call`. A tensor's address is taken now."""
        step, parameters = _entry(name)
        self._code += struct.pack("qqq", step, 0, 0)
        for kind, argument in zip(parameters, arguments, strict=True):
            if isinstance(argument, Tensor):
                self._constants.append(argument := argument.contiguous())
                argument = argument.data_ptr()
            operand = argument.address if isinstance(argument, Rows) else argument or 0
            fields = operand if isinstance(operand, Operand) else (operand, 0, 0)
            self._code += struct.pack(f"{kind}qq", *fields)

    def finish(self) -> Run:
        """Runs the calls so far. Later ones can read what it left, in a run of as many tokens."""
        code = torch.frombuffer(self._code + bytes(8), dtype=torch.int64)
        names = list(self._names)
        variables = torch.zeros(_NAMED + len(names), dtype=torch.int64)
        filled = variables.numpy()[_SCRATCH:]
        self._code, self._names = bytearray(), {}

        def run(tokens: int, values: Mapping[Hashable, Tensor | int]) -> None:
            if (needed := tokens * self._token_bytes) > self._room:
                self._scratch, self._room = torch.empty(needed, dtype=torch.uint8), needed
            given = (self._scratch, *map(values.__getitem__, names))
            filled[:] = [x if type(x) is int else x.data_ptr() for x in given]  # type: ignore[union-attr]
            native.call("run_program", code, tokens, variables)

        return run

    def copy(
        self,
        x: Rows,
        to: Rows | None = None,
        *,
        take: Operand | None = None,
        put: Operand | None = None,
        rows: Operand | None = None,
    ) -> Rows:
        """to[put] = x[take], for so many `rows`."""
        to = to or self.empty(x.width, x.count, x.itemsize)
        size = to.width * to.itemsize
        self.call("copy_rows", rows or x.rows, size, x, x.pitch, take, to, to.pitch, put)
        return to

    def cat(self, *parts: Rows) -> Rows:
        y, first = self.empty(sum(part.width for part in parts), 1, parts[0].itemsize), 0
        for part in parts:
            self.copy(part, y.columns(first, part.width))
            first += part.width
        return y

    def add(self, x: Rows, other: Rows | Tensor) -> Rows:
        """In place. A tensor is one row."""
        self.call("add_rows", x.rows, x.width, x, other, x.width * isinstance(other, Rows))
        return x

    def sigmoid(self, x: Rows, times: Rows | None = None) -> Rows:
        """In place."""
        self.call("sigmoid_times", x.numel, x, times)
        return x

    def rms_norm(self, x: Rows, weight: Tensor, eps: float, gate: Rows | None = None) -> Rows:
        y, size = self.empty(x.width, x.count), len(weight)
        self.call("rms_norm_forward", x.view(size).rows, size, eps, x, weight, gate, y)
        return y

    def round_mxfp8(self, x: Rows) -> Rows:
        y = self.empty(x.width, x.count)
        self.call("round_mx", x.view(BLOCK).rows, *E4M3, x, y)
        return y

    def linears(
        self,
        x: Rows,
        *weights: Tensor | Int8Matrix,
        offsets: Tensor | None = None,
        rows: Operand | None = None,
    ) -> list[Rows]:
        """As `linears`, or with `offsets` as `grouped_linear`; of so many `rows`."""
        products, rows, k, rounded = [], rows or x.rows, x.width, None
        for w in weights:
            if isinstance(w, Int8Matrix):
                panels, blocks, bits = w.codes.shape[:3]
                if rounded is None:
                    rounded = self.empty(blocks * BLOCK_WORDS, x.count)
                    self.call("int8_round", rows, blocks, x, rounded)
                y, matrix = self.empty(n := panels * PANEL, x.count), (w.codes, w.scales)
                self.call("int8_product", bits, rows, n, blocks, rounded, *matrix, y)
            else:
                (groups, n), held = (1, *w.shape)[-3:-1], held_panels(w)
                layout, b = (0, w) if held is None else (PANELS, held)
                y, strided = self.empty(n, x.count), (b, b.numel() // groups, 1, k)
                self.call("grouped_product", layout, groups, offsets, rows, n, k, x, *strided, 0, y)
            products.append(y)
        return products

    def by_head(self, x: Rows, weights: Tensor) -> Rows:
        """Each head's columns of x meet its own of weights: [heads, out, in]."""
        (heads, n, k), panels = weights.shape, pack_panels(weights)
        y = self.empty(heads * n)
        self.call("head_products", TOKENS, heads, n, k, panels.shape[1], x, panels, y)
        return y
