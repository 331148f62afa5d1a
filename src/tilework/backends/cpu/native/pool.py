"""The native half of the thread pool: the workers, and the functions that run steps on them.

The caller is worker 0. For each step it gives every worker a range of programs. A worker takes programs from the front
of its own range, then from the back of the others', so nobody waits for a worker that has not started. Every other
round of an ordered step swaps the two ends. A step's description is read only after a claim. The step cannot end while
that claim is unfinished, so a worker that arrives late can never mix two steps up.

Threads wait for each other by spinning, but never on a core that another of them is on. A busy system often puts two on
one core and leaves them there, and one would then spend its time slices keeping the other from running.

A caller works in *slices*: any number of `run_step` calls, until it has finished or `is_overdue`, and then `end_slice`.
`run_steps` is one slice over consecutive steps.
"""

import ctypes
from typing import Annotated, Any

from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.intrinsics import (
    ACQ_REL,
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQ_CST,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_exchange,
    pause,
)
from tilework.backends.cpu.native.types import NULL, FixedArray, FunctionPtr, Int32, Ptr, native, structure

_CYCLES_PER_WORKER = 4096  # a worker is worth calling for this much work
_LONGEST_SPIN, _LONGEST_SPIN_OF_ALL = 500_000, 3_500_000  # nanoseconds, for one worker and for all together
_CYCLES_PER_CLAIM = 2048  # a smaller claim would cost more than it evens out
_SPINS_PER_CORE_CHECK, _SPINS_PER_YIELD = 64, 2048
_SHORTEST_SWITCH = 3000  # nanoseconds; a yield that takes less has let no other thread run
_SLICE = 50_000_000  # nanoseconds, after which Python gets to see signals
_CYCLES_PER_CLOCK_READ, _LEAST_CYCLES_PER_STEP = 1 << 15, 1 << 10
_LOW_HALF = 0xFFFF_FFFF

# Its arguments, its first program and the end of its programs, scratch, and the status.
KernelEntry = FunctionPtr[[Ptr[int], int, int, Ptr[Any], Ptr["Status"]], None]


@structure
class Status(ctypes.Structure):
    """Where a kernel reports a failed check."""

    failed: int
    detail: int


@structure
class LaunchHeader(ctypes.Structure):
    """The start of a step's arguments. A value for each of its kernel's parameters follows."""

    grid: Annotated[FixedArray[int], 3]
    cost: int  # roughly, in cycles
    is_ordered: int  # if 1, the programs at one index of the grid's last axis end before those at the next start


@structure
class PoolStep(ctypes.Structure):
    kernel: KernelEntry
    offset: int  # of its arguments among those of the run, in int64s


@structure
class StepTimes(ctypes.Structure):
    start: int
    end: int
    workers: int


@structure
class WorkerSpan(ctypes.Structure):
    """When one worker began and ended its part of a step."""

    start: int
    end: int


@structure
class PoolRun(ctypes.Structure):
    """A list of steps, with what one caller needs to run them."""

    status: Status
    steps: Ptr[PoolStep]
    step_count: int
    scratch: Ptr[Any]  # for every worker: one left over from another run may steal before it sees this run's cap
    scratch_per_worker: int
    most_workers: int
    times: Ptr[StepTimes]  # null, or one for each step
    spans: Ptr[WorkerSpan]  # null, or [worker, step]
    _padding: Annotated[FixedArray[int], 15]
    # The rest is the state of a slice, which only the caller touches. It is zero between slices.
    available: int  # the workers at hand, once a step has wanted more than one
    started_at: int
    last_step_ended_at: int
    unclocked_cycles: int  # the cost of the steps since the clock was last read


