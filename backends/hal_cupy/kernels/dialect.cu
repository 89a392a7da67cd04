// The keywords of the shared kernel source, in CUDA C++ and HIP. It includes no header, as hipRTC
// finds none.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(16) Word16 {
    u32 x, y, z, w;
};

#define KERNEL extern "C" __global__ __launch_bounds__(WG) void
#define INLINE static __device__ __forceinline__
#define SHARED __shared__
#define ALIGNED(bytes) alignas(bytes)
#define ITEM ((int)threadIdx.x)
#define GROUP ((i64)blockIdx.x)
#define BARRIER __syncthreads()
#define UNROLL _Pragma("unroll")

#define ATOMIC_SWAP atomicExch
#define SEEN_SET(flag) (*(volatile u32*)(flag))
#define ATOMIC_NEXT(counter) atomicAdd(counter, 1u)
#define ATOMIC_OR atomicOr
#define LEADING_ZEROS __clz
#define POPCOUNT __popc
#define AS_FLOAT __uint_as_float
#define AS_BITS __float_as_uint
#define EXP_FLOAT __expf
#define LOG_FLOAT logf
#define SQRT_FLOAT sqrtf
#define MAX_FLOAT fmaxf
#define HALF_TO_FLOAT half_to_float
#define FLOAT_TO_HALF float_to_half

#ifdef __CUDA_ARCH__
#define PTX __CUDA_ARCH__
#define TIMES_FLOAT __fmul_rn
#define TIMES_DOUBLE __dmul_rn
#define PREFETCH(pointer) asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer))
#if PTX >= 800
#define COPY_ASYNC(to, from)                                     \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::  \
                 "r"((u32)__cvta_generic_to_shared(to)), "l"(from) : "memory")
#define COPIES_DONE asm volatile("cp.async.wait_all;" ::: "memory")
#endif
INLINE float half_to_float(u16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}
INLINE u16 float_to_half(float x) {
    u16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}
#else
#define PTX 0
#define TIMES_FLOAT unfused_product
#define TIMES_DOUBLE unfused_product
template <class Real> INLINE Real unfused_product(Real a, Real b) {
#pragma clang fp contract(off)
    return a * b;
}
INLINE float half_to_float(u16 x) { return (float)__builtin_bit_cast(_Float16, x); }
INLINE u16 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
#endif
