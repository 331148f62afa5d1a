// A block is a fiber for each thread. One runs until it needs the others, and every memory access is checked.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size MOST_THREADS = 1024, STACK_BYTES = 256 << 10;
constexpr int SEVERAL = -1;

enum class State { ready, at_barrier, at_instruction, ended };

struct Thread {
    ucontext_t context;
    State state;
    Instruction instruction;
};

// Who last touched a byte of shared memory, and between which two barriers.
struct Touch { unsigned phase; int thread; };
struct History { Touch read, written; };

char *const stacks = (char *)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
Thread threads[MOST_THREADS];
void *operands[MOST_THREADS];
ucontext_t scheduler;
std::vector<History> history;

struct {
    const HostKernel *kernel;
    void **arguments;
    bool (*is_device_memory)(const char *, size);
    Index grid, block;
    unsigned threads, warp, thread, phase;
    const char *fault;
} now;

void pause(State state) {
    threads[now.thread].state = state;
    swapcontext(&threads[now.thread].context, &scheduler);
}

void start() {
    now.kernel->run(now.arguments);
    threads[now.thread].state = State::ended;
}

unsigned count_in(State state, unsigned first, unsigned end) {
    return std::count_if(threads + first, threads + end, [&](Thread &thread) { return thread.state == state; });
}

void run_warp(unsigned first, unsigned end) {
    for (;;) {
        for (now.thread = first; now.thread < end; now.thread++) {
            swapcontext(&scheduler, &threads[now.thread].context);
            if (now.fault) return;
        }
        unsigned waiting = count_in(State::at_instruction, first, end);
        if (!waiting) return;
        auto agrees = [&](Thread &thread) { return thread.instruction == threads[first].instruction; };
        if (waiting != now.warp || !std::all_of(threads + first, threads + end, agrees))
            fault("only some lanes came to an instruction of the whole warp");
        threads[first].instruction(operands + first, now.warp);
    }
}

void run_block() {
    std::fill(now.kernel->shared_start, now.kernel->shared_end, '\xff');  // a NaN in every float type
    for (unsigned at = 0; at < now.threads; at++) {
        ucontext_t &context = threads[at].context;
        getcontext(&context);
        context.uc_stack = {stacks + at * STACK_BYTES, 0, STACK_BYTES};
        context.uc_link = &scheduler;
        makecontext(&context, start, 0);
    }
    for (unsigned ended = 0; ended < now.threads;) {
        now.phase++;
        for (unsigned first = 0; first < now.threads && !now.fault; first += now.warp)
            run_warp(first, std::min(first + now.warp, now.threads));
        if (now.fault) return;
        ended = count_in(State::ended, 0, now.threads);
        if (ended && ended < now.threads) fault("only some threads came to a barrier");
    }
}

bool on_a_fiber(const void *address) { return (uintptr_t)address - (uintptr_t)stacks < MOST_THREADS * STACK_BYTES; }

void touch_shared(History &byte, bool writes) {
    int thread = now.thread;
    auto by_another = [&](Touch touch) { return touch.phase == now.phase && touch.thread != thread; };
    if (by_another(byte.written) || (writes && by_another(byte.read))) fault("a race in shared memory");
    (writes ? byte.written : byte.read) = {now.phase, !writes && by_another(byte.read) ? SEVERAL : thread};
}

void check_access(const char *address, size count, bool writes) {
    if (on_a_fiber(address)) return;
    if ((uintptr_t)address % std::min<size>(count & -count, 16)) fault("a misaligned access");
    if (address >= now.kernel->shared_start && address + count <= now.kernel->shared_end) {
        for (size at = 0; at < count; at++) touch_shared(history[address + at - now.kernel->shared_start], writes);
    } else if (!now.is_device_memory(address, count)) {
        fault("an access outside the device's memory");
    }
}

}  // namespace

const char *run_grid(const HostKernel &kernel, Index grid, unsigned count, unsigned warp, void **arguments,
                     bool (*is_device_memory)(const char *, size)) {
    now = {&kernel, arguments, is_device_memory, grid, {}, count, warp};
    history.assign(kernel.shared_end - kernel.shared_start, {});
    try {
        // Backwards, since a kernel must not count on the order of its blocks.
        for (size left = (size)grid.x * grid.y * grid.z; left-- && !now.fault;) {
            now.block = {unsigned(left % grid.x), unsigned(left / grid.x % grid.y), unsigned(left / grid.x / grid.y)};
            run_block();
        }
    } catch (const char *reason) {
        return reason;
    }
    return now.fault;
}

Index thread_index() { return {now.thread, 0, 0}; }
Index block_index() { return now.block; }
Index block_size() { return {now.threads, 1, 1}; }
Index grid_size() { return now.grid; }
void barrier() { pause(State::at_barrier); }

void together(Instruction instruction, void *own) {
    threads[now.thread].instruction = instruction;
    operands[now.thread] = own;
    pause(State::at_instruction);
}

void fault(const char *reason) {
    if (!on_a_fiber(__builtin_frame_address(0))) throw reason;
    now.fault = reason;
    setcontext(&scheduler);
    __builtin_unreachable();
}

// Kernels are built with -fsanitize=thread for the calls that it puts before each access. Its library is not used.
extern "C" {
#define ACCESS(count) \
    void __tsan_read##count(char *address) { check_access(address, count, false); } \
    void __tsan_write##count(char *address) { check_access(address, count, true); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __tsan_read_range(char *address, size count) { check_access(address, count, false); }
void __tsan_write_range(char *address, size count) { check_access(address, count, true); }
void __tsan_init() {}
}

}  // namespace emulator
