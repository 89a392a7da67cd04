// Doubles n offsets. Valid as OpenCL C, CUDA C++ and HIP.
#ifdef __OPENCL_VERSION__
__kernel void twice(__global long* x, long n) {
    long i = get_global_id(0);
#else
extern "C" __global__ void twice(long long* x, long long n) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
#endif
    if (i < n) x[i] *= 2;
}
