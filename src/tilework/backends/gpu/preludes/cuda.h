// What generated kernels need from CUDA. It uses only what NVRTC has built in, so it includes nothing.

#pragma nv_diag_suppress 177  // a kernel need not use every function here

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef uint2 u32x2;
typedef uint4 u32x4;

#define TW_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define TW_FUNCTION static __device__ __forceinline__
#define TW_GLOBAL
#define TW_LOCAL
#define TW_SHARED __shared__ __align__(16)
#define TW_RESTRICT __restrict__
#define TW_WARP 32

TW_FUNCTION i32 tw_thread() { return threadIdx.x; }
TW_FUNCTION i64 tw_block() { return blockIdx.x; }
TW_FUNCTION void tw_barrier() { __syncthreads(); }
TW_FUNCTION u32 tw_shuffle_xor(u32 value, i32 lane_mask) { return __shfl_xor_sync(0xffffffffu, value, lane_mask); }

TW_FUNCTION u32 tw_atomic_cas32(u32 *at, u32 expected, u32 desired) { return atomicCAS(at, expected, desired); }
TW_FUNCTION u64 tw_atomic_cas64(u64 *at, u64 expected, u64 desired) { return atomicCAS(at, expected, desired); }
TW_FUNCTION u32 tw_atomic_add32(u32 *at, u32 x) { return atomicAdd(at, x); }
TW_FUNCTION void tw_fence() { __threadfence(); }
#define TW_HAS_FLOAT_ATOMIC 1
TW_FUNCTION float tw_atomic_add_float(float *at, float x) { return atomicAdd(at, x); }  // it flushes subnormals

TW_FUNCTION u32 tw_float_bits(float x) { return __float_as_uint(x); }
TW_FUNCTION float tw_bits_float(u32 bits) { return __uint_as_float(bits); }
TW_FUNCTION u64 tw_double_bits(double x) { return __double_as_longlong(x); }
TW_FUNCTION double tw_bits_double(u64 bits) { return __longlong_as_double(bits); }

// Products that are never fused with a sum.
TW_FUNCTION float tw_float_rounded_mul(float a, float b) { return __fmul_rn(a, b); }
TW_FUNCTION double tw_double_rounded_mul(double a, double b) { return __dmul_rn(a, b); }

// One PTX instruction each.
TW_FUNCTION float ptx_cvt_f32_f16(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

TW_FUNCTION u16 ptx_cvt_rn_f16_f32(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

TW_FUNCTION i32 ptx_dp4a_s32_s32(u32 a, u32 b, i32 acc) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(acc) : "r"(a), "r"(b));
    return acc;
}

#if __CUDA_ARCH__ >= 800
// Volatile, so that the compiler does not move them into code that only some lanes run.
TW_FUNCTION void ptx_mma_m16n8k16_f16(float *c, const u32 *a, const u32 *b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

TW_FUNCTION void ptx_mma_m16n8k32_s8(i32 *c, const u32 *a, const u32 *b) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

TW_FUNCTION float tw_half_to_float(u16 bits) { return ptx_cvt_f32_f16(bits); }
TW_FUNCTION u16 tw_float_to_half(float x) { return ptx_cvt_rn_f16_f32(x); }

#define TW_HAS_DOT4 1
TW_FUNCTION i32 tw_dot4(u32 a, u32 b, i32 acc) { return ptx_dp4a_s32_s32(a, b, acc); }

#if __CUDA_ARCH__ >= 800
// A 16 x 16 product is two instructions of 16 x 8: accumulators 0 to 3 are the left half, and 4 to 7 the right.
#define TW_HAS_MMA 1
#define TW_MMA_ROW(lane, i) (((lane) >> 2) + ((i) & 2) * 4)
#define TW_MMA_COLUMN(lane, i) (((lane) & 3) * 2 + ((i) & 1) + ((i) & 4) * 2)

// Counted in words, the fragments of halves and of bytes are the same. These are plain loads and not ldmatrix, so that
// products with an operand in common share them. A stride of 4 times an odd number has no bank conflict.
TW_FUNCTION void tw_mma_fragments(u32 *rows, u32 *columns, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    a += (lane >> 2) * a_stride + (lane & 3);
    b += (lane >> 2) * b_stride + (lane & 3);
    rows[0] = a[0], rows[1] = a[8 * a_stride], rows[2] = a[4], rows[3] = a[8 * a_stride + 4];
    columns[0] = b[0], columns[1] = b[4], columns[2] = b[8 * b_stride], columns[3] = b[8 * b_stride + 4];
}

TW_FUNCTION void tw_mma_f16(float *acc, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    u32 rows[4], columns[4];
    tw_mma_fragments(rows, columns, a, a_stride, b, b_stride, lane);
    ptx_mma_m16n8k16_f16(acc, rows, columns);
    ptx_mma_m16n8k16_f16(acc + 4, rows, columns + 2);
}

TW_FUNCTION void tw_mma_i8(i32 *acc, const u32 *a, i32 a_stride, const u32 *b, i32 b_stride, i32 lane) {
    u32 rows[4], columns[4];
    tw_mma_fragments(rows, columns, a, a_stride, b, b_stride, lane);
    ptx_mma_m16n8k32_s8(acc, rows, columns);
    ptx_mma_m16n8k32_s8(acc + 4, rows, columns + 2);
}
#endif
