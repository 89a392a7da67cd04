// The keywords of the shared kernel source, in OpenCL C 1.2.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef uint4 Word16;

#define KERNEL __kernel __attribute__((reqd_work_group_size(WG, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define ITEM ((int)get_local_id(0))
#define GROUP ((i64)get_group_id(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#if ON_GPU
#define UNROLL _Pragma("unroll")
#else
#define UNROLL  // on a CPU it only lengthens the compilation
#endif

// A tensor is a buffer and a byte offset, as a view need not suit a sub-buffer's alignment.
#define IN(name) __global const uchar* restrict name##_buffer, long name##_offset
#define OUT(name) __global uchar* restrict name##_buffer, long name##_offset
#define ALIASED(name) __global uchar* name##_buffer, long name##_offset
#define AT(Type, name) ((__global Type*)(name##_buffer + name##_offset))

#define ATOMIC_SWAP atomic_xchg
#define ATOMIC_NEXT atomic_inc
#define ATOMIC_OR atomic_or
#define LEADING_ZEROS clz
#define POPCOUNT popcount
#define AS_FLOAT as_float
#define AS_BITS as_uint
#define LOG_FLOAT log
#define SQRT_FLOAT sqrt
#define MAX_FLOAT fmax
#if EXACT_NATIVE_EXP
#define EXP_FLOAT native_exp
#else
#define EXP_FLOAT exp
#endif

// Others fuse a product and a sum only within one expression.
#if PTX
#define TIMES_FLOAT unfused_float
#define TIMES_DOUBLE unfused_double
INLINE float unfused_float(float a, float b) {
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE double unfused_double(double a, double b) {
    asm("mul.rn.f64 %0, %0, %1;" : "+d"(a) : "d"(b));
    return a;
}
#endif

#if PTX >= 800
#define PREFETCH(pointer) asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer))
#define COPY_ASYNC(to, from)                                    \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: \
                 "r"((u32)(size_t)(to)), "l"(from) : "memory")
#define COPIES_DONE asm volatile("cp.async.wait_all;" ::: "memory")
#endif

// This needs no cl_khr_fp16. PoCL 3.0 gave wrong values through it, so CPUs take the default.
#if ON_GPU
#define HALF_TO_FLOAT half_to_float
#define FLOAT_TO_HALF float_to_half
INLINE float half_to_float(u16 x) { return vload_half(0, (const __private half*)&x); }
INLINE u16 float_to_half(float x) {
    u16 bits;
    vstore_half_rte(x, 0, (__private half*)&bits);
    return bits;
}
#endif
