// What is the same in every dialect, and fallbacks for the instructions that a device lacks.

// `acc` plus the products of the four bytes of `a` and `b`, each signed or not.
TW_FUNCTION i32 tw_dot4_any(u32 a, bool a_signed, u32 b, bool b_signed, i32 acc) {
    i32 sum = 0;
#pragma unroll
    for (i32 shift = 0; shift < 32; shift += 8) {
        i32 x = a_signed ? (i32)(i8)(a >> shift) : (i32)(u8)(a >> shift);
        i32 y = b_signed ? (i32)(i8)(b >> shift) : (i32)(u8)(b >> shift);
        sum += x * y;
    }
    return (i32)((u32)acc + (u32)sum);
}

#ifndef TW_HAS_DOT4
TW_FUNCTION i32 tw_dot4(u32 a, u32 b, i32 acc) { return tw_dot4_any(a, true, b, true, acc); }
#endif

#ifndef TW_HAS_MAXIMUM
// The greater, or NaN if either is.
TW_FUNCTION float tw_float_maximum(float a, float b) { return a > b || a != a ? a : b; }
#endif

#ifndef TW_HAS_EXP2
// 2 to the power of `x`, or 0 where that is subnormal.
TW_FUNCTION float tw_exp2_normal(float x) { return x < -126.0f ? 0.0f : exp2(x); }
#endif
