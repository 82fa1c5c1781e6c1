/* Addresses in one layer's cache, and how kernels read and write each of its formats. */
#pragma once

#include "kernels/cuda/fp8.cuh"

/* For one sequence. */
struct sequence_pages {
    char *pages;
    const int32_t *table;
    int block_bytes;  /* of one head's keys, or values, in one page */
    int value_offset; /* from a head's keys to its values */

    __device__ sequence_pages(const lks_kv_cache &cache, const lks_attention_shape &shape, int slot)
        : pages(static_cast<char *>(cache.pages)),
          table(cache.page_table + (size_t)slot * cache.table_width),
          block_bytes(lks_kv_block_bytes(cache.dtype, shape.head_dim)),
          value_offset(shape.kv_heads * block_bytes) {
    }

    /* The block of a head's keys in the pool's page `page`. */
    __device__ char *keys(int page, int kv_head) const {
        return pages + (size_t)page * 2 * value_offset + kv_head * block_bytes;
    }
};

/* A format loads the vector at `index` of a block, or zeros unless it is wanted, and later unpacks
 * it to BF16. The true values are those times `factor` of the layer's scale. It stores four values
 * at a time; the whole warp must call that, since lanes may share a scale.
 *
 * A run is RUN neighbouring vectors, and needs a head size that it divides. `copy_run` sends one to
 * 16 bytes of shared memory in the background, where a narrow format's `copied_run` finds it. */
struct bf16_cache {
    using packed = uint4;
    static constexpr int RUN = 1;

    static __device__ float factor(float) {
        return 1;
    }

    static __device__ packed load(const char *block, int, int index, bool wanted) {
        return stream_vector(block + 2 * index, wanted);
    }

    static __device__ void copy_run(uint32_t target, const char *block, int, int index,
                                    bool wanted) {
        copy_async(target, block + 2 * index, wanted);
    }

    static __device__ uint4 unpack(packed vector) {
        return vector;
    }

    static __device__ void store(char *block, int, int index, uint2 four, float, bool wanted) {
        if (wanted) {
            *reinterpret_cast<uint2 *>(block + 2 * index) = four;
        }
    }
};

struct fp8_cache {
    using packed = uint2;
    static constexpr int RUN = 2;

    static __device__ float factor(float scale) {
        return scale;
    }

    static __device__ packed load(const char *block, int, int index, bool wanted) {
        return wanted ? *reinterpret_cast<const uint2 *>(block + index) : uint2{};
    }

    static __device__ void load_run(packed *run, const char *block, int, int index, bool wanted) {
        uint4 codes = stream_vector(block + index, wanted);
        run[0] = {codes.x, codes.y};
        run[1] = {codes.z, codes.w};
    }

    static __device__ void copy_run(uint32_t target, const char *block, int, int index,
                                    bool wanted) {
        copy_async(target, block + index, wanted);
    }

    static __device__ void copied_run(packed *run, uint32_t target, int) {
        uint4 codes = load_shared<uint4>(target);
        run[0] = {codes.x, codes.y};
        run[1] = {codes.z, codes.w};
    }

    static __device__ uint4 unpack(packed codes) {
        return widen(codes);
    }

    static __device__ void store(char *block, int, int index, uint2 four, float scale,
                                 bool wanted) {
        if (wanted) {
            *reinterpret_cast<uint32_t *>(block + index) = quantise(four, scale);
        }
    }
};

struct nvfp4_cache {
    using packed = uint2; /* the codes, and their scale */
    static constexpr int RUN = 2;

    /* An E2M1 code in a BF16's place is its value over 2^126. The scale can take up only 2^117. */
    static __device__ float factor(float scale) {
        return scale * 0x1p9f;
    }

    static __device__ int scale_offset(int head_dim, int index) {
        return LKS_PAGE_TOKENS * head_dim / 2 + index / 16;
    }

    static __device__ packed load(const char *block, int head_dim, int index, bool wanted) {
        return wanted ? uint2{*reinterpret_cast<const uint32_t *>(block + index / 2),
                              (uint8_t)block[scale_offset(head_dim, index)]}
                      : uint2{};
    }

