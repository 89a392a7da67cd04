// The calls of hipBLAS and MIOpen that the plugin makes. Each returns 0 for success.

#include <cstddef>

namespace {

enum Operation { PLAIN = 111, TRANSPOSED };

// Column-major, as all BLAS.
template <class T>
int gemm(Operation on_a, Operation on_b, int m, int n, int k, const T* alpha, const T* a,
         size_t lda, const T* b, size_t ldb, const T* beta, T* c, size_t ldc) {
    if ((on_a != PLAIN && on_a != TRANSPOSED) || (on_b != PLAIN && on_b != TRANSPOSED)) return 3;
    for (int j = 0; j < n; j++) {
        for (int i = 0; i < m; i++) {
            double sum = 0;
            for (int p = 0; p < k; p++) {
                double left = on_a == PLAIN ? a[p * lda + i] : a[i * lda + p];
                sum += left * (on_b == PLAIN ? b[j * ldb + p] : b[p * ldb + j]);
            }
            c[j * ldc + i] = *alpha * sum + (*beta ? *beta * c[j * ldc + i] : 0);
        }
    }
    return 0;
}

}  // namespace

#define HANDLES(prefix)                                                        \
    extern "C" int prefix##Create(char** handle) { return !(*handle = new char); } \
    extern "C" int prefix##Destroy(char* handle) { return delete handle, 0; }  \
    extern "C" int prefix##SetStream(char* handle, void*) { return !handle; }
HANDLES(hipblas)
HANDLES(miopen)

#define GEMM(name, T)                                                                            \
    extern "C" int name(char*, Operation on_a, Operation on_b, int m, int n, int k, T* alpha,    \
                        T* a, int lda, T* b, int ldb, T* beta, T* c, int ldc) {                  \
        return gemm(on_a, on_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);                   \
    }
GEMM(hipblasSgemm, float)
GEMM(hipblasDgemm, double)
