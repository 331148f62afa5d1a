"""The compile pool: runs LLVM in worker processes while this process reads a model and traces its kernels.

Threads cannot do it, since llvmlite has one lock. Nor can `multiprocessing`, which fails in a daemon process and runs a
script's top level again. Whatever a worker does not deliver is compiled in this process, so no worker is essential.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from tilework.system import forks, host
from tilework.system.libraries import python_executable
from tilework.system.shortage import THREAD_BYTES, require_memory

KERNELS_PER_PROCESS = 8  # it takes this many kernels to repay starting a process
_MOST_PROCESSES = 4  # this many keep up with the tracing
_BUFFER_BYTES = 1 << 20  # so that a job takes one write. After each, its thread waits some milliseconds for the GIL
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"import tilework.backends.cpu.llvm, {__name__} as pool; pool.serve()"
)


class Job(NamedTuple):
    """A call that makes an object file. It must pickle, and its result must depend only on its arguments."""

    function: Callable[..., bytes]
    arguments: tuple[Hashable, ...]

    def run(self) -> bytes:
        return self.function(*self.arguments)


def serve() -> None:
    """Run a worker: say that it is ready, then read pickled jobs from standard input and write their results."""
    result = b""
    while True:
        sys.stdout.buffer.write(pickle.dumps(result))
        sys.stdout.buffer.flush()
        result = pickle.load(sys.stdin.buffer).run()


class CompilePool:
    """Runs jobs in worker processes and in the calling thread. Equal jobs run once."""

    def __init__(self) -> None:
        self._expected = self._started = 0
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._attempted: dict[Job, threading.Event] = {}
        self._sent_early: set[Job] = set()  # to workers that are still starting, for which nobody waits
        self._results: dict[Job, bytes] = {}
        self._workers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []

    def expect(self, kernels: int) -> None:
        """Announce as much work as so many kernels are, and start the workers that all the work so far repays."""
        self._expected += kernels
        wanted = min(self._expected // KERNELS_PER_PROCESS, _MOST_PROCESSES)
        while self._started < wanted and self._started < host.usable_cores() - 1 and python_executable():
            self._started += 1
            with contextlib.suppress(MemoryError, OSError, RuntimeError):
                require_memory(THREAD_BYTES, "starting a thread")
                self._start_worker()

    def add(self, job: Job) -> None:
        """Queue a job for whoever is free first."""
        if job not in self._attempted:
            self._attempted[job] = threading.Event()
            self._waiting.put(job)

    def result(self, job: Job) -> bytes:
        """Return a job's result. Until it is there, this thread runs queued jobs too."""
        if attempted := self._attempted.get(job):
            with contextlib.suppress(queue.Empty):
                while not attempted.is_set() and (other := self._waiting.get_nowait()):
                    self._attempt(other, Job.run)
            if job not in self._sent_early:
                attempted.wait()
        if job not in self._results:
            self._results[job] = job.run()
        return self._results[job]

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
            self._waiting.put(None)
        for _, thread in self._workers:
            thread.join()

    def _attempt(self, job: Job, run: Callable[[Job], bytes]) -> None:
        try:
            self._results[job] = run(job)
        finally:
            self._attempted[job].set()

    def _start_worker(self) -> None:
        # -P keeps the current folder off the path, and -S whatever a site would print as Python starts.
        command = [sys.executable, "-P", "-S", "-c", _START]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy's import starts threads, which spin
        # Popen reads a pipe to its end, which would not come while a forked child had a copy of it.
        with forks.held_off:
            process = subprocess.Popen(
                command,
                _BUFFER_BYTES,
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,
                env=environment,
                **host.AWAY_FROM_CTRL_C,
            )
        thread = threading.Thread(target=self._feed, args=(process,), daemon=True)
        thread.start()
        self._workers.append((process, thread))

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Pass queued jobs to one worker and collect the results, until told to stop or the worker fails."""

        def send(message: object) -> None:
            assert process.stdin
            pickle.dump(message, process.stdin)
            process.stdin.flush()

        def receive() -> bytes:
            assert process.stdout
            answer: bytes = pickle.load(process.stdout)
            return answer

        def ask(job: Job) -> bytes:
            send(job)
            return receive()

        def ask_early(job: Job) -> bytes:
            self._sent_early.add(job)
            ask(job)  # the first answer only says that the worker is ready
            self._sent_early.remove(job)
            return receive()

        with contextlib.suppress(Exception), process:
            try:
                send(sys.path)
                # By the time that the worker is ready, this thread may be unable to run: `onnx` imports an extension
                # that holds the GIL for most of a second. So a job that is there now goes to the worker at once.
                try:
                    if not (job := self._waiting.get_nowait()):
                        return
                    self._attempt(job, ask_early)
                except queue.Empty:
                    receive()
                while job := self._waiting.get():
                    self._attempt(job, ask)
            finally:
                process.kill()


_open_pools: dict[tuple[int, int], CompilePool] = {}  # by process and thread: a forked child has no feeding threads


@contextlib.contextmanager
def compile_pool() -> Iterator[CompilePool]:
    """Open a pool, or join the one that this thread has open, so that all the blocks of a model share its workers."""
    if (owner := (os.getpid(), threading.get_ident())) in _open_pools:
        yield _open_pools[owner]
        return
    with contextlib.closing(CompilePool()) as pool:
        try:
            yield _open_pools.setdefault(owner, pool)
        finally:
            _open_pools.pop(owner, None)