    static __device__ void load_run(packed *run, const char *block, int head_dim, int index,
                                    bool wanted) {
        uint2 codes = wanted ? *reinterpret_cast<const uint2 *>(block + index / 2) : uint2{};
        uint32_t scale = wanted ? (uint8_t)block[scale_offset(head_dim, index)] : 0;
        run[0] = {codes.x, scale};
        run[1] = {codes.y, scale};
    }

    /* No copy is narrower than a word, so the scale comes with three others. */
    static __device__ void copy_run(uint32_t target, const char *block, int head_dim, int index,
                                    bool wanted) {
        copy_words_async<8>(target, block + index / 2, wanted);
        copy_words_async<4>(target + 8, block + (scale_offset(head_dim, index) & ~3), wanted);
    }

    static __device__ void copied_run(packed *run, uint32_t target, int index) {
        uint4 words = load_shared<uint4>(target);
        uint32_t scale = words.z >> index / 16 % 4 * 8 & 0xFF;
        run[0] = {words.x, scale};
        run[1] = {words.y, scale};
    }

    static __device__ uint4 unpack(packed group) {
        uint32_t scales = multiply_pair(widen_pair<0>(group.y * 0x0101), 0x7A007A00);
        auto pair = [&](int byte) {
            uint32_t codes = (group.x >> 8 * byte & 0xFF) * 0x1001; /* a nibble low in each half */
            return multiply_pair(codes << 6 & 0x01C001C0 | codes << 12 & 0x80008000, scales);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    static __device__ void store(char *block, int head_dim, int index, uint2 four, float scale,
                                 bool wanted) {
        float peak = reduce_lanes(peak_of({four.x, four.y}), larger(), 1, 4);
        lks_fp8 shared = lks_to_fp8(peak * __frcp_rn(6 * scale));
        float inverse = shared ? __frcp_rn(lks_from_fp8(shared) * scale) : 0;
        floats values = ::unpack({four.x, four.y});
        uint32_t codes = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            codes |= lks_to_fp4(values.at[i] * inverse) << 4 * i;
        }
        if (wanted) {
            *reinterpret_cast<uint16_t *>(block + index / 2) = (uint16_t)codes;
        }
        if (wanted && index % 16 == 0) {
            block[scale_offset(head_dim, index)] = (char)shared;
        }
    }
};

/* Calls `use` with the cache's format. */
template <typename Use>
void with_cache_format(const lks_kv_cache &cache, Use use) {
    cache.dtype == LKS_FP8     ? use(fp8_cache())
    : cache.dtype == LKS_NVFP4 ? use(nvfp4_cache())
                               : use(bf16_cache());
}

/* Stands in for minus infinity as a running maximum, so that differences are never NaN. */
constexpr float NO_SCORE = -1e30f;

/* A warp's registers hold up to 256 dimensions of a head. A larger head is split between two
 * neighbouring warps, each of which scores keys by its half and sums that half of the values. */
template <int D>
struct head_split {
    static constexpr int PARTS = D > 256 ? 2 : 1;
    static constexpr int OWN = D / PARTS;

    /* Which of the block's sets of PARTS warps this is, and the warp's first dimension. */
    static __device__ int team() {
        return threadIdx.x / (PARTS * WARP);
    }

    static __device__ int first_column() {
        return threadIdx.x / WARP % PARTS * OWN;
    }

    /* Gives both warps the whole scores. All of the block's THREADS call it. */
    template <int THREADS, int COUNT>
    static __device__ void complete(float (&scores)[COUNT][4]) {
        if constexpr (PARTS > 1) {
            __shared__ float4 halves[COUNT][THREADS];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                halves[i][threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
            }
            __syncthreads();
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                float4 other = halves[i][threadIdx.x ^ WARP];
                scores[i][0] += other.x;
                scores[i][1] += other.y;
                scores[i][2] += other.z;
                scores[i][3] += other.w;
            }
            __syncthreads();
        }
    }
};

/* The first position that the token at `position` sees. */
__device__ inline int window_start(int position, int window) {
    return window ? max(0, position + 1 - window) : 0;
}

/* A head's sink, in units of log 2. */
__device__ inline float sink_score(const lks_attention_args &args, int head) {
    return args.sinks ? lks_from_bf16(args.sinks[head]) * LOG2_E : -INFINITY;
}