# Fields that different threads write are 128 bytes apart, because processors fetch cache lines in pairs.
@structure
class PoolWorker(ctypes.Structure):
    unclaimed: int  # its range of programs: the first in the low half, and the end in the high half
    asleep: Int32
    pool: Ptr["PoolState"]
    number: int
    patience: int  # for how many nanoseconds it spins between runs
    _padding: Annotated[FixedArray[int], 11]
    thread_id: int  # for a sampler
    core: int  # 1 + the core that it was last seen on, or 0 if it needs none
    _end_padding: Annotated[FixedArray[int], 14]


@structure
class PoolState(ctypes.Structure):
    """What the workers share. It starts as zeros, with room for its workers after it."""

    is_owned: int  # 1 while a caller has the workers
    started: int  # how many workers have been asked for, counting the caller
    is_dismissed: int
    _padding: Annotated[FixedArray[int], 13]
    kernel: KernelEntry
    arguments: Ptr[int]
    run: Ptr[PoolRun]
    invited: int  # how many workers take part in the step
    step: int
    least_claim: int  # programs
    is_backward: int  # if 1, a worker takes its own range from the back, and the others' from the front
    _step_padding: Annotated[FixedArray[int], 9]
    unfinished: int  # programs
    caller_asleep: Int32
    _end_padding: Annotated[FixedArray[int], 14]
    workers: Annotated[FixedArray[PoolWorker], 0]


@native
def start_worker(pool: PoolState, number: int, cores: int) -> bool:
    """Start the thread of one worker, in a pool that may grow to `cores`. If that fails, others steal its share."""
    return system.start_thread(system.ThreadMain(serve), enlist_worker(pool, number, cores))


