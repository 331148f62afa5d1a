// Runs GPU kernels on the CPU. This is what a kernel, the threads, the instructions and a driver share.
// It includes nothing, so that a kernel compiles fast.
#pragma once

namespace emulator {

using size = __SIZE_TYPE__;

struct Index { unsigned x, y, z; };

struct HostKernel {
    void (*run)(void **arguments);
    size parameter_count;
    const size *parameter_sizes;
    char *shared_start, *shared_end;
};

// For a driver. `is_device_memory` judges every access that is not to a stack or to shared memory.
// The result is null, or what went wrong.
const char *run_grid(const HostKernel &kernel, Index grid, unsigned threads, unsigned warp, void **arguments,
                     bool (*is_device_memory)(const char *address, size count));

// For a thread.
Index thread_index(), block_index(), block_size(), grid_size();
void barrier();
[[noreturn]] void fault(const char *reason);

// Waits until the whole warp has come with the same `instruction`, which then runs once, on the operands of all lanes.
using Instruction = void (*)(void **operands, unsigned lanes);
void together(Instruction instruction, void *operands);

unsigned shuffle_xor(unsigned value, unsigned distance, unsigned width);
int dot4(unsigned a, bool a_signed, unsigned b, bool b_signed, int acc);
void ptx(const char *text, void **operands);

struct Fragments { const void *a, *b; void *c; };
void mfma_f32_16x16x16_f16(Fragments), mfma_i32_16x16x16_i8(Fragments), mfma_i32_16x16x32_i8(Fragments);
void wmma_f32_16x16x16_f16(Fragments), wmma_i32_16x16x16_i8(Fragments);

}  // namespace emulator
