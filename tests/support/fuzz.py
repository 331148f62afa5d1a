"""Compiles and runs mutants of the test models, in child processes with caps on processor time and memory.

    python tests/support/fuzz.py --count 20000 --node-cases    prints each fault, and ends with status 1 if there is one
    python tests/support/fuzz.py --show 123 --node-cases       prints that mutant, and tries it in this process

A fault is a crash, a hang, or any error but Tilework's own. A mutant may run out of memory, or of its run's timeout,
since a valid model can ask for much of both.
"""

import argparse
import faulthandler
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import tilework as tw
from fault_cases import CASES, build, f32, floats, i64
from graph_generator import NAMES, RandomGraph
from microsoft_models import CALLS, microsoft_model
from ml_models import model_of_each_operator
from mutants import Mutant
from tilework.graph.passes import optimize
from tilework.importer.models import NeedsRegions, import_model

SECONDS, RUN_SECONDS, MEMORY = 20, 1, 1 << 30
BATCH = 250  # mutants for one child
GOOD = ("accepted", "refused", "refused its inputs", "timed out", "out of memory")
CONTROL = """(float[n,2] x, int64 iterations) => (float[?,2] y, int64[2,?] at) {
    last, rows = Loop<body = step (int64 i, bool go, float[n,2] s) => (bool again, float[n,2] t, float[2] row) {
        again = Identity(go) t = Add(s, w) row = Gather(t, i) }>(iterations, , x)
    total = ReduceSum<keepdims = 0>(last) zero = Sub(total, total) is = Greater(total, zero)
    y = If<then_branch = a () => (float[?,2] p) { p = Neg(rows) },
           else_branch = b () => (float[?,2] q) { q = Abs(x) }>(is)
    at = NonZero(y) }"""
FUNCTIONS = """<ir_version: 9, opset_import: ["" : 19, "local" : 1]>
    main (float[2,3] x) => (float[2,3] y) { y = local.Outer<slope = 0.5>(x) }
    <domain: "local", opset_import: ["" : 19, "local" : 1]>
    Outer <slope> (a) => (b) { c = local.Twice(a) b = LeakyRelu<alpha: float = @slope>(c) }
    <domain: "local", opset_import: ["" : 19]> Twice (a) => (b) { b = Add(a, a) }"""


def own_models():
    models = [case()[:2] for case in CASES.values()]
    models += [(graph.model, graph.feeds(dict.fromkeys(NAMES, 5))) for graph in map(RandomGraph, range(16))]
    models += [(build(CONTROL, w=f32([1, 2])), {"x": floats(3, 2), "iterations": i64(2)})] * 4
    models += [(onnx.parser.parse_model(FUNCTIONS), {"x": floats(2, 3)})] * 2
    models += [*map(microsoft_model, CALLS), *model_of_each_operator()]
    return [*models, (build("(float[2,3] x) => (float[2,3] y) { t = Relu(x) y = Softmax(t) }", 5), {"x": floats(2, 3)})]


def node_cases():
    """By operator, so that one with many cases gets no more mutants than the others."""
    from onnx.backend.test.loader import load_model_tests

    groups = {}
    for case in sorted(load_model_tests(kind="node"), key=lambda case: case.name):
        if "expanded" not in case.name and case.model.ByteSize() < 20_000:
            values = [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]
            ]
            feeds = dict(zip((each.name for each in case.model.graph.input), values, strict=True))
            groups.setdefault(case.model.graph.node[-1].op_type, []).append((case.model, feeds))
    return list(groups.values())


def mutant(groups, seed):
    pick = random.Random(-seed - 1).choice
    return Mutant(*pick(pick(groups)), seed)


def outcome(chosen):
    try:
        try:
            model = tw.compile(chosen.content, "cpu", threads=1)
        except (tw.ModelError, tw.InputError):
            return "refused"
        model.run({x.name: chosen.feeds[x.name] for x in model.inputs if x.name in chosen.feeds}, RUN_SECONDS)
    except (tw.ModelError, tw.InputError):
        return "refused its inputs"
    except TimeoutError:
        return "timed out"
    except MemoryError:
        return "out of memory"
    return "accepted"


def import_outcome(chosen):
    """Ten times as quick, since no kernel is made."""
    try:
        optimize(import_model(chosen.content), activations=np.dtype(np.uint8))
    except NeedsRegions:
        pass
    except tw.ModelError:
        return "refused"
    except MemoryError:
        return "out of memory"
    return "accepted"


def cap_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(attempt, seeds, report, stack):
    cap_memory()
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGPROF, stack, all_threads=False, chain=True)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            result = attempt(seed)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            result = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {ascii(str(error))[:160]}"
        print(result, file=report, flush=True)


def outcomes(attempt, seeds):
    """The child that a mutant ends is replaced, and the next goes on from there."""
    while seeds:
        batch, (near, far), done = seeds[:BATCH], os.pipe(), 0
        with tempfile.TemporaryFile("w+") as stack:
            if not (child := os.fork()):
                try:
                    serve(attempt, batch, os.fdopen(far, "w"), stack)
                finally:
                    os._exit(0)
            os.close(far)
            with os.fdopen(near) as lines:
                for done, line in enumerate(lines, 1):
                    yield batch[done - 1], line.strip()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if done < len(batch):
                stack.seek(0)
                frames = [line.strip().rpartition("/")[2] for line in stack if "File " in line][:4]
                yield batch[done], f"{'hang' if status == -signal.SIGPROF else f'crash {status}'} at {frames}"
                done += 1
        seeds = seeds[done:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first mutant's seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="try only these mutants")
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--node-cases", action="store_true", help="also mutate the onnx package's node tests")
    parser.add_argument("--domain", help="mutate only the models that use this domain")
    parser.add_argument("--import-only", action="store_true", help="stop after the graph passes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    groups = [[each] for each in own_models()] + (node_cases() if options.node_cases else [])
    if options.domain:
        groups = [group for group in groups if options.domain in {entry.domain for entry in group[0][0].opset_import}]
    judge = import_outcome if options.import_only else outcome
    if options.show is not None:
        chosen = mutant(groups, options.show)
        print(onnx.printer.to_text(chosen.model)[:4000], chosen.feeds)
        cap_memory()
        print(judge(chosen))
        return 0
    tw.compile(groups[0][0][0])  # so that no child has to import the compiler
    counts, seeds = Counter(), options.seeds or range(options.first, options.first + options.count)
    for seed, result in outcomes(lambda seed: judge(mutant(groups, seed)), seeds):
        counts[result if result in GOOD else "faults"] += 1
        if result not in GOOD:
            print(f"{seed}: {result}", flush=True)
    print(", ".join(f"{counts[name]} {name}" for name in (*GOOD, "faults")))
    return int(counts["faults"] > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("TILEWORK_CACHE", scratch)
        sys.exit(main())
