// What NVRTC and hipRTC have built in, for g++. The macro of an architecture chooses among them.
#include "emulator.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("block_shared")))
#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
#define gridDim emulator::grid_size()
#define __syncthreads emulator::barrier

// Threads change only where they wait, so every access is atomic and in order.
static inline void __threadfence() {}
template <class T> static T atomicAdd(T *at, T x) {
    T old = *at;
    *at = old + x;
    return old;
}
template <class T> static T atomicCAS(T *at, T expected, T desired) {
    T old = *at;
    if (old == expected) *at = desired;
    return old;
}

#define MATH(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
MATH(fabs) MATH(rint) MATH(floor) MATH(ceil) MATH(sqrt) MATH(exp) MATH(exp2)
MATH(log) MATH(sin) MATH(cos) MATH(tanh) MATH(erf)
#undef MATH
#define MATH(type, suffix) \
    static inline type pow(type x, type y) { return __builtin_pow##suffix(x, y); } \
    static inline type fmod(type x, type y) { return __builtin_fmod##suffix(x, y); } \
    static inline type fma(type x, type y, type z) { return __builtin_fma##suffix(x, y, z); }
MATH(float, f) MATH(double, )
#undef MATH

#ifdef __CUDA_ARCH__
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
#define __cvta_generic_to_shared emulator::shared_address
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn(a, b) ((a) * (b))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)

static inline unsigned __shfl_xor_sync(unsigned lanes, unsigned value, int distance) {
    if (lanes != ~0u) emulator::fault("only shuffles of a whole warp are emulated");
    return emulator::shuffle_xor(value, distance, 32);
}

#else
#undef __has_builtin
#define __has_builtin(name) 1  // whether the architecture has it is for hipRTC to say
#define __builtin_amdgcn_workitem_id_x() threadIdx.x
#define __builtin_amdgcn_workgroup_id_x() blockIdx.x
#define __shfl_xor emulator::shuffle_xor

static inline int __builtin_amdgcn_sudot4(bool a_signed, int a, bool b_signed, int b, int acc, bool clamp) {
    if (clamp) emulator::fault("clamping is not emulated");
    return emulator::dot4(a, a_signed, b, b_signed, acc);
}
#define __builtin_amdgcn_sdot4(a, b, acc, clamp) __builtin_amdgcn_sudot4(true, a, true, b, acc, clamp)

template <class A, class C> static C matrix(void (*instruction)(emulator::Fragments), bool plain, A a, A b, C c) {
    if (!plain) emulator::fault("the modifiers of matrix instructions are not emulated");
    instruction({&a, &b, &c});
    return c;
}
#define MFMA(name, a, b, c, cbsz, abid, blgp) matrix(emulator::name, !(cbsz || abid || blgp), a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) MFMA(mfma_f32_16x16x16_f16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) MFMA(mfma_f32_16x16x16_bf16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(...) MFMA(mfma_i32_16x16x16_i8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(...) MFMA(mfma_i32_16x16x32_i8, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) matrix(emulator::wmma_f32_16x16x16_f16, true, a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) matrix(emulator::wmma_f32_16x16x16_bf16, true, a, b, c)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(a_signed, a, b_signed, b, c, clamp) \
    matrix(emulator::wmma_i32_16x16x16_i8, a_signed && b_signed && !clamp, a, b, c)
#endif

extern "C" char __start_block_shared[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_block_shared[] __attribute__((weak, visibility("hidden")));

template <auto kernel> struct Entry;
template <class... Parameters, void (*kernel)(Parameters...)> struct Entry<kernel> {
    template <emulator::size... at> __attribute__((no_sanitize("thread"))) static void run(void **arguments) {
        kernel(*(Parameters *)arguments[at]...);
    }
    static constexpr emulator::size count = sizeof...(Parameters), sizes[] = {sizeof(Parameters)..., 0};
    template <emulator::size n = count> static constexpr emulator::HostKernel describe(bool is_dynamic) {
        return {run<__integer_pack(n)...>, count, sizes, __start_block_shared, __stop_block_shared, is_dynamic};
    }
};
