// What generated kernels need from HIP. It uses only what hipRTC has built in, so it includes nothing.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
// Vectors and not structures, whose members the compiler would load one by one and then fail to join again.
typedef u32 u32x2 __attribute__((ext_vector_type(2)));
typedef u32 u32x4 __attribute__((ext_vector_type(4)));

#define TW_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define TW_FUNCTION static __device__ inline __attribute__((always_inline))
#define TW_GLOBAL
#define TW_LOCAL
#define TW_SHARED __shared__ __attribute__((aligned(16)))
#define TW_RESTRICT __restrict__

// HIP runs GCN and CDNA in waves of 64, and RDNA in waves of 32.
#if defined(__GFX8__) || defined(__GFX9__)
#define TW_WARP 64
#else
#define TW_WARP 32
#endif

TW_FUNCTION i32 tw_thread() { return __builtin_amdgcn_workitem_id_x(); }
TW_FUNCTION i64 tw_block() { return __builtin_amdgcn_workgroup_id_x(); }
TW_FUNCTION void tw_barrier() { __syncthreads(); }
TW_FUNCTION u32 tw_shuffle_xor(u32 value, i32 lane_mask) { return __shfl_xor(value, lane_mask, TW_WARP); }

TW_FUNCTION u32 tw_atomic_cas32(u32 *at, u32 expected, u32 desired) { return atomicCAS(at, expected, desired); }
TW_FUNCTION u64 tw_atomic_cas64(u64 *at, u64 expected, u64 desired) { return atomicCAS(at, expected, desired); }
TW_FUNCTION u32 tw_atomic_add32(u32 *at, u32 x) { return atomicAdd(at, x); }
TW_FUNCTION void tw_fence() { __threadfence(); }
#define TW_HAS_FLOAT_ATOMIC 1
TW_FUNCTION float tw_atomic_add_float(float *at, float x) { return atomicAdd(at, x); }

TW_FUNCTION u32 tw_float_bits(float x) { return __builtin_bit_cast(u32, x); }
TW_FUNCTION float tw_bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
TW_FUNCTION u64 tw_double_bits(double x) { return __builtin_bit_cast(u64, x); }
TW_FUNCTION double tw_bits_double(u64 bits) { return __builtin_bit_cast(double, bits); }
TW_FUNCTION float tw_half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
TW_FUNCTION u16 tw_float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }

// Products that are never fused with a sum.
TW_FUNCTION float tw_float_rounded_mul(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}

TW_FUNCTION double tw_double_rounded_mul(double a, double b) {
#pragma clang fp contract(off)
    return a * b;
}

#if defined(__GFX11__) || defined(__GFX12__)
#define TW_HAS_DOT4 1
TW_FUNCTION i32 tw_dot4(u32 a, u32 b, i32 acc) { return __builtin_amdgcn_sudot4(true, a, true, b, acc, false); }
#elif __has_builtin(__builtin_amdgcn_sdot4)
#define TW_HAS_DOT4 1
TW_FUNCTION i32 tw_dot4(u32 a, u32 b, i32 acc) { return __builtin_amdgcn_sdot4(a, b, acc, false); }
#endif

// In a matrix instruction, a lane has its sums in one column. They are `pitch` apart in its array.
#define TW_GATHER(count, name) for (i32 i = 0; i < count; i++) name[i] = sums[i * pitch]
#define TW_SCATTER(count, name) for (i32 i = 0; i < count; i++) sums[i * pitch] = name[i]

#if defined(__gfx90a__) || defined(__gfx942__)
typedef _Float16 tw_halves __attribute__((vector_size(8)));
typedef i16 tw_bfloats __attribute__((vector_size(8)));
typedef float tw_float_sums __attribute__((vector_size(16)));
typedef i32 tw_integer_sums __attribute__((vector_size(16)));

TW_FUNCTION void tw_read_fragment(u32 *words, const u8 *area, u32 offset) {
    u32x2 read = *(const u32x2 *)(area + offset);
    words[0] = read.x, words[1] = read.y;
}

