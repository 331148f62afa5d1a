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

#if defined(__gfx90a__) || defined(__gfx942__)
#define TW_HAS_MMA 1
#define TW_MMA_ROW(lane, i) (((lane) >> 4) * 4 + (i))
#define TW_MMA_COLUMN(lane, i) ((lane) & 15)

typedef _Float16 tw_halves __attribute__((vector_size(8)));
typedef float tw_float_sums __attribute__((vector_size(16)));
typedef i32 tw_integer_sums __attribute__((vector_size(16)));

// Each sixteen lanes hold a quarter of the summed axis.
TW_FUNCTION u32x2 tw_mma_fragment(const u32 *lines, i32 stride, i32 lane) {
    return *(const u32x2 *)(lines + (lane & 15) * stride + (lane >> 4) * 2);
}

TW_FUNCTION void tw_mma_f16(float *acc, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    tw_halves row = __builtin_bit_cast(tw_halves, tw_mma_fragment(a, a_stride, lane));
    tw_halves column = __builtin_bit_cast(tw_halves, tw_mma_fragment(b, b_stride, lane));
    tw_float_sums sums = {acc[0], acc[1], acc[2], acc[3]};
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(row, column, sums, 0, 0, 0);
    for (i32 i = 0; i < 4; i++) acc[i] = sums[i];
}

TW_FUNCTION void tw_mma_i8(i32 *acc, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    u32x2 row = tw_mma_fragment(a, a_stride, lane), column = tw_mma_fragment(b, b_stride, lane);
    tw_integer_sums sums = {acc[0], acc[1], acc[2], acc[3]};
#ifdef __gfx90a__
    // It sums 16 bytes at a time. Their order is free, so the even words go first and the odd ones second.
    sums = __builtin_amdgcn_mfma_i32_16x16x16i8(row.x, column.x, sums, 0, 0, 0);
    sums = __builtin_amdgcn_mfma_i32_16x16x16i8(row.y, column.y, sums, 0, 0, 0);
#else
    sums = __builtin_amdgcn_mfma_i32_16x16x32_i8(__builtin_bit_cast(i64, row), __builtin_bit_cast(i64, column), sums, 0, 0, 0);
#endif
    for (i32 i = 0; i < 4; i++) acc[i] = sums[i];
}

#elif defined(__GFX11__) && !defined(__gfx1170__) && !defined(__gfx1171__) && !defined(__gfx1172__)
#define TW_HAS_MMA 1
#define TW_MMA_ROW(lane, i) ((i) * 2 + ((lane) >> 4))
#define TW_MMA_COLUMN(lane, i) ((lane) & 15)

typedef _Float16 tw_halves __attribute__((vector_size(32)));
typedef i32 tw_bytes __attribute__((vector_size(16)));
typedef float tw_float_sums __attribute__((vector_size(32)));
typedef i32 tw_integer_sums __attribute__((vector_size(32)));
struct tw_fragment { u32x4 low, high; };

// A lane holds a whole row or column, and the upper sixteen lanes must repeat the lower.
TW_FUNCTION tw_fragment tw_mma_fragment(const u32 *lines, i32 stride, i32 lane) {
    return *(const tw_fragment *)(lines + (lane & 15) * stride);
}

TW_FUNCTION void tw_mma_f16(float *acc, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    tw_halves row = __builtin_bit_cast(tw_halves, tw_mma_fragment(a, a_stride, lane));
    tw_halves column = __builtin_bit_cast(tw_halves, tw_mma_fragment(b, b_stride, lane));
    tw_float_sums sums = {acc[0], acc[1], acc[2], acc[3], acc[4], acc[5], acc[6], acc[7]};
    sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(row, column, sums);
    for (i32 i = 0; i < 8; i++) acc[i] = sums[i];
}

TW_FUNCTION void tw_mma_i8(i32 *acc, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    tw_fragment row = tw_mma_fragment(a, a_stride, lane), column = tw_mma_fragment(b, b_stride, lane);
    tw_integer_sums sums = {acc[0], acc[1], acc[2], acc[3], acc[4], acc[5], acc[6], acc[7]};
    sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(
        true, __builtin_bit_cast(tw_bytes, row.low), true, __builtin_bit_cast(tw_bytes, column.low), sums, false);
    sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(
        true, __builtin_bit_cast(tw_bytes, row.high), true, __builtin_bit_cast(tw_bytes, column.high), sums, false);
    for (i32 i = 0; i < 8; i++) acc[i] = sums[i];
}
#endif
