// The keywords that a dialect may leave out. One that is added later must have a default here.

#ifndef GLOBAL
#define GLOBAL
#define LOCAL
#endif

#ifndef UNROLL
#define UNROLL
#endif

// Left alone, a GPU's compiler unrolls a loop several ways, and neighbours whose counts differ take
// all of those in turn.
#if PTX
#define UNROLL_SOME _Pragma("unroll 4")
#define UNROLL_NONE _Pragma("unroll 1")
#else
#define UNROLL_SOME
#define UNROLL_NONE
#endif

#ifndef SEEN_SET  // may spare a slow ATOMIC_SWAP
#define SEEN_SET(flag) 0
#endif

#ifndef PREFETCH
#define PREFETCH(pointer)
#endif

#ifndef EXP_FLOAT
#define EXP_FLOAT(x) ((float)exp(x))
#define LOG_FLOAT(x) ((float)log(x))
#define SQRT_FLOAT(x) ((float)sqrt(x))
#define MAX_FLOAT(a, b) ((float)fmax(a, b))
#endif

#ifndef TIMES_FLOAT  // products that are never fused with a sum
#define TIMES_FLOAT(a, b) ((a) * (b))
#define TIMES_DOUBLE TIMES_FLOAT
#endif

#ifndef IN  // a tensor is one pointer
#define IN(name) const char* __restrict__ name##_bytes
#define OUT(name) char* __restrict__ name##_bytes
#define ALIASED(name) char* name##_bytes
#define AT(Type, name) ((Type*)name##_bytes)
#endif
#define READS(Type, name) GLOBAL const Type* name = AT(const Type, name)
#define WRITES(Type, name) GLOBAL Type* name = AT(Type, name)

#ifndef HALF_TO_FLOAT
INLINE float HALF_TO_FLOAT(u16 x) {
    u32 rest = x & 0x7fffu, bits = (rest << 13) + (rest >= 0x7c00u ? 0x70000000u : 0x38000000u);
    if (rest < 0x400u) bits = AS_BITS((float)rest * 0x1p-24f);
    return AS_FLOAT(bits | (u32)(x & 0x8000u) << 16);
}
INLINE u16 FLOAT_TO_HALF(float x) {
    u32 rest = AS_BITS(x) & 0x7fffffffu;
    u32 bits = (rest - 0x38000000u + 0xfffu + (rest >> 13 & 1)) >> 13;
    if (bits > 0x7c00u) bits = 0x7c00u;
    if (rest < 0x38800000u) bits = (u32)rint(AS_FLOAT(rest) * 0x1p24f);
    if (rest > 0x7f800000u) bits = 0x7e00u;
    return (u16)(bits | (AS_BITS(x) >> 16 & 0x8000u));
}
#endif
