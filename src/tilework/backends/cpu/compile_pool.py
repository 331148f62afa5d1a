"""The compile pool: runs LLVM in worker processes while this process traces and lowers more kernels.

Threads cannot do it, since llvmlite has one lock. Nor can `multiprocessing`, which fails in a daemon process and runs a
script's top level again. Whatever a worker does not deliver is compiled in this process, so no worker is essential.
"""

import contextlib
import pickle
import queue
import subprocess
import sys
import threading
from subprocess import DEVNULL, PIPE

from tilework.backends.cpu import llvm
from tilework.core.target import CpuTarget
from tilework.system import forks
from tilework.system.libraries import python_executable
from tilework.system.shortage import THREAD_BYTES, require_memory

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"


def serve() -> None:
    """Run a worker: read pickled modules from standard input, and write object files to standard output."""
    while True:
        pickle.dump(llvm.object_code(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


class CompilePool:
    """Compiles LLVM modules in up to `processes` workers, which start as modules are added."""

    def __init__(self, target: CpuTarget, processes: int) -> None:
        self._target, self._unstarted = target, processes if python_executable() else 0
        self._texts: list[str] = []
        self._objects: dict[int, bytes] = {}
        self._waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._workers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []

    def add(self, text: str) -> None:
        """Queue a module, given as LLVM IR text."""
        self._texts.append(text)
        self._waiting.put(len(self._texts) - 1)
        if self._unstarted:
            self._unstarted -= 1
            with contextlib.suppress(MemoryError, OSError, RuntimeError):
                require_memory(THREAD_BYTES, "starting a thread")
                self._start_worker()

    def finish(self) -> list[bytes]:
        """Compile whatever is left, and return the object file of each module in the order they were added."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._compile_here(self._waiting.get_nowait())
        self._join_workers()
        for number in range(len(self._texts)):
            self._compile_here(number)
        return [self._objects[number] for number in range(len(self._texts))]

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
        self._join_workers()

    def _join_workers(self) -> None:
        for _ in self._workers:
            self._waiting.put(None)
        for _, thread in self._workers:
            thread.join()

    def _compile_here(self, number: int | None) -> None:
        if number is not None and number not in self._objects:
            self._objects[number] = llvm.object_code(self._texts[number], self._target)

    def _start_worker(self) -> None:
        # -P keeps the current folder off the path, and -S whatever a site would print as Python starts.
        command = [sys.executable, "-P", "-S", "-c", _START]
        # Popen reads a pipe to its end, which would not come while a forked child had a copy of it.
        with forks.held_off:
            # A session of its own keeps the terminal's Ctrl-C away.
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
        thread = threading.Thread(target=self._feed, args=(process,), daemon=True)
        thread.start()
        self._workers.append((process, thread))

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Pass queued modules to one worker and collect the results, until told to stop or the worker fails."""
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(Exception), process:
            try:
                pickle.dump(sys.path, process.stdin)
                while (number := self._waiting.get()) is not None:
                    pickle.dump((self._texts[number], self._target), process.stdin)
                    process.stdin.flush()
                    self._objects[number] = pickle.load(process.stdout)
            finally:
                process.kill()
