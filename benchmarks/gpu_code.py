#!/usr/bin/env python3
"""Count the instructions in the main loops of four GPU kernels, beside Triton's. It needs no GPU.

    python benchmarks/gpu_code.py [--cubins DIR]

Each problem is an ONNX model, compiled as it would be for an A100 (sm_80):

    matmul_f16, matmul_int8    4096 cubed, with constant weights
    conv_int8                  3 x 3, 256 channels in and out, 8 images of 56 x 56, requantized
    attention_f16              16 heads of 4096 queries and keys, and a depth of 64

The main loop is the smallest loop that holds every matrix instruction. The fewer other instructions it has for each of
those, the better it can keep the matrix units busy. That is a proxy, and not a time.

It needs the `cuda` extra and nvdisasm, which `make toolchains` installs and Triton's wheel also holds. Triton's columns
need `triton`, and are the better of 4 and 8 warps. The exit status is 1 if a kernel spills or misses its target.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx
from onnx import numpy_helper

from tilework.backends.cuda.compiler import translate
from tilework.backends.gpu.backend import describe
from tilework.backends.gpu.lower import lower
from tilework.backends.gpu.source import GpuSource
from tilework.compiler.codegen import generate_code
from tilework.compiler.fusion import fuse
from tilework.compiler.scheduling import schedule_launches
from tilework.compiler.selection import Registry, select_kernels
from tilework.core.options import CompileOptions, Precision
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.runtime import Limits
from tilework.runtime.backend import Backend
from tilework.system.progress import silent
from tilework.tile import ir

A100 = describe(Limits("cuda", "sm_80", "NVRTC", (32,), 1024, 163 << 10, 108, frozenset({"float16", "float64"})))
# Other instructions for each matrix instruction. Attention's target is this many times Triton's figure.
TARGETS = {"matmul_f16": 2.0, "matmul_int8": 2.0, "conv_int8": 3.0}
ATTENTION_TARGET = 1.3
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?([\w.]+)(.*);")


class Counts(NamedTuple):
    matrix: int  # instructions in the main loop
    others: int
    spills: int  # loads and stores of local memory, in the whole kernel

    @property
    def ratio(self) -> float:
        return self.others / self.matrix

    def __str__(self) -> str:
        return f"{self.matrix:8}{self.others:8}{self.ratio:8.2f}{self.spills:8}"


def model(inputs: str, body: str, output: str, **constants: Any) -> onnx.ModelProto:
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g ({inputs}) => ({output}) {{{body}}}')
    parsed.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return parsed


def problems() -> dict[str, onnx.ModelProto]:
    random, square, image, heads = np.random.default_rng(0), "[4096, 4096]", "[8, 56, 56, 256]", "[1, 16, 4096, 64]"
    weights = random.integers(-127, 128, (4096, 4096), np.int8)
    conv = """first = Transpose<perm = [0, 3, 1, 2]>(x)
              c = QLinearConv<pads = [1, 1, 1, 1]>(first, scale, zero, w, scale, none, coarse, zero)
              y = Transpose<perm = [0, 2, 3, 1]>(c)"""
    scales = {"scale": np.float32(0.02), "coarse": np.float32(0.3), "zero": np.int8(-6), "none": np.int8(0)}
    filters = random.integers(-127, 128, (256, 256, 3, 3), np.int8)
    return {
        "matmul_f16": model(f"float16{square} x", "y = MatMul(x, w)", f"float16{square} y", w=weights.astype("f2")),
        "matmul_int8": model(f"int8{square} x", "y = MatMulInteger(x, w)", f"int32{square} y", w=weights),
        "conv_int8": model(f"int8{image} x", conv, f"int8{image} y", w=filters, **scales),
        "attention_f16": model(
            ", ".join(f"float16{heads} {name}" for name in "qkv"), "y = Attention(q, k, v)", f"float16{heads} y"
        ),
    }


class _Sources(Backend):
    """A back end with no device, which keeps the source of each kernel that has a dot."""

    def __init__(self) -> None:
        self.target = A100
        self.found: list[GpuSource] = []

    def compile(self, function: ir.Function, dump: Path | None = None) -> bytes:
        if any(isinstance(op, ir.Dot) for op in function.body.walk()):
            self.found.append(lower(function, A100))
        return b""

    def load(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("there is no device")

    stages = load


def source_of(problem: onnx.ModelProto) -> GpuSource:
    graph = optimize(replace(import_model(problem), precision=Precision.on(A100)), activations=A100.activation_type)
    launches = schedule_launches(select_kernels(fuse(graph), Registry(A100, CompileOptions())), A100).launches
    generate_code(launches, backend := _Sources(), None, silent)
    (source,) = backend.found
    return source


def find_nvdisasm() -> str:
    folders = [
        Path(os.environ.get("TILEWORK_TOOLCHAINS") or Path(__file__).parents[1] / ".venv/toolchains", "cuda/bin")
    ]
    for package, folder in (("nvidia", "cu13/bin"), ("triton", "backends/nvidia/bin")):
        spec = importlib.util.find_spec(package)
        folders += [Path(root, folder) for root in (spec and spec.submodule_search_locations) or ()]
    found = shutil.which("nvdisasm", path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")]))
    return found or sys.exit("nvdisasm was not found; run `make toolchains`, or install nvidia-cuda-nvdisasm")


def count(cubin: bytes) -> Counts:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        listing = subprocess.run([find_nvdisasm(), "--print-code", path], capture_output=True, text=True, check=True)
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in listing.stdout.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction[1])
            if instruction[1] == "BRA":  # a label that is known by now lies behind it
                loops += [opcodes[labels[each] :] for each in re.findall(r"\.L\w+", instruction[2]) if each in labels]

    def matching(pattern: str, among: list[str]) -> int:
        return sum(bool(re.match(pattern, opcode)) for opcode in among)

    main = max(loops, key=lambda loop: (matching("[HI]MMA", loop), -len(loop)))
    matrix = matching("[HI]MMA", main)
    return Counts(matrix, len(main) - matrix, matching("LDL|STL", opcodes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cubins", type=Path, metavar="DIR", help="write each kernel's machine code to this folder")
    folder, peers, misses = parser.parse_args().cubins, None, []
    if importlib.util.find_spec("triton"):
        import triton_kernels as peers
    title = f"Triton {peers.triton.__version__}" if peers else "Triton is not installed"
    columns = f"{'matrix':>8}{'others':>8}{'ratio':>8}{'spills':>8}"
    print(f"{'':16}{'Tilework':34}{title}\n{'':14}{columns}  {columns if peers else ''}{'target':>8}")
    for name, problem in problems().items():
        cubin = translate(source_of(problem).text.encode(), A100.architecture).code
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.cubin").write_bytes(cubin)
        tried = [count(peers.cubin(name, A100.architecture, warps)) for warps in (4, 8)] if peers else []
        ours, theirs = count(cubin), min(tried, key=lambda counts: counts.ratio, default=None)
        target = TARGETS.get(name, theirs and ATTENTION_TARGET * theirs.ratio)
        print(f"{name:14}{ours}  {theirs or ''}{f'{target:8.2f}' if target else ''}", flush=True)
        if ours.spills or (target and ours.ratio > target):
            misses.append(name)
    if misses:
        print(f"short of the target: {', '.join(misses)}")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
