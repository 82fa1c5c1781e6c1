/* Integer arithmetic for sizes and shares. Usable from CUDA kernels too. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define LKS_INLINE static inline __host__ __device__
#else
#define LKS_INLINE static inline
#endif

LKS_INLINE int64_t lks_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

LKS_INLINE int64_t lks_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

LKS_INLINE int64_t lks_divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

LKS_INLINE int64_t lks_round_up(int64_t value, int64_t multiple) {
    return lks_divide_up(value, multiple) * multiple;
}

typedef struct {
    int first, count;
} lks_range;

/* Share `part` of `total` things dealt to `parts`. Shares differ by at most one and may be empty,
 * and the cuts for 2n parts include those for n. */
LKS_INLINE lks_range lks_share(int total, int part, int parts) {
    int first = (int)((int64_t)total * part / parts);
    int end = (int)((int64_t)total * (part + 1) / parts);
    lks_range range = {first, end - first};
    return range;
}
