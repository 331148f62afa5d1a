#!/usr/bin/env python3
"""Time Tilework on an NVIDIA GPU beside cuBLAS, Triton, cuDNN and PyTorch.

    python benchmarks/gpu.py [matmul] [attention] [models] [conv] [--batch N] [--seconds N]
    python benchmarks/gpu.py --device opencl --tiny        checks this script on a machine without one

It needs PyTorch, Triton and onnxscript, and downloads nothing: the two networks have seeded weights.

Each engine's result is checked before it is timed: against float64, or exactly for int8. A time is the device's own,
for one of many repeats inside a CUDA graph, so it leaves out Python and finds the caches warm. The "call" rows add
Python, a launch and the wait. float32 is never lowered to TF32. A ratio is the peer's time over Tilework's.

conv_int8_workloads.csv holds shapes from Apache TVM's test tables. PyTorch has no int8 convolution on a GPU, so the
peer there is cuDNN in float16.

The rows run in a worker process, which is replaced after an error, since a faulty kernel spoils its CUDA context.
"""

import argparse
import copy
import logging
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

import tilework as tw
import torch_networks
from conv_workloads import Workload, read_workloads
from gpu_timing import Stopwatch, as_numpy
from hardware_steps import OUT_OF_TIME
from tilework.graph.distance import distance
from tilework.system.stored_types import dtype_named

# Relative L2. One matmul rounds to its type once, and a network does at every layer.
TOLERANCES = {torch.int8: 0.0, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5}
NETWORK_TOLERANCES = {torch.float16: 1e-2, torch.float32: 1e-4}
MATMULS = ((4096, 4096, 4096), (1024, 1024, 1024), (4096, 768, 3072), (128, 384, 1536))  # rows, depth, columns
ATTENTIONS = ((4, 16, 4096, 64), (4, 16, 1024, 128), (8, 12, 128, 64))  # batch, heads, length, depth
BYTE_VARIANCE = 256**2 / 12


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Row:
    group: str  # its ratios are averaged with those of the same group
    name: str
    seconds: dict[str, float]  # by engine, Tilework first
    operations: int = 0


Result = TypeVar("Result")
Task = partial[list[Row]]  # it lacks only the argument `watch`


def check(engine: str, result: torch.Tensor, truth: torch.Tensor, tolerance: float) -> None:
    error = distance(result.double().cpu().numpy(), truth.double().cpu().numpy())
    if not error <= tolerance:
        raise WrongResult(f"{engine} is wrong by {error:.1e}, and {tolerance:.0e} is allowed")


def random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randint(-128, 128, shape, dtype=dtype) if dtype == torch.int8 else torch.randn(shape).to(dtype)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def small_model(body: str, feeds: dict[str, torch.Tensor], **constants: np.ndarray | np.generic) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> small () => (y) {{ {body} }}')
    for name, x in feeds.items():
        element = helper.np_dtype_to_tensor_dtype(dtype_named(type_name(x.dtype)))
        model.graph.input.append(helper.make_tensor_value_info(name, element, list(x.shape)))
    model.graph.initializer.extend(numpy_helper.from_array(np.array(value), name) for name, value in constants.items())
    return model


def matmul(dtype: torch.dtype, rows: int, depth: int, columns: int, *, watch: Stopwatch) -> list[Row]:
    """By constant weights, which each engine has in the layout that it likes best."""
    x, weights = random(dtype, rows, depth).to(watch.place), random(dtype, columns, depth).to(watch.place).T
    truth, exact = x.double() @ weights.double(), dtype == torch.int8
    body = "y = MatMulInteger(x, w)" if exact else "y = MatMul(x, w)"
    ours = watch.load(small_model(body, {"x": x}, w=as_numpy(weights)), {"x": x})
    peers = {"cuBLAS": partial(torch._int_mm if exact else torch.matmul, x, weights)}
    if watch.on_cuda:
        import triton_matmul

        peers["Triton"] = partial(triton_matmul.matmul, x, weights)
    check("Tilework", ours.result, truth, TOLERANCES[dtype])
    for name, call in peers.items():
        check(name, call(), truth, TOLERANCES[dtype])
    seconds = {"Tilework": ours.device_seconds()} | {name: watch.device_seconds(call) for name, call in peers.items()}
    return [Row(f"matmul {type_name(dtype)}", f"{rows} x {depth} x {columns}", seconds, 2 * rows * depth * columns)]