@native
def enlist_worker(pool: PoolState, number: int, cores: int) -> Ptr[PoolWorker]:
    """Set a worker up, and return the argument of its `serve`."""
    worker = pool.workers[number]
    worker.pool, worker.number = address_of(pool), number
    worker.patience = min(_LONGEST_SPIN, _LONGEST_SPIN_OF_ALL // max(1, cores - 1))
    return address_of(worker)


@native
def dismiss_workers(pool: PoolState, count: int) -> None:
    """Make `serve` return in the first `count` workers. No step may be running."""
    atomic_store(pool.is_dismissed, 1, SEQ_CST)
    for number in range(count):
        _rouse(address_of(pool.workers[number].asleep))


@native
def serve(argument: Ptr[Any]) -> Ptr[Any]:
    """Be a worker: spin for work, and sleep after half a millisecond without any, or sooner between runs."""
    worker = Ptr[PoolWorker](argument)[0]
    pool = worker.pool[0]
    atomic_store(worker.thread_id, system.thread_id(), RELEASE)
    while True:
        if _spin_for_work(pool, worker):
            _note_core(worker)
            _drain(pool, worker.number)
        else:
            atomic_store(worker.core, 0, RELAXED)
            atomic_store(worker.asleep, 1, SEQ_CST)
            if atomic_load(pool.is_dismissed, SEQ_CST):
                return NULL
            if not _has_work(worker):
                system.wait(address_of(worker.asleep), 1)
            atomic_store(worker.asleep, 0, SEQ_CST)


@native
def _spin_for_work(pool: PoolState, worker: PoolWorker) -> bool:
    """Spin until the worker has work, or return False once it should sleep."""
    since, spins = system.nanoseconds(), 0
    while not _has_work(worker):
        pause()
        spins += 1
        now = system.nanoseconds()
        waited = now - since
        if waited > worker.patience and (not atomic_load(pool.is_owned, RELAXED) or waited > _LONGEST_SPIN):
            return False
        if spins % _SPINS_PER_CORE_CHECK == 0 and shares_core(pool, worker):
            # Yielding comes first, since the system moves only threads that are ready to run. It may ignore a yield.
            system.yield_core()
            if system.nanoseconds() - now < _SHORTEST_SWITCH:
                return False
    return True


@native
def shares_core(pool: PoolState, worker: PoolWorker) -> bool:
    """Whether this thread, which is `worker`, is on the core where another worker of the step was last seen."""
    _note_core(worker)
    for other in range(atomic_load(pool.invited, RELAXED) if worker.core else 0):
        if other != worker.number and atomic_load(pool.workers[other].core, RELAXED) == worker.core:
            return True
    return False


@native
def _note_core(worker: PoolWorker) -> None:
    core = 1 + system.current_core()
    if core != worker.core:  # a needless store would take the line from every reader's cache
        atomic_store(worker.core, core, RELAXED)


@native
def _rouse(asleep: Ptr[Int32]) -> None:
    """Wake a thread if it has said that it sleeps."""
    if atomic_load(asleep[0], SEQ_CST) == 1:
        atomic_store(asleep[0], 0, SEQ_CST)
        system.wake(asleep)


@native
def _has_work(worker: PoolWorker) -> bool:
    unclaimed = atomic_load(worker.unclaimed, SEQ_CST)
    return unclaimed & _LOW_HALF != unclaimed >> 32 & _LOW_HALF


@native
def _drain(pool: PoolState, me: int) -> None:
    """Empty this worker's own range, then each of the others in turn."""
    distance = 0
    while True:
        invited = atomic_load(pool.invited, RELAXED)
        if max(me, distance) >= invited:
            return
        owner = me + distance
        _empty_range(pool, me, owner if owner < invited else owner - invited)
        distance += 1


@native
def _empty_range(pool: PoolState, me: int, owner: int) -> None:
    """Claim parts of a worker's range and run them, until it is empty.

    Large parts go first, to keep both the claims and the last wait short. All are counted as finished at once, since
    every worker writes that count.
    """
    worker, finished = pool.workers[owner], 0
    while True:
        unclaimed = atomic_load(worker.unclaimed, RELAXED)
        first, end = unclaimed & _LOW_HALF, unclaimed >> 32 & _LOW_HALF
        if first == end:
            break
        count = min(max((end - first + 3) >> 2, atomic_load(pool.least_claim, RELAXED)), end - first)
        from_front = (me == owner) != (atomic_load(pool.is_backward, RELAXED) == 1)
        rest = unclaimed + count if from_front else unclaimed - (count << 32)
        if compare_exchange(worker.unclaimed, unclaimed, rest, ACQ_REL):
            begin = first if from_front else end - count
            _work(pool.run[0], pool.step, me, pool.kernel, pool.arguments, begin, begin + count)
            finished += count
    if finished and atomic_add(pool.unfinished, -finished, SEQ_CST) == finished:
        _rouse(address_of(pool.caller_asleep))


@native
def _work(run: PoolRun, step: int, worker: int, kernel: KernelEntry, arguments: Ptr[int], begin: int, end: int) -> None:
    """Run some programs of a step. Nodes share kernels, so it is the span that tells which node a sample belongs to."""
    scratch = run.scratch + run.scratch_per_worker * worker
    if not run.spans:
        kernel(arguments, begin, end, scratch, address_of(run.status))
        return
    span = run.spans[run.step_count * worker + step]
    if not span.start:
        span.start = system.nanoseconds()
    kernel(arguments, begin, end, scratch, address_of(run.status))
    span.end = system.nanoseconds()


@native
def _share(
    pool: PoolState, run: PoolRun, step: int, arguments: Ptr[int], start: int, programs: int, workers: int
) -> None:
    """Run so many of a step's programs, from `start` on, on this many workers."""
    pool.kernel, pool.arguments, pool.run, pool.step = run.steps[step].kernel, arguments, address_of(run), step
    atomic_store(pool.invited, workers, RELAXED)
    atomic_store(pool.unfinished, programs, RELAXED)
    _note_core(pool.workers[0])  # before a worker that it wakes can take this core
    end = start + programs
    for number in range(workers - 1, -1, -1):
        worker, first = pool.workers[number], start + programs * number // workers
        atomic_store(worker.unclaimed, end << 32 | first, SEQ_CST)
        _rouse(address_of(worker.asleep))
        end = first
    _drain(pool, 0)
    _await_step(pool)


@native
def _await_step(pool: PoolState) -> None:
    """Wait, as the caller, for the programs that other workers have claimed."""
    spins = 0
    while atomic_load(pool.unfinished, ACQUIRE):
        pause()
        spins += 1
        if spins % _SPINS_PER_CORE_CHECK == 0 and shares_core(pool, pool.workers[0]):
            atomic_store(pool.caller_asleep, 1, SEQ_CST)
            if atomic_load(pool.unfinished, SEQ_CST):
                system.wait(address_of(pool.caller_asleep), 1)
            atomic_store(pool.caller_asleep, 0, SEQ_CST)
        elif spins % _SPINS_PER_YIELD == 0:
            # A worker may have lost its core to another process. Giving ours up now makes the two take turns together.
            system.yield_core()


@native
def _available_workers(pool: PoolState, run: PoolRun) -> int:
    """Take the pool for the rest of the slice. A caller that finds it busy works alone."""
    if not run.available:
        run.available = run.most_workers if compare_exchange(pool.is_owned, 0, 1, ACQUIRE) else 1
    return run.available


@native
def run_step(pool: PoolState, run: PoolRun, step: int, arguments: Ptr[int]) -> None:
    """Run one step to its end. `arguments` is its own, from the `LaunchHeader` on. A failed check sets `run.status`."""
    header = Ptr[LaunchHeader](arguments)[0]
    programs = header.grid[0] * header.grid[1] * header.grid[2]
    run.unclocked_cycles += min(max(header.cost, _LEAST_CYCLES_PER_STEP), _CYCLES_PER_CLOCK_READ)
    if not run.started_at and (run.times or header.cost >= _CYCLES_PER_CLOCK_READ):
        run.started_at = run.last_step_ended_at = system.nanoseconds()
    # A worker gets the same part of each round, so what that part reads stays in its core's cache.
    rounds = header.grid[2] if header.is_ordered and programs else 1
    together = programs // rounds
    workers = min(header.cost // rounds // _CYCLES_PER_WORKER, together, run.most_workers)
    if workers > 1:
        workers = min(workers, _available_workers(pool, run))
    if workers > 1:
        atomic_store(pool.least_claim, _CYCLES_PER_CLAIM * programs // header.cost, RELAXED)
        for number in range(rounds):
            # If a part outgrows the cache, what is left there is its end, so the next round starts with that.
            atomic_store(pool.is_backward, number & 1, RELAXED)
            _share(pool, run, step, arguments, number * together, together, workers)
    elif programs:
        _work(run, step, 0, run.steps[step].kernel, arguments, 0, programs)
    if run.times:
        now = system.nanoseconds()
        run.times[step] = StepTimes(start=run.last_step_ended_at, end=now, workers=workers)
        run.last_step_ended_at = now


@native
def is_overdue(run: PoolRun) -> bool:
    """Whether the slice has lasted about 50 ms. Cheap steps share one read of the clock among many."""
    if run.unclocked_cycles < _CYCLES_PER_CLOCK_READ:
        return False
    run.unclocked_cycles, now = 0, system.nanoseconds()
    if not run.started_at:
        run.started_at = now
    return now - run.started_at > _SLICE


@native
def end_slice(pool: PoolState, run: PoolRun) -> None:
    """Give the pool back, if the slice took it."""
    if run.available > 1:
        atomic_store(pool.is_owned, 0, RELEASE)
    run.available = run.started_at = run.unclocked_cycles = 0


@native
def run_steps(pool: PoolState, run: PoolRun, arguments: Ptr[int], first: int, end: int) -> int:
    """Run one slice of the steps from `first` up to `end`, and return the number of the next step.

    `arguments` is those of the whole run. A failed check ends the slice, and is the step before the one returned.
    """
    step = first
    while step < end:
        run_step(pool, run, step, arguments + run.steps[step].offset)
        step += 1
        if run.status.failed or (step < end and is_overdue(run)):
            break
    end_slice(pool, run)
    return step
