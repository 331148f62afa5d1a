"""Seeded random kernels, whose compiled code must agree bit for bit with the interpreter.

Run this file with a first and a last seed to try many more than the tests do.
"""

import os
import random
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

_SIZES = (1, 2, 3, 4, 5, 8, 16, 17, 32, 40, 70)
_GPU_SIZES = _SIZES[:-2]  # whose tiles fit in any GPU's shared memory
_TYPES = ("int8", "uint8", "int16", "int32", "uint32", "int64", "float32", "float64")
_SIDE = 76


class _Writer:
    """Tiles have any shape made of two sizes and 1. Floats hold small integers, so no rounding can differ."""

    def __init__(self, seed: int, sizes: tuple[int, ...]) -> None:
        self.random = random.Random(seed)
        self.dtype = self.random.choice(_TYPES)
        self.sizes = self.random.choices(sizes, k=2)
        self.tiles: dict[str, tuple[int, int]] = {}
        self.scalars = ["n", "m"]
        self.lines = ["import tilework as tw", "import tilework.language as tl", "@tw.jit"]
        self.lines += ["def kernel(x, y, out, counts, n, m):", "    pad = tl.scratch([9, 21], x.dtype)"]
        self.lines.append("    pad.store([0, 0], x.load([1, 1], [9, 21]))")
        self.outputs = self.names = 0
        self.block(1, self.random.randint(4, 8))

    def shape(self) -> tuple[int, int]:
        rows, columns = self.random.choices([*self.sizes, 1], [3, 3, 1], k=2)
        return rows, columns

    def scalar(self) -> str:
        name, number = self.random.choice(self.scalars), self.random.randint(-3, 12)
        return self.random.choice([name, str(number), f"({name} + {number})", f"({name} * {number})", "0"])

    def indices(self, size: int, axis: int) -> str:
        run = f"tl.arange(0, {size})[{('None, :', ':, None')[axis == 0]}]"
        start, step = self.scalar(), self.random.choice([1, 2, 3, 4, 16])
        natural = f"({run} + min(max(n, 0), 9) * {self.random.choice([1, 4, 16])})"
        forms = [f"{start} + {run} * {step}", f"{start} - {run}", f"tl.minimum({run} + {start}, 20)"]
        return self.random.choice([*forms, f"{natural} // {step}", f"{natural} % {step}", f"{run} * {run} % 53"])

    def pointers(self, array: str, shape: tuple[int, int], distinct: bool = False) -> tuple[str, str]:
        """Pointers, and a mask that keeps them inside."""
        rows, columns = (
            f"({self.scalar()} + tl.arange(0, {n})[{key}])"
            if distinct or self.random.random() < 0.5
            else f"({self.indices(n, axis)})"
            for axis, (n, key) in enumerate(zip(shape, (":, None", "None, :"), strict=True))
        )
        last = self.random.choice([9, _SIDE - 1])
        mask = f"({rows} >= 0) & ({rows} < {_SIDE}) & ({columns} > -1) & ({columns} <= {last})"
        mask += self.random.choice(["", "", f" & ({self.condition()})", f" & ({rows} != {columns})"])
        return f"{array} + {rows} * {_SIDE} + {columns}", mask

    def load(self, shape: tuple[int, int]) -> str:
        if self.random.random() < 0.3:
            pointers, mask = self.pointers(self.random.choice("xy"), shape)
            return f"tl.load({pointers}, {mask}, {self.random.choice(['0', '3', 'm'])})"
        at = [self.indices(n, axis) if self.random.random() < 0.25 else self.scalar() for axis, n in enumerate(shape)]
        array, fill = self.random.choice(["x", "x", "y", "y", "pad"]), self.random.choice(["0", "3", "m"])
        return f"{array}.load([{', '.join(at)}], {shape}, fill={fill})"

    def tamed(self, text: str) -> str:
        return f"{f'({text}).to(tl.int32) % 31' if 'float' in self.dtype else text}".join(["(", ").to(x.dtype)"])

    def tile(self, shape: tuple[int, int], depth: int = 2) -> str:
        (rows, columns), choose = shape, self.random.choice
        named = [name for name, own in self.tiles.items() if own == shape]
        if depth == 0 or self.random.random() < 0.15:
            counted = self.tamed(f"({self.indices(rows, 0)}) + ({self.indices(columns, 1)})")
            return choose([*named, *named, self.load(shape), self.load(shape), counted])

        def inner(*sizes: int) -> str:
            return self.tile((sizes[0], sizes[1]) if sizes else shape, depth - 1)

        size, reduction = choose(self.sizes), choose(["sum", "max", "min"])
        operator = choose(["+", "-", "*"] + ["//", "%", "^", ">>"] * ("int" in self.dtype))
        forms = [
            lambda: f"{inner()} {operator} {inner()}",
            lambda: f"{inner(rows, 1)} {operator} {inner(1, columns)}",
            lambda: f"tl.where({inner(choose([rows, 1]), columns)} < {inner()}, {inner()}, {inner(rows, 1)})",
            lambda: f"tl.trans({inner(columns, rows)})",
            lambda: f"tl.dot({inner(rows, size)}, {inner(size, columns)})",
            lambda: f"tl.broadcast_to(tl.{reduction}({inner(rows, size)}, 1, keep_dims=True), {shape})",
            lambda: f"tl.{reduction}({inner(size, columns)}, 0) + {inner()}",
            lambda: f"tl.{reduction}({inner(size, rows)}, 0)[:, None] - {inner()}",
            lambda: f"({inner()} if {self.condition()} else {inner()})",
            lambda: f"{inner()}.to(tl.{choose(_TYPES)})",
            lambda: f"tl.where(tl.arange(0, {columns}) + {self.scalar()} < 9 * m + 50, {inner()}, {inner()})",
            lambda: f"{inner(columns, rows)}.reshape{shape}",
            lambda: f"{inner(rows + 1, columns + 2)}[{choose(['1:, :-2', ':0:-1, 2:'])}]",
            lambda: f"tl.{choose(['cumsum', 'sort', 'flip'])}({inner()}, {choose([0, 1])})",
            lambda: f"tl.{choose(['argmax', 'argmin'])}({inner(rows, size)}, 1, keep_dims=True) + {inner()}",
            lambda: f"tl.bit_extract({inner()}.to(tl.int32), {self.scalar()}, {inner(rows, 1)}.to(tl.int32))",
        ]
        return self.tamed(choose(forms)())

    def condition(self) -> str:
        return f"{self.random.choice(self.scalars)} {self.random.choice(['<', '>', '!='])} {self.scalar()}"

    def fresh(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def block(self, level: int, length: int, index: str | None = None) -> None:
        outer = dict(self.tiles), list(self.scalars)
        self.scalars += [index] if index else []
        for _ in range(length):
            self.statement(level)
        for name in [name for name in self.tiles if name not in outer[0]]:
            self.lines.append(f"{'    ' * level}out[{self.outputs}].store([0, 0], {name})")
            self.outputs += 1
        self.tiles, self.scalars = outer

    def statement(self, level: int) -> None:
        def write(line: str) -> None:
            self.lines.append("    " * level + line)

        choose = self.random.choice
        kind = choose(["define", "assign", "swap", "store", "scalar", "pointer"] + ["for", "if", "while"] * (level < 3))
        if kind == "define" or not self.tiles:
            name, shape = self.fresh("t"), self.shape()
            write(f"{name} = {self.tile(shape)}")
            self.tiles[name] = shape
            return
        name = choose(list(self.tiles))
        shape = self.tiles[name]
        if kind == "assign":
            write(f"{name} = {self.tamed(f'{name} + {self.tile(shape, 1)}')}")
        elif kind == "swap":
            other = choose([each for each in self.tiles if self.tiles[each] == shape])
            turned = f"tl.trans({name})" if shape[0] == shape[1] else name
            write(f"{name}, {other} = {other}, {choose([name, turned])}")
        elif kind == "store":
            row = choose([self.scalar(), f"{self.scalar()} - tl.arange(0, {shape[0]})[:, None] * 2"])
            write(f"{choose(['y', 'pad'])}.store([{row}, {self.scalar()}], {self.tile(shape, 1)})")
        elif kind == "pointer":
            is_store = choose([True, False])
            pointers, mask = self.pointers("y" if is_store else "counts", shape, distinct=is_store)
            function = "store" if is_store else choose(["atomic_add", "atomic_max", "atomic_xor"])
            # Colliding updates of one kind commute, so their order does not matter.
            write(f"tl.{function}({pointers}, {self.tile(shape, 1)}, {mask})")
        elif kind == "while":
            index, moving = self.fresh("i"), self.fresh("p")
            write(f"{index}, {moving} = n, x + tl.arange(0, {shape[1]}){choose(['', ' % (m + 20)'])}")
            write(f"while {index} < m + 1:")
            step = choose(["7", f"tl.arange(0, {shape[1]})"])
            write(f"    {name} = {self.tamed(f'{name} + tl.load({moving})')}")
            write(f"    {index}, {moving} = {index} + 1, {moving} + {step}")
            self.block(level + 1, 1, index)
        elif kind == "scalar":
            self.scalars.append(self.fresh("s"))
            write(f"{self.scalars[-1]} = tl.sum({name}).to(tl.int64) % 7")
        elif kind == "for":
            index = self.fresh("i")
            write(f"for {index} in range({choose(['n', '3', 'm, n, -1', '0, 9, 4', 'm', '0, 5, n'])}):")
            self.block(level + 1, self.random.randint(1, 3), index)
        else:
            for header in (f"if {self.condition()}:", "else:")[: choose([1, 2])]:
                write(header)
                self.block(level + 1, self.random.randint(1, 2))


def check_random_kernel(seed: int, folder: Path) -> None:
    sizes = _SIZES if os.environ.get("TILEWORK_DEVICE", "cpu") == "cpu" else _GPU_SIZES
    writer, path = _Writer(seed, sizes), folder / f"random_kernel_{seed}.py"
    path.write_text("\n".join(writer.lines) + "\n")
    kernel = runpy.run_path(str(path))["kernel"]
    start = np.random.default_rng(seed).integers(-30, 30, (2, _SIDE, _SIDE)).astype(writer.dtype)

    def run(interpret: str, n: int, m: int) -> list[np.ndarray]:
        (x, y), out = start.copy(), np.zeros((writer.outputs, max(_SIZES), max(_SIZES)), writer.dtype)
        counts = np.zeros((_SIDE, _SIDE), np.int32)
        with mock.patch.dict(os.environ, TILEWORK_INTERPRET=interpret):
            kernel[(1,)](x, y.T if seed % 5 == 0 else y, out, counts, n, m)
        return [y, out, counts]

    for n, m in [(0, 0), (2, 3), (3, 2), (-1, 2)]:  # not 1, which would be compiled in
        for compiled, interpreted in zip(run("0", n, m), run("1", n, m), strict=True):
            np.testing.assert_array_equal(compiled, interpreted, f"{path} with n={n}, m={m}")


if __name__ == "__main__":
    kept = Path(tempfile.mkdtemp(prefix="random-kernels-"))
    for each in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print(each, end=" ", flush=True)
        check_random_kernel(each, kept)