def attention(dtype: torch.dtype, shape: tuple[int, int, int, int], causal: bool, *, watch: Stopwatch) -> list[Row]:
    """Beside whichever of its fused kernels PyTorch chooses."""
    feeds = {name: random(dtype, *shape).to(watch.place) for name in "qkv"}
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal)
    # By batch entry, since float64 has no fused kernel and keeps all the scores.
    truth = torch.stack([attend(*(x[entry].double() for x in feeds.values())) for entry in range(shape[0])])
    ours = watch.load(small_model(f"y = Attention<is_causal = {int(causal)}>(q, k, v)", feeds), feeds)
    peer = partial(attend, *feeds.values())
    check("Tilework", ours.result, truth, TOLERANCES[dtype])
    check("PyTorch", peer(), truth, TOLERANCES[dtype])
    seconds = {"Tilework": ours.device_seconds(), "PyTorch": watch.device_seconds(peer)}
    name, operations = " x ".join(map(str, shape)) + " causal" * causal, 4 * math.prod(shape) * shape[2] // (1 + causal)
    return [Row(f"attention {type_name(dtype)}", name, seconds, operations)]


def conv(workload: Workload, *, watch: Stopwatch) -> list[Row]:
    """From int8 to int8 with the channels last, as between two layers of a quantized network."""
    (channels, filters), size, taps = workload.channels, workload.size, workload.kernel
    batch, stride, dilation, groups = workload.batch, workload.stride, workload.dilation, workload.groups
    top, left, bottom, right = pads = workload.pads
    x = random(torch.int8, batch, size, size, channels).to(watch.place)
    weights, depth = random(torch.int8, filters, channels // groups, taps, taps), channels // groups * taps**2
    scale = 2.0 ** round(math.log2(BYTE_VARIANCE * math.sqrt(depth) / 32))  # a power of two divides exactly
    window = f"<pads = {pads}, strides = {[stride] * 2}, dilations = {[dilation] * 2}, group = {groups}>"
    body = f"""first = Transpose<perm = [0, 3, 1, 2]>(x)
        c = QLinearConv{window}(first, one, zero, w, one, zero, scale, zero)
        y = Transpose<perm = [0, 2, 3, 1]>(c)"""
    constants = {"w": weights.numpy(), "one": np.float32(1), "zero": np.int8(0), "scale": np.float32(scale)}
    ours = watch.load(small_model(body, {"x": x}, **constants), {"x": x})

    padded = functional.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
    convolve = partial(functional.conv2d, stride=stride, dilation=dilation, groups=groups)
    truth = convolve(padded.double(), weights.to(watch.place).double()).round() / scale  # an FFT is not quite exact
    check("Tilework", ours.result.permute(0, 3, 1, 2), truth.round().clamp(-128, 127), 0.0)
    halves = [
        each.to(watch.place, torch.float16, memory_format=torch.channels_last) for each in (padded, weights / scale)
    ]
    check("cuDNN", convolve(*halves), truth, NETWORK_TOLERANCES[torch.float16])
    seconds = {"Tilework": ours.device_seconds(), "cuDNN float16": watch.device_seconds(partial(convolve, *halves))}
    name = f"{batch}x{size}x{size}x{channels} to {filters} k{taps} s{stride} d{dilation} g{groups} p{workload.padding}"
    return [Row(f"conv {workload.group}", name, seconds, 2 * truth.numel() * depth)]


def network(name: str, dtype: torch.dtype, batch: int, tiny: bool, *, watch: Stopwatch) -> list[Row]:
    module, inputs = torch_networks.NETWORKS[name](batch, tiny)
    module, inputs = module.to(dtype).eval(), [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    exported = torch.onnx.export(module, tuple(inputs), dynamo=True, verbose=False).model_proto
    inputs = [x.to(watch.place) for x in inputs]
    truth = (
        copy.deepcopy(module).to(watch.place).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    )
    ours = watch.load(exported, {info.name: x for info, x in zip(exported.graph.input, inputs, strict=True)})
    # cuDNN is fastest in float16 with the channels last.
    layout = torch.channels_last if dtype == torch.float16 else torch.contiguous_format
    peer = partial(module.to(watch.place, memory_format=layout), *inputs)
    check("Tilework", ours.result, truth, NETWORK_TOLERANCES[dtype])
    check("PyTorch", peer(), truth, NETWORK_TOLERANCES[dtype])
    on_device = {"Tilework": ours.device_seconds(), "PyTorch": watch.device_seconds(peer)}
    by_call = {"Tilework": ours.call_seconds(), "PyTorch": watch.call_seconds(peer)}
    kind, name = type_name(dtype), f"{name}, batch {batch}"
    return [Row(f"models {kind}", name, on_device), Row(f"models {kind} call", name, by_call)]


def tasks(suite: str, batch: int, tiny: bool) -> Iterator[Task]:
    if suite == "matmul":
        sizes = [(24, 40, 32)] if tiny else MATMULS
        yield from (partial(matmul, dtype, *each) for dtype in TOLERANCES for each in sizes)
    elif suite == "attention":
        shapes = [(1, 2, 24, 16)] if tiny else ATTENTIONS
        for dtype in (torch.float16, torch.bfloat16):
            yield from (partial(attention, dtype, shape, causal) for shape in shapes for causal in (False, True))
    elif suite == "models":
        for dtype in NETWORK_TOLERANCES:
            yield from (partial(network, name, dtype, batch, tiny) for name in torch_networks.NETWORKS)
    else:
        yield from (partial(conv, each) for each in read_workloads() if not tiny or each.size in (4, 16))


@cache
def stopwatch(device: str, tiny: bool) -> Stopwatch:
    """Open the device, and set PyTorch up, once in each worker."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return Stopwatch(device, tiny)


def describe(*, watch: Stopwatch) -> str:
    return watch.describe()


def perform(task: Callable[..., Result], device: str, tiny: bool) -> Result:
    torch.manual_seed(0)
    return task(watch=stopwatch(device, tiny))


class Worker:
    """Performs tasks in a forked child. This process never opens the device, so each new child can."""

    def __init__(self, device: str, tiny: bool) -> None:
        self._settings, self._pool = (device, tiny), None

    def perform(self, task: Callable[..., Result]) -> Result:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(perform, task, *self._settings).result()
        except WrongResult:
            raise
        except Exception:
            self._pool.shutdown()
            self._pool = None
            raise


def report(worker: Worker, all_tasks: list[Task], deadline: float) -> int:
    """Prints each row as it comes and the means last. Returns the exit status."""
    ratios, failed, left = defaultdict(list), 0, len(all_tasks)
    for task in all_tasks:
        if time.monotonic() > deadline:
            break
        left -= 1
        try:
            rows = worker.perform(task)
        except Exception as error:  # the other rows are still worth the machine's time
            traceback.print_exception(error, limit=-3)
            print(f"FAILED {task.func.__name__}{task.args}", flush=True)
            failed += 1
            continue
        for row in rows:
            (_, own), *peers = row.seconds.items()
            rate = f" {row.operations / own / 1e12:6.1f} Top/s" if row.operations else ""
            others = "".join(f"  {peer} {1e6 * took:.1f} us ({took / own:.2f})" for peer, took in peers)
            print(f"{row.group:19} {row.name:44} {1e6 * own:9.1f} us{rate}{others}", flush=True)
            for peer, took in peers:
                ratios[row.group, peer].append(took / own)
    for (group, peer), each in ratios.items():
        print(f"{group:19} {statistics.geometric_mean(each):.2f} of {peer} (geometric mean of {len(each)})")
    print(f"{len(all_tasks) - failed - left} right, {failed} failed, {left} left out for lack of time")
    return 1 if failed else OUT_OF_TIME * (left > 0)


def main() -> int:
    started, suites = time.monotonic(), ["matmul", "attention", "models", "conv"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=suites)
    parser.add_argument("--device", default="cuda", help="on any but CUDA, the peers run on the CPU")
    parser.add_argument("--batch", type=int, default=1, help="of the networks")
    parser.add_argument("--seconds", type=float, default=500, help="no row starts later than this")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show whether the script works")
    arguments = parser.parse_args()
    if not set(arguments.suites) <= set(suites):
        parser.error(f"the suites are {', '.join(suites)}")
    if arguments.batch < 1:
        parser.error("--batch must be at least 1")
    worker = Worker(arguments.device, arguments.tiny)
    try:
        print(worker.perform(describe), flush=True)
    except tw.DeviceError as error:
        parser.error(str(error))
    chosen = [task for suite in arguments.suites for task in tasks(suite, arguments.batch, arguments.tiny)]
    return report(worker, chosen, started + arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
