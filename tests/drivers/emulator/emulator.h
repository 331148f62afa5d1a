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
    bool is_dynamic;  // if so, a launch says how much of that it has
};

// For a driver. `is_device_memory` judges every access that is not to a stack or to shared memory.
// The result is null, or what went wrong.
const char *run_grid(HostKernel kernel, Index grid, unsigned threads, unsigned warp, void **arguments,
                     bool (*is_device_memory)(const char *address, size count));

// For a thread.
Index thread_index(), block_index(), block_size(), grid_size();
void barrier();
[[noreturn]] void fault(const char *reason);

// Waits until the whole warp has come with the same `instruction`, which then runs once, on the operands of all lanes.
using Instruction = void (*)(void **operands, unsigned lanes);
void together(Instruction instruction, void *operands);

// Shared memory, by its 32-bit addresses.
unsigned shared_address(const void *pointer);
// For an instruction of the whole warp: each lane's 16 bytes, after the checks that any read gets.
const char *read_shared(unsigned address);
// Asynchronous copies of 16 bytes, of which `count` are read and the rest are zeros. Nothing arrives before its wait.
void start_copy(unsigned to, const void *from, size count), commit_copies(), wait_for_copies(size newest);
void fill_shared(unsigned to, unsigned word);  // 16 bytes
// For a lane whose predicate is false, so that its later calls of one of those line up with its warp's.
void skip_access(const void *function);
void note_matrix_instruction();

unsigned shuffle_xor(unsigned value, unsigned distance, unsigned width);
int dot4(unsigned a, bool a_signed, unsigned b, bool b_signed, int acc);
void ptx(const char *text, void **operands);

struct Fragments { const void *a, *b; void *c; };
void mfma_f32_16x16x16_f16(Fragments), mfma_i32_16x16x16_i8(Fragments), mfma_i32_16x16x32_i8(Fragments);
void mfma_f32_16x16x16_bf16(Fragments), wmma_f32_16x16x16_bf16(Fragments);
void wmma_f32_16x16x16_f16(Fragments), wmma_i32_16x16x16_i8(Fragments);

}  // namespace emulator
