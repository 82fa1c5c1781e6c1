/* Vectors, reductions and the PTX that kernels share. */
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/launch.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr int VECTOR = 8; /* BF16 values in a 16-byte access */
constexpr float LOG2_E = 1.4426950408889634f;

__device__ inline uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float low_of(uint32_t pair) {
    return __uint_as_float(pair << 16);
}

__device__ inline float high_of(uint32_t pair) {
    return __uint_as_float(pair & 0xFFFF0000);
}

__device__ inline float round_to_bf16(float value) {
    return low_of(pack_pair(value, 0));
}

struct floats {
    float at[VECTOR];
};

__device__ inline floats unpack(uint4 vector) {
    return {{low_of(vector.x), high_of(vector.x), low_of(vector.y), high_of(vector.y),
             low_of(vector.z), high_of(vector.z), low_of(vector.w), high_of(vector.w)}};
}

__device__ inline uint4 pack(const floats &values) {
    return {pack_pair(values.at[0], values.at[1]), pack_pair(values.at[2], values.at[3]),
            pack_pair(values.at[4], values.at[5]), pack_pair(values.at[6], values.at[7])};
}

/* Never contracted with a neighbouring multiplication, so it rounds alike wherever it stands. */
__device__ inline void accumulate(floats &sum, uint4 vector) {
    floats term = unpack(vector);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        sum.at[i] = __fadd_rn(sum.at[i], term.at[i]);
    }
}

__device__ inline uint32_t word_of(uint4 vector, int index) {
    return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

__device__ inline uint4 load_vector(const void *address) {
    return *static_cast<const uint4 *>(address);
}

__device__ inline void store_vector(void *address, uint4 vector) {
    *static_cast<uint4 *>(address) = vector;
}

/* For data that is read once: it bypasses L1. Gives zeros unless `wanted`. */
__device__ inline uint4 stream_vector(const void *address, bool wanted) {
    uint4 vector = {};
    if (wanted) {
        asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
                     : "l"(address));
    }
    return vector;
}

__device__ inline void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* By a whole block. The address and the size are multiples of 16. */
__device__ inline void prefetch_to_l2(const char *first, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0 && bytes > 0) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
    }
#else
    for (int offset = threadIdx.x * 128; offset < bytes; offset += blockDim.x * 128) {
        prefetch_to_l2(first + offset);
    }
#endif
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* For a row that is read from end to end in short pieces: L2 then fetches 256 bytes at a time. */
constexpr bool STREAMED = true;

/* Copies 16 bytes to shared memory in the background, or zeros unless `wanted`. */
template <bool IS_STREAMED = false>
__device__ inline void copy_async(uint32_t target, const void *source, bool wanted) {
    if (IS_STREAMED) {
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target),
                     "l"(source), "r"(wanted ? 16 : 0)
                     : "memory");
    } else {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                     "r"(wanted ? 16 : 0)
                     : "memory");
    }
}

/* The same for 4, 8 or 16 bytes whose neighbours are soon wanted too, so they go through L1. */
template <int BYTES>
__device__ inline void copy_words_async(uint32_t target, const void *source, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(BYTES), "r"(wanted ? BYTES : 0)
                 : "memory");
}

__device__ inline void copy_words_async(uint32_t target, const void *source, int bytes = 4) {
    bytes == 4   ? copy_words_async<4>(target, source, true)
    : bytes == 8 ? copy_words_async<8>(target, source, true)
                 : copy_words_async<16>(target, source, true);
}

template <typename T>
__device__ inline T load_shared(uint32_t address) {
    return *static_cast<const T *>(__cvta_shared_to_generic(address));
}

template <typename T>
__device__ inline void store_shared(uint32_t address, T value) {
    *static_cast<T *>(__cvta_shared_to_generic(address)) = value;
}

__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
__device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* sums[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
 *   a:    rows g (x, z) and g + 8 (y, w), at columns 2t, 2t + 1 (x, y) and 2t + 8, 2t + 9 (z, w)
 *   b:    column g, at rows 2t, 2t + 1 (b0) and 2t + 8, 2t + 9 (b1)
 *   sums: rows g (0, 1) and g + 8 (2, 3), at columns 2t, 2t + 1 */
__device__ inline void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/* The same over 32 columns, from vectors just as they lie in memory: a lane gives columns 8t to
 * 8t + 7 of a's rows g and g + 8 and of b's column g. A dot product does not mind the order of its
 * terms as long as both sides agree, so nothing needs to pass through shared memory. */
__device__ inline void mma_vectors(float (&sums)[4], uint4 upper, uint4 lower, uint4 b) {
    mma(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    mma(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

/* The same two for FP8, with twice the columns. Cards without it are never given FP8 activations.
 */
__device__ inline void mma_fp8(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    __trap();
#endif
}

__device__ inline void mma_fp8_vectors(float (&sums)[4], uint4 upper, uint4 lower, uint4 b) {
    mma_fp8(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    mma_fp8(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

/* Four 8 x 8 matrices from shared memory; lane 8m + r gives the address of row r of matrix m. */
__device__ inline uint4 load_matrices(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row));
    return m;
}

__device__ inline uint4 load_matrices_transposed(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row));
    return m;
}

__device__ inline uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* Among four neighbouring lanes, lane t gets word t of each. */
__device__ inline uint4 transpose_quad(uint4 v) {
    auto trade = [](uint32_t &early, uint32_t &late, int distance) {
        const bool upper = threadIdx.x & distance;
        const uint32_t theirs = __shfl_xor_sync(ALL_LANES, upper ? early : late, distance);
        early = upper ? theirs : early;
        late = upper ? late : theirs;
    };
    trade(v.x, v.y, 1);
    trade(v.z, v.w, 1);
    trade(v.x, v.z, 2);
    trade(v.y, v.w, 2);
    return v;
}

__device__ inline float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

/* An integer that orders as the float does. */
__device__ inline uint32_t order_of(float value) {
    uint32_t bits = __float_as_uint(value + 0.0f); /* -0 becomes +0 */
    return bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

__device__ inline float value_of(uint32_t order) {
    return __uint_as_float(order & 0x80000000 ? order & 0x7FFFFFFF : ~order);
}

/* The same in every lane, and known by the compiler to be so, as branches around wgmma must be. */
__device__ inline int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

struct plus {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct larger {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b); /* for floats it passes over NaN */
    }
};

/* Combines the lanes whose numbers differ only in the bits from `from` up to, not including, `to`.
 * The whole warp must call it, and each lane gets its group's result. */
template <typename T, typename Combine>
__device__ inline T reduce_lanes(T value, Combine combine, int from = 1, int to = WARP) {
#pragma unroll
    for (int distance = from; distance < to; distance *= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

/* Blocks are whole warps. The order of combining depends on the block's size alone. */
template <typename T, typename Combine>
__device__ inline T reduce_block(T value, Combine combine, T neutral) {
    __shared__ T of_warp[WARP];
    int lane = threadIdx.x % WARP;
    value = reduce_lanes(value, combine);
    __syncthreads(); /* the last call's readers are done */
    if (lane == 0) {
        of_warp[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return reduce_lanes(lane < blockDim.x / WARP ? of_warp[lane] : neutral, combine);
}

/* Whether this is the last of `blocks` to call it on `counter`, which it then leaves at zero again.
 * The last one may read, past its L1, what all of them wrote before the call. */
__device__ inline bool arrives_last(uint32_t *counter, uint32_t blocks) {
    __threadfence();
    __syncthreads();
    bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1);
    if (last) {
        __threadfence();
    }
    return last;
}