template <class T> TW_FUNCTION T tw_operand(const u32 *words) {
    u32x2 joined = {words[0], words[1]};
    return __builtin_bit_cast(T, joined);
}

TW_FUNCTION void tw_mma_f16(float *sums, i32 pitch, const u32 *a, const u32 *b) {
    tw_float_sums c;
    TW_GATHER(4, c);
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(tw_operand<tw_halves>(a), tw_operand<tw_halves>(b), c, 0, 0, 0);
    TW_SCATTER(4, c);
}

TW_FUNCTION void tw_mma_bf16(float *sums, i32 pitch, const u32 *a, const u32 *b) {
    tw_float_sums c;
    TW_GATHER(4, c);
    c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(tw_operand<tw_bfloats>(a), tw_operand<tw_bfloats>(b), c, 0, 0, 0);
    TW_SCATTER(4, c);
}

TW_FUNCTION void tw_mma_i8(i32 *sums, i32 pitch, const u32 *a, const u32 *b) {
    tw_integer_sums c;
    TW_GATHER(4, c);
#ifdef __gfx90a__
    // It sums 16 bytes at a time. Their order is free, so the even words go first and the odd ones second.
    c = __builtin_amdgcn_mfma_i32_16x16x16i8(a[0], b[0], c, 0, 0, 0);
    c = __builtin_amdgcn_mfma_i32_16x16x16i8(a[1], b[1], c, 0, 0, 0);
#else
    c = __builtin_amdgcn_mfma_i32_16x16x32_i8(tw_operand<i64>(a), tw_operand<i64>(b), c, 0, 0, 0);
#endif
    TW_SCATTER(4, c);
}

#elif defined(__GFX11__) && !defined(__gfx1170__) && !defined(__gfx1171__) && !defined(__gfx1172__)
typedef _Float16 tw_halves __attribute__((vector_size(32)));
typedef i16 tw_bfloats __attribute__((vector_size(32)));
typedef i32 tw_bytes __attribute__((vector_size(16)));
typedef u32 tw_words __attribute__((vector_size(32)));
typedef float tw_float_sums __attribute__((vector_size(32)));
typedef i32 tw_integer_sums __attribute__((vector_size(32)));

// Reads half of a fragment.
TW_FUNCTION void tw_read_fragment(u32 *words, const u8 *area, u32 offset) {
    u32x4 read = *(const u32x4 *)(area + offset);
    words[0] = read.x, words[1] = read.y, words[2] = read.z, words[3] = read.w;
}

template <class T> TW_FUNCTION T tw_operand(const u32 *words) {
    tw_words joined = {words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]};
    return __builtin_bit_cast(T, joined);
}

TW_FUNCTION void tw_mma_f16(float *sums, i32 pitch, const u32 *a, const u32 *b) {
    tw_float_sums c;
    TW_GATHER(8, c);
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(tw_operand<tw_halves>(a), tw_operand<tw_halves>(b), c);
    TW_SCATTER(8, c);
}

TW_FUNCTION void tw_mma_bf16(float *sums, i32 pitch, const u32 *a, const u32 *b) {
    tw_float_sums c;
    TW_GATHER(8, c);
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(tw_operand<tw_bfloats>(a), tw_operand<tw_bfloats>(b), c);
    TW_SCATTER(8, c);
}

TW_FUNCTION void tw_mma_i8(i32 *sums, i32 pitch, const u32 *a, const u32 *b) {
    tw_integer_sums c;
    TW_GATHER(8, c);
    for (i32 i = 0; i < 8; i += 4) {
        tw_bytes row = {(i32)a[i], (i32)a[i + 1], (i32)a[i + 2], (i32)a[i + 3]};
        tw_bytes column = {(i32)b[i], (i32)b[i + 1], (i32)b[i + 2], (i32)b[i + 3]};
        c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, row, true, column, c, false);
    }
    TW_SCATTER(8, c);
}
#endif
