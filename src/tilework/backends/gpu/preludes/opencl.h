// What generated kernels need, in OpenCL C. They define TW_WARP first, and TW_SUB_GROUPS if sub-groups have that size.
typedef char i8;
typedef uchar u8;
typedef short i16;
typedef ushort u16;
typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;
typedef uint2 u32x2;
typedef uint4 u32x4;

#ifndef TW_WARP
#define TW_WARP 32
#endif

#if defined(TW_SUB_GROUPS) && defined(cl_intel_required_subgroup_size)
#define TW_SUB_GROUP_SIZE __attribute__((intel_reqd_sub_group_size(TW_WARP)))
#else
#define TW_SUB_GROUP_SIZE
#endif

#define TW_KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) TW_SUB_GROUP_SIZE
#define TW_FUNCTION static inline
#define TW_GLOBAL __global
#define TW_LOCAL __local
#define TW_SHARED __local
#define TW_RESTRICT restrict

#define tw_thread() ((i32)get_local_id(0))
#define tw_block() ((i64)get_group_id(0))
#define tw_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

#if defined(TW_SUB_GROUPS) && defined(cl_intel_subgroups)
#define tw_shuffle_xor(value, lane_mask) intel_sub_group_shuffle_xor((u32)(value), (u32)(lane_mask))
#elif defined(TW_SUB_GROUPS)
#define tw_shuffle_xor(value, lane_mask) sub_group_shuffle_xor((u32)(value), (u32)(lane_mask))
#endif

#define tw_float_bits(x) as_uint(x)
#define tw_bits_float(x) as_float((u32)(x))
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define tw_double_bits(x) as_ulong(x)
#define tw_bits_double(x) as_double((u64)(x))
#endif

// Products that are never fused with a sum.
TW_FUNCTION float tw_float_rounded_mul(float a, float b) {
#pragma OPENCL FP_CONTRACT OFF
    return a * b;
}

#ifdef cl_khr_fp64
TW_FUNCTION double tw_double_rounded_mul(double a, double b) {
#pragma OPENCL FP_CONTRACT OFF
    return a * b;
}
#endif

// Loading and storing halves needs no extension, as arithmetic on them would.
TW_FUNCTION float tw_half_to_float(u16 bits) { return vload_half(0, (const __private half *)&bits); }

TW_FUNCTION u16 tw_float_to_half(float x) {
    u16 bits;
    vstore_half_rte(x, 0, (__private half *)&bits);
    return bits;
}

#ifdef __opencl_c_integer_dot_product_input_4x8bit
#define TW_HAS_DOT4
TW_FUNCTION i32 tw_dot4(u32 a, u32 b, i32 acc) { return (i32)((u32)acc + (u32)dot(as_char4(a), as_char4(b))); }
#endif
