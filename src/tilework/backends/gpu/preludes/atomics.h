// Added to kernels that have atomics. CUDA's and HIP's are in their own preludes. All are relaxed, on global memory.

#ifdef __OPENCL_VERSION__
#define tw_atomic_cas32(at, expected, desired) atomic_cmpxchg((volatile __global u32 *)(at), expected, desired)
#define tw_atomic_add32(at, x) atomic_add((volatile __global u32 *)(at), x)
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define tw_atomic_cas64(at, expected, desired) atom_cmpxchg((volatile __global u64 *)(at), expected, desired)
#endif
#if __OPENCL_C_VERSION__ == 200 || defined(__opencl_c_atomic_scope_device)
#define tw_fence() atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, memory_scope_device)
#else
#define tw_fence() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif
#endif

#ifndef TW_HAS_FLOAT_ATOMIC
TW_FUNCTION float tw_atomic_add_float(TW_GLOBAL float *at, float x) {
    u32 seen = 0, guess;
    do {
        guess = seen;
        seen = tw_atomic_cas32((TW_GLOBAL u32 *)at, guess, tw_float_bits(tw_bits_float(guess) + x));
    } while (seen != guess);
    return tw_bits_float(seen);
}
#endif
