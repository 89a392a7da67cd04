// What the C of a user's Python function calls. Results are those of Numba on x86.

// The CPU rounds a product before it adds to it. NVIDIA's compilers heed no pragma, so products
// are the dialect's too.
#pragma STDC FP_CONTRACT OFF
#define times_float TIMES_FLOAT
#define times_double TIMES_DOUBLE

// A function of C's math library. A dialect for GCC need not declare those.
#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)
#pragma OPENCL FP_CONTRACT OFF
#define OF_float(name) name
#define OF_double(name) name
#elif defined(__GNUC__) && !defined(__CUDA_ARCH__) && !defined(__HIP__)
#define OF_float(name) __builtin_##name##f
#define OF_double(name) __builtin_##name
#else
#define OF_float(name) name##f
#define OF_double(name) name
#endif

#define FAIL(number, index, size) \
    { bad_index = (i64)(index); bad_place = (i64)(size) << 16 | number; goto failed; }

// C leaves it undefined what a float becomes that the integer cannot hold.
#define LEAST_I64 ((i64)0x8000000000000000UL)
#define TO_I32(x) ((x) > -2147483648.0f && (x) < 2147483648.0f ? (i32)(x) : (i32)0x80000000u)
#define TO_I64(x) ((x) > -9223372036854775808.0f && (x) < 9223372036854775808.0f ? (i64)(x) : LEAST_I64)
#define TO_U64(x) ((x) >= 0 && (x) < 18446744073709551616.0f ? (u64)(x) : (u64)TO_I64(x))
#define MAGNITUDE(x) ((x) < 0 ? -(u64)(x) : (u64)(x))

// Division by zero gives 0, and so does the one quotient that overflows.
INLINE u64 quotient_u64(u64 a, u64 b) { return b ? a / b : 0; }
INLINE u64 modulo_u64(u64 a, u64 b) { return b ? a % b : 0; }
INLINE i64 quotient_i64(i64 a, i64 b) {
    if (b == 0 || (b == -1 && a == LEAST_I64)) return 0;
    i64 quotient = a / b, rest = a - quotient * b;
    return quotient - (rest != 0 && (rest ^ b) < 0);
}
INLINE i64 modulo_i64(i64 a, i64 b) {
    i64 rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

INLINE i64 power_i64(i64 base, u64 exponent, int negative) {
    if (negative && base != 1 && base != -1) return base ? 0 : LEAST_I64;
    u64 result = 1, factor = (u64)base;
    for (exponent = negative ? exponent & 1 : exponent; exponent; exponent >>= 1) {
        if (exponent & 1) result *= factor;
        factor *= factor;
    }
    return (i64)result;
}

INLINE u64 common_divisor(u64 a, u64 b) {
    while (b) {
        u64 rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

// The length of a range.
INLINE i64 rounds(i64 span, i64 step) {
    if (span == 0 || (span > 0) != (step > 0)) return 0;
    return (i64)((MAGNITUDE(span) - 1) / MAGNITUDE(step) + 1);
}

#define FOR_FLOATS(Real, Widest)                                                            \
    INLINE Real modulo_##Real(Real a, Real b) {                                             \
        Real rest = OF_##Real(fmod)(a, b);                                                  \
        if (rest == 0) return OF_##Real(copysign)(rest, b);                                 \
        return (rest < 0) != (b < 0) ? rest + b : rest;                                     \
    }                                                                                       \
    INLINE Real quotient_##Real(Real a, Real b) {                                           \
        if (b == 0) return a / b;                                                           \
        Real rest = OF_##Real(fmod)(a, b), near = (a - rest) / b;                           \
        if (rest != 0 && (rest < 0) != (b < 0)) near -= 1;                                  \
        if (near == 0) return OF_##Real(copysign)(near, a / b);                             \
        Real whole = OF_##Real(floor)(near);                                                \
        return near - whole > 0.5f ? whole + 1 : whole;                                     \
    }                                                                                       \
    INLINE Real power_##Real(Real base, u64 exponent, int negative) {                       \
        u64 left = negative ? -exponent : exponent;                                         \
        if (left > 0x10000)                                                                 \
            return (Real)OF_##Widest(pow)((Widest)base, negative ? -(Widest)left : (Widest)left); \
        Real result = 1;                                                                    \
        for (; left; left >>= 1) {                                                          \
            if (left & 1) result = times_##Real(result, base);                              \
            base = times_##Real(base, base);                                                \
        }                                                                                   \
        return negative ? 1 / result : result;                                              \
    }
#if DOUBLES
FOR_FLOATS(float, double)
FOR_FLOATS(double, double)
#else
FOR_FLOATS(float, float)
#endif
